"""Gathers and sums by index, beside their untouched twins."""

import pytest
import torch
from torch import cat, nn

import mlpfuse
from mlpfuse.cli.bench.workloads import WORKLOADS, octaves
from mlpfuse.runtime import ops
from tests.capture.helpers import Net, agree, mlp, twins
from tests.derivatives.conftest import backend  # noqa: F401 (a stand-in for the CUDA kernels)
from tests.derivatives.stand_in import programs
from tests.zoo import CASES

NODES, EDGES = 5, 11


def fused_ops(model):
    """Which of the two ran in a block. Some chain or block must have run."""
    ran = [one for one in mlpfuse.activity(model).chains if one.calls.keys() - {"torch"}]
    assert ran
    return {word for one in ran for word in one.extras} & {"gather", "index_add"}


def graph(body, width=8, **options):
    """The twins, and nodes with both ends of each edge."""
    net = Net(body, net=mlp(width, 16, 8), gain=nn.Parameter(torch.ones(())))
    return *twins(net, **options), torch.randn(NODES, 8), *torch.randint(NODES, (2, EDGES))


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("feed", "width"),
    [
        (lambda h, i, j: h[i], 8),
        (lambda h, i, j: h[i - NODES, :], 8),
        (lambda h, i, j: h[torch.stack([i, j], 1)], 8),
        (lambda h, i, j: h[torch.stack([i, j], 1)[:, 1]], 8),
        (lambda h, i, j: torch.index_select(h, dim=0, index=j), 8),
        (lambda h, i, j: cat([h.index_select(-2, i), h[j]], 1), 16),
        (lambda h, i, j: cat([h[i, :3].sin(), h[i], h[j]], -1), 19),
        (lambda h, i, j: cat([h, h[i[:NODES]], h[:, :2][i[:NODES]]], -1), 18),
        (lambda h, i, j: h[i] - h[j], 8),
        (lambda h, i, j: h[i] * h[j], 8),
        (lambda h, i, j: h[i] + h[j] - h.cos()[i], 8),
        (lambda h, i, j: cat([h[i, :3], (own := h[i]), torch.sub(h[j], own)], -1), 19),
        (lambda h, i, j: cat([h[:, :3][i] - h[:, 5:][j], h[i], h[j]], -1), 19),
    ],
)
def test_spellings_of_a_gather(feed, width):
    model, plain, *args = graph(lambda m, h, i, j: m.net(feed(h * m.gain, i, j)), width)
    agree(model, plain, *args)
    assert fused_ops(model) == {"gather"}


def _changed_meanwhile(h, i):
    rows = h[i]
    h += 1
    return rows


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    "feed",
    [
        lambda h, i: h[i.int()],
        lambda h, i: h[h[:, 0] > h[:, 0].min()],
        lambda h, i: h[i[0]],
        lambda h, i: h[i[:0]],
        lambda h, i: h[i[: NODES - 1]],
        lambda h, i: h[None][i * 0],
        lambda h, i: h.index_select(1, i[:8]),
        lambda h, i: h[i].relu_(),
        _changed_meanwhile,
    ],
)
def test_other_indexing_is_left_to_pytorch(feed):
    model, plain, h, i, _ = graph(lambda m, h, i: m.net(feed(h, i)))
    agree(model, plain, h, i)
    assert all("gather" not in one.extras or not one.is_fused for one in mlpfuse.activity(model).chains)


@pytest.mark.usefixtures("reference")
def test_gathered_rows_that_others_use_are_made():
    model, plain, h, i, _ = graph(lambda m, h, i: (m.net(rows := h[i]), rows))
    agree(model, plain, h, i)
    assert not fused_ops(model)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("body", "extras"),
    [
        (lambda m, h, i: (m.a(y := m.net(h[i]).relu()), m.b(y)), {"heads"}),
        (lambda m, h, i: m.net(cat([h[:, :5][i], octaves(h[i, :1], 1)], -1)), {"concat", "encoding"}),
    ],
)
def test_a_declined_gather_takes_nothing_else_with_it(body, extras):
    model, plain, h, i, _ = graph(body)
    with torch.no_grad():
        agree(model, plain, h, i.int())
    assert [set(one.extras) for one in mlpfuse.activity(model).chains if one.is_fused] == [extras]


def _into_zeros(h, j, x):
    total = torch.zeros(h.shape[0], 8)
    total.index_add_(0, j, x)
    return total


