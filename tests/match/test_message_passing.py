"""PyTorch Geometric's ``propagate``, beside its untouched twin."""

import pytest
import torch

import mlpfuse
from tests.capture.helpers import Net, agree, mlp, twins
from tests.chains import needs_hopper

geometric = pytest.importorskip("torch_geometric.nn", exc_type=ImportError)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Mesh(geometric.MessagePassing):
    def __init__(self, aggr="sum", **options):
        super().__init__(aggr, **options)
        self.net = mlp(24, 16, 8)

    def forward(self, x, edge_index, edge_attr):
        return x + self.propagate(edge_index, x=x, edge_attr=edge_attr)

    def message(self, x_i, x_j, edge_attr):
        return self.net(torch.cat([x_i, x_j, edge_attr], -1))


def graph(nodes=6, edges=20):
    return torch.randn(nodes, 8), torch.randint(nodes, (2, edges)), torch.randn(edges, 8)


def indexing(model):
    ran = (one for one in mlpfuse.activity(model).chains if one.calls.keys() - {"torch"})
    return {word for one in ran for word in one.extras} & {"gather", "index_add"}


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({"aggr": "sum"}, {"gather", "index_add"}),
        ({"aggr": "mean", "flow": "target_to_source"}, {"gather", "index_add"}),
        ({"aggr": "max"}, set()),
    ],
)
def test_gathers_and_sums_are_fused(options, fused):
    model, plain = twins(Mesh(**options))
    for size in ((6, 20), (9, 31), (4, 0)):
        agree(model, plain, *graph(*size))
    assert indexing(model) == fused


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(("aggr", "fused"), [("add", {"gather", "index_add"}), ("max", set())])
def test_edge_convolutions_hold_their_difference(aggr, fused):
    model, plain = twins(geometric.EdgeConv(mlp(16, 16, 8), aggr))
    agree(model, plain, *graph()[:2])
    assert indexing(model) == fused
    assert all("residual" in one.extras for one in mlpfuse.activity(model).chains if one.is_fused)


@pytest.mark.usefixtures("reference")
def test_scatter_outside_message_passing():
    def body(m, x, ends, features):
        source, sink = ends
        return scatter(m.net(torch.cat([x[source], features], 1)), sink, 0, x.size(0), "mean")

    scatter = pytest.importorskip("torch_geometric.utils").scatter
    model, plain = twins(Net(body, net=mlp(16, 16, 8)))
    agree(model, plain, *graph())
    assert indexing(model) == {"gather", "index_add"}


@pytest.mark.usefixtures("reference")
def test_under_autocast_the_sum_keeps_the_dtype_of_the_messages():
    model, plain = twins(Mesh())
    given = graph()
    model(*given)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(*given), plain(*given), rtol=0, atol=2e-2)
    assert all(one.calls == {"reference": 2} for one in mlpfuse.activity(model).chains if one.is_fused)


@pytest.mark.usefixtures("reference")
def test_under_a_vmap_the_zeros_are_batched():
    model, plain = twins(Mesh())
    x, *rest = graph()
    model(x, *rest)
    found = (torch.vmap(net, (0, None, None))(torch.stack([x, -x]), *rest) for net in (model, plain))
    torch.testing.assert_close(*found)


@pytest.mark.usefixtures("reference")
def test_its_own_hooks_and_errors_still_work():
    model, plain = twins(Mesh())
    agree(model, plain, *graph())
    x, ends, features = graph()
    with pytest.raises(IndexError, match="larger than 5"):
        model(x, ends + 3, features)
    for net in (model, plain):
        net.register_message_forward_hook(lambda module, inputs, messages: 3 * messages)
    agree(model, plain, *graph())


@needs_hopper
@pytest.mark.usefixtures("cuda_kernels")
def test_schnets_convolution_with_its_cutoff_is_one_block(device):
    block = geometric.models.schnet.InteractionBlock(8, 5, 16, 3.0).conv
    model, plain = twins(block.to(device), backends=["cuda"])
    x, ends, _ = graph()
    agree(model, plain, *(one.to(device) for one in (x, ends, torch.rand(20), torch.randn(20, 5))))
    (found,) = (one for one in mlpfuse.activity(model).chains if one.is_fused)
    assert found.extras == ("gate", "gather", "index_add") and found.calls == {"cuda": 1}


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("in_place", [False, True])
def test_one_number_for_each_row_is_fused_unless_an_op_in_place_would_widen_it(in_place):
    def body(m, x, cutoff):
        h = m.b(m.a(x).relu())
        return m.weigh(h).mul_(h) if in_place else m.weigh(h).sigmoid() * h * cutoff

    model, plain = twins(Net(body, weigh=torch.nn.Linear(8, 1)))
    given = torch.randn(5, 8), torch.rand(5, 1)
    if in_place:
        with pytest.raises(RuntimeError, match="broadcast"):
            model(*given)
    else:
        agree(model, plain, *given)
        assert [one.layers for one in mlpfuse.activity(model).chains] == [("a", "b", "weigh")]


@pytest.mark.usefixtures("reference")
def test_zeros_like_the_result_of_a_sparse_layer_are_dense():
    def body(m, x):
        return torch.nn.functional.linear(m.b(m.a(x).relu()), m.sparse).new_zeros(2, 8)

    model, _ = twins(Net(body))
    model.sparse = torch.nn.Parameter(torch.eye(8).to_sparse())
    assert model(torch.randn(3, 8)).layout is torch.strided
