"""BatchNorm in training on the generated kernels: emulated without a GPU."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import mlpfuse
from mlpfuse.autotune.block_shapes import Sketch
from mlpfuse.backends import check
from mlpfuse.backends.cuda.graph.phases import Phases
from mlpfuse.cli.bench.workloads import octaves
from mlpfuse.ir.workload import PLAIN, Layout
from tests.backends.test_cuda_graph import meets_the_contract, prepare, trained
from tests.blocks import needs_of, points
from tests.capture.helpers import Net, agree, mlp, twins
from tests.chains import ON_GPU, assert_within_contract, needs_hopper
from tests.hazards.twins import cotangent

pytestmark = [needs_hopper, pytest.mark.usefixtures("cuda_kernels")]

ROWS = 60_002 if ON_GPU else 74


def residual():
    sketch = Sketch(5, 9)
    h = sketch.layer(sketch.op("concat", 0, 1), 70)
    branch = sketch.op("dropout", sketch.norm(sketch.layer(h, 12, "tanh"), "training_norm"), number=0.25)
    sketch.op("add", h, sketch.layer(branch, 70))
    return sketch.block()


@pytest.mark.parametrize("mode", ["fp32", "tf32", "fp16", "bf16-autocast"] if ON_GPU else ["fp16-autocast"])
@pytest.mark.parametrize("channels_first", [True, False][: 1 + ON_GPU])
def test_a_residual_block_meets_the_contract(device, mode, channels_first):
    block = replace(residual(), channels_first=channels_first)
    meets_the_contract(trained(block, mode), device, rows=ROWS)


@settings(max_examples=40)
@given(block=st.sampled_from([residual(), points([3, 8, 8, 5])]), data=st.data())
def test_each_phase_reads_only_what_earlier_ones_gave(block, data):
    found = Phases(trained(block), Layout(needs_grad=(needs := data.draw(needs_of(block)))))
    known = {*range(found.first_seed)}
    for phase in (*found.forward, *found.backward):
        known |= {*range(found.whole.input_count)} if phase in found.backward else set()
        assert known.issuperset(phase.reads) and not phase.graph.where("column_mean")
        known.update(phase.gives)
    assert known.issuperset(~at for at in range(1 + sum(needs)))


def test_each_norm_takes_two_passes_forward_and_one_back_and_each_matmul_runs_once():
    found = Phases(trained(points([6, 64, 64, 128])), PLAIN)
    assert (len(found.forward), len(found.backward)) == (7, 4)
    assert sum(len(one.graph.where("matmul", "matmul_t")) for one in found.forward + found.backward) == 6


def network():
    layers = [(nn.Conv1d(a, b, 1), nn.BatchNorm1d(b), nn.ReLU(inplace=True)) for a, b in ((3, 20), (20, 6))]
    return nn.Sequential(*layers[0], *layers[1])


@pytest.fixture
def triplets(device):
    """The fused model, its twin, and that in float64."""
    model, plain = twins(network().to(device), backends=["cuda"])
    return model, plain, copy.deepcopy(plain).double()


def fused(model):
    entries = mlpfuse.activity(model).chains
    return sum(one.calls.get("cuda", 0) for one in entries if "BatchNorm in training" in one.extras)


def step(net, x, call=lambda net, x: net(x)):
    """A bias before a norm has a gradient of zero, and so none to compare."""
    y = call(net, x := x.to(net[0].weight.dtype).detach().requires_grad_())
    params = [param for name, param in net.named_parameters() if name not in ("0.bias", "3.bias")]
    return [y, *torch.autograd.grad(y, [x, *params], cotangent(y)), *(one.double() for one in net.buffers())]


def assert_right(triplets, x, **options):
    for found in zip(*(step(net, x, **options) for net in triplets), strict=True):
        assert_within_contract(*found)


def test_the_running_statistics_follow_the_momentum_of_each_step(device, triplets):
    for momentum, shape in ((0.1, (3, 3, 41)), (0.6, (2, 3, 25)), (None, (1, 3, 77))):
        for net in triplets:
            net[1].momentum = momentum
        assert_right(triplets, torch.randn(shape, device=device) + 1)
    assert fused(triplets[0]) == 3 and triplets[0](torch.randn(2, 3, 9, device=device)).is_contiguous()


def test_a_large_mean_and_a_constant_channel_lose_nothing(device, triplets):
    for net in triplets:
        net[0].bias.data[:10] += 1000
        net[0].weight.data[::7] = 0
        net[1].bias.data += 0.25  # A constant channel would otherwise sit on the ReLU's kink.
    assert_right(triplets, torch.randn(2, 3, 41, device=device))
    assert fused(triplets[0]) == 1


def test_in_a_checkpoint_pytorch_updates_the_statistics_twice(device, triplets):
    x = torch.randn(2, 3, 41, device=device)
    assert_right(triplets, x, call=lambda net, x: checkpoint(net, x, use_reentrant=False))
    assert not fused(triplets[0]) and triplets[0][1].num_batches_tracked == 2


def test_a_second_derivative_updates_nothing_again(device, triplets):
    def slope(net, x):
        return torch.autograd.grad(net(x).square().sum(), x, create_graph=True)[0]

    assert_right(triplets, torch.randn(2, 3, 41, device=device), call=slope)
    assert fused(triplets[0]) == 1 and triplets[0][1].num_batches_tracked == 1


def test_one_row_raises_pytorchs_error(device, triplets):
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        triplets[0](torch.randn(1, 3, 1, device=device))


def test_pieces_of_planes_repeat_bit_for_bit(device):
    workload = trained(points([3, 20, 6]))
    runner, tensors = prepare(workload, device), check.sample(workload, 602, device)
    grads = [torch.randn(602, 6, device=device)]
    with runner.crowded():
        first, second = (check.squared_errors(runner, tensors, grads) for _ in range(2))
    assert torch.equal(first[:, 0], second[:, 0]) and check.relative(first, True).gradient < 1e-5


def test_a_batchs_variance_may_be_beyond_fp16_and_an_infinite_one_stays_so(device):
    pair = twins(nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)), backends=["cuda"])
    x = 700 * torch.randn(40, 3, device=device, dtype=torch.float16)
    with torch.no_grad():
        for net in pair:
            net.to(device, torch.float16)[1].running_var[0] = torch.inf
            net(x)
    torch.testing.assert_close(*(net[1].running_var for net in pair), rtol=2e-3, atol=0)
    assert fused(pair[0]) == 1 and pair[0][1].running_var[1:].isfinite().all()


def _between(m, x):
    h = m.norm(m.a(x))
    return m.norm.running_mean * 2, m.b(h.relu())


def _before(m, x):
    side = m.c(h := m.a(x).relu()) - m.norm.running_mean
    return side, m.norm(m.b(h))


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("body", [_between, _before, lambda m, x: m.b(m.norm(m.a(x))) * m.norm.running_var])
def test_a_norm_whose_running_statistics_another_op_reads_stays_in_pytorch(body):
    model, plain = twins(Net(body, norm=nn.BatchNorm1d(8)))
    with torch.no_grad():
        agree(model, plain, torch.randn(9, 8))
    assert not any("BatchNorm in training" in one.extras for one in mlpfuse.activity(model).chains)


def _messages(m, h, i):
    return torch.zeros_like(h).index_add(0, i, m.net(m.norm(m.b(m.a(h[i]).relu()))))


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("body", "extras"),
    [
        (lambda m, h, i: m.wide(m.norm(m.a(h)).relu()), {"LayerNorm"}),
        (lambda m, h, i: m.c(m.norm(m.code(octaves(h[:, :2], 1)))), {"encoding"}),
        (_messages, {"gather", "index_add"}),
    ],
)
def test_where_it_is_declined_the_blocks_around_the_norm_are_not_lost(body, extras):
    wide = nn.Sequential(nn.Linear(8, 512), nn.LayerNorm(512), nn.Linear(512, 8))
    net = Net(body, norm=nn.BatchNorm1d(8), wide=wide, code=mlp(6, 8, 8), net=mlp(8, 8, 8))
    model, _ = twins(net)
    with torch.autograd.graph.save_on_cpu():
        model(torch.randn(5, 8), torch.randint(5, (9,)))
    assert {word for one in mlpfuse.activity(model).chains if one.is_fused for word in one.extras} == extras


@pytest.mark.parametrize(("batch", "words"), [(1024, "profile --model"), (8, "large batches")])
def test_it_is_never_guessed_and_timed_only_on_large_batches(batch, words):
    (block,) = mlpfuse.explain(network(), (torch.empty(batch, 3, 512, device="meta"),), gpu="h100").chains
    assert block.extras == ("1x1 conv", "BatchNorm in training") and words in block.reason