def _into_a_list_of_sizes(h, j, x):
    sizes = list(x.size())
    sizes[0] = len(h)
    return torch.zeros(sizes, dtype=x.dtype, device=x.device).scatter_add_(0, j[:, None].expand(x.size()), x)


def _by_segment(h, j, x):
    total = x.new_full((h.size(0), x.size(1)), 0)
    total.scatter_add_(0, j.unsqueeze(-1).expand(-1, x.size(1)), x)
    return total


def _into_a_view(h, j, x):
    total = torch.zeros_like(h)
    other = total[:2]
    total.index_add_(0, j, x)
    return other


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("drain", "fused"),
    [
        (lambda h, j, x: h.index_add(0, j, x), True),
        (lambda h, j, x: torch.index_add(h * 0, dim=0, index=j, source=x), True),
        (lambda h, j, x: h.new_zeros(9, 8).index_add_(0, j, x), True),
        (_into_zeros, True),
        (_into_a_list_of_sizes, True),
        (_by_segment, True),
        (lambda h, j, x: x.new_full((9, x.shape[-1]), 2.5).index_add_(0, j, x), True),
        (lambda h, j, x: x.new_zeros((9,) + x.shape[1:]).index_add(0, j, x), True),  # noqa: RUF005
        (lambda h, j, x: h.new_zeros(9, x.size(1)).scatter_add(0, j[:, None].repeat(1, x.size(1)), x), True),
        (lambda h, j, x: x.new_full((x.size(0), x.size(1)), 0).index_add_(0, j, x), False),
        (lambda h, j, x: h.scatter_add(0, j[:, None].expand(-1, 8), x), True),
        (lambda h, j, x: torch.zeros_like(h).scatter_add_(0, j.view(-1, 1).expand_as(x), x), True),
        (lambda h, j, x: h.scatter_add(0, (j[:, None] + torch.arange(8)) % NODES, x), False),
        (lambda h, j, x: h.index_add(0, j, x, alpha=2), False),
        (lambda h, j, x: (h.index_add(0, j, x), x), False),
        (lambda h, j, x: h.clone().index_add_(0, j, x), False),
        (_into_a_view, False),
    ],
)
def test_spellings_of_a_sum_by_index(drain, fused):
    model, plain, *args = graph(lambda m, h, i, j: drain(h * m.gain, j, m.net(h[i])))
    agree(model, plain, *args)
    assert fused_ops(model) <= {"gather", "index_add"} and ("index_add" in fused_ops(model)) == fused


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("drain", [_by_segment, _into_a_list_of_sizes])
@pytest.mark.parametrize("last", [lambda h, i, y: y.relu(), lambda h, i, y: y * h[i]])
def test_under_autocast_a_table_has_the_dtype_of_the_rows_that_it_was_made_after(drain, last):
    model, plain, *args = graph(lambda m, h, i, j: drain(h, j, last(h, i, m.net(h[i]))))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(*args), plain(*args), rtol=0, atol=0)
    assert fused_ops(model) == {"gather", "index_add"}


@pytest.mark.usefixtures("reference")
def test_a_table_made_after_rows_of_another_rank_or_dtype_is_left_to_pytorch():
    def body(m, h, j, dtype):
        x = m.net(h)
        return torch.zeros((9,) + x.shape[1:], dtype=dtype).index_add_(0, j, x)  # noqa: RUF005

    model, plain, _, _, j = graph(body)
    agree(model, plain, torch.randn(EDGES, 2, 8), j, torch.float32)
    with pytest.raises(RuntimeError, match="same scalar type"):
        model(torch.randn(EDGES, 8), j, torch.float16)
    assert not fused_ops(model)


@pytest.mark.usefixtures("reference")
def test_a_table_may_be_filled_with_what_only_the_dtype_of_its_rows_can_hold():
    def body(m, h, i):
        x = m.net(rows := h[i]) + rows
        return x.new_full((9, x.size(1)), -1e6).index_add_(0, i, x)

    model, plain, h, i, _ = graph(body)
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(model.half()(h, i), plain.half()(h, i), rtol=0, atol=0)


@pytest.mark.usefixtures("reference")
@torch.no_grad()
def test_a_table_made_after_another_value_of_the_block():
    def body(m, h, i):
        other, x = m.b(first := m.a(h[i])), m.c(first)
        return other.new_full((9, x.size(1)), 0).index_add(0, i, x)

    model, plain, h, i, _ = graph(body)
    agree(model, plain, h, i)
    assert "index_add" not in fused_ops(model)


@pytest.mark.parametrize("compiled", [False, True])
def test_differences_and_a_sum_by_segment_in_the_kernels(device, compiled):
    def body(m, h, ends):
        (i, j), h = ends, h * m.gain
        return _by_segment(h, i, m.net(cat([(own := h[i]), h[j] - own], 1)).relu())

    with device:
        model, plain, h, *ends = graph(body, 16, backends=["cuda"])
    ops.calls.clear()
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    agree(run, plain, h, torch.stack(ends))
    (entry,) = (one for one in mlpfuse.activity(model).chains if one.is_fused)
    assert entry.extras == ("gather", "residual", "concat", "index_add") and bool(ops.calls) == compiled


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("spread", [lambda j: j[:, None], lambda j: j[:4, None].expand(-1, 8)])
def test_a_scatter_of_only_some_values_is_left_to_pytorch(spread):
    model, plain, *args = graph(lambda m, h, i, j: h.scatter_add(0, spread(j), m.net(h[i])))
    with torch.no_grad():
        agree(model, plain, *args)
    assert "index_add" not in fused_ops(model)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("training", [False, True])
def test_deterministic_mode_leaves_sums_by_index_to_pytorch(training):
    model, plain, h, i, _ = graph(lambda m, h, i: m.net((h * m.gain)[i]))
    torch.use_deterministic_algorithms(True)
    try:
        with torch.set_grad_enabled(training):
            agree(model, plain, h, i)
    finally:
        torch.use_deterministic_algorithms(False)
    assert fused_ops(model) == (set() if training else {"gather"})


def test_the_zoos_edge_update():
    model, plain = twins(CASES["edge_update"].build(), backends=["cuda"])
    agree(model, plain, *CASES["edge_update"].inputs(8))
    assert fused_ops(model) == {"gather"}


def test_indices_that_change_before_the_backward_raise():
    model, plain, h, i, _ = graph(lambda m, h, i: m.net((h * m.gain)[i]), backends=["cuda"])
    for net in (model, plain):
        y = net(h, index := i.clone())
        index.zero_()
        with pytest.raises(RuntimeError, match="inplace"):
            y.sum().backward()
    assert fused_ops(model) == {"gather"}


def test_a_force_field_has_its_messages_in_one_block(device):
    with device:
        net, loss = WORKLOADS["force_field"].build(2048)
    model, plain = twins(net, backends=["cuda"])
    for _ in range(3):
        with programs() as seen:
            ours, theirs = (torch.autograd.grad(loss(one), [*one.parameters()]) for one in (model, plain))
        assert all((a - b).norm() <= 1e-4 * b.norm() for a, b in zip(ours, theirs, strict=True))
    assert any(one and one.workload.graph.where("index_add") and one.order == 2 for one in seen)
    assert fused_ops(model) == {"gather", "index_add"}


def _passed_on(use, net=lambda m, x: m.net(x)):
    def body(m, h, i, j):
        rows = net(m, (h * m.gain)[i])
        return torch.zeros_like(h).index_add(0, j, rows), use(m, rows)

    return body


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (_passed_on(lambda m, rows: m.a(rows)), True),
        (_passed_on(lambda m, rows: cat([rows, rows + 1], -1)), False),
        (_passed_on(lambda m, rows: cat([rows, rows], -1)), True),
        (_passed_on(lambda m, rows: rows.contiguous()), False),
        (_passed_on(lambda m, rows: m.a(rows), lambda m, x: m.net(x).sigmoid()), False),
    ],
)
def test_rows_that_are_summed_may_go_on_where_nothing_can_see_them(body, fused):
    model, plain, *args = graph(body, backends=["cuda"])
    agree(model, plain, *args)
    for used in range(2):
        found = [torch.autograd.grad(net(*args)[used].sum(), net.gain) for net in (model, plain)]
        torch.testing.assert_close(*found)
    assert ("index_add" in fused_ops(model)) == fused


def test_a_mesh_sums_each_steps_edges_in_the_block_that_makes_them(device):
    with device:
        net, loss = WORKLOADS["mesh"].build(2**14)
    model, plain = twins(net, backends=["cuda"])
    ours, theirs = (torch.autograd.grad(loss(one), [*one.parameters()]) for one in (model, plain))
    assert all((a - b).norm() <= 1e-4 * b.norm() for a, b in zip(ours, theirs, strict=True))
    assert sum("index_add" in one.extras for one in mlpfuse.activity(model).chains if one.is_fused) == 6
