"""Blocks through ``optimize``, on the real kernels, beside their untouched twins."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import mlpfuse
from mlpfuse.autotune.block_shapes import gated
from mlpfuse.ir.workload import Workload
from mlpfuse.options import Options
from mlpfuse.runtime import compiling, ops
from mlpfuse.runtime.dispatcher import Dispatcher
from tests.backends.test_blocks import sample
from tests.hazards.twins import (
    N_IN,
    N_OUT,
    WIDTH,
    Twins,
    assert_same,
    cotangent,
    gradients,
    infer,
    sequential,
    step,
    through,
)


class Residual(nn.Module):
    def __init__(self, rate=0.0, in_place=False):
        super().__init__()
        self.up, self.down = nn.Linear(N_IN, WIDTH), nn.Linear(WIDTH, N_IN)
        self.drop, self.norm = nn.Dropout(rate, in_place), nn.LayerNorm(N_IN)

    def forward(self, x, shortcut=None):
        y = self.drop(self.down(self.drop(F.gelu(self.up(x)))))
        return self.norm(y + (x if shortcut is None else shortcut))


class Gated(nn.Module):
    def __init__(self, norm=None):
        super().__init__()
        self.norm = norm or nn.RMSNorm(N_IN)
        self.both, self.down = nn.Linear(N_IN, 2 * WIDTH), nn.Linear(WIDTH, N_IN)

    def forward(self, x):
        value, gate = self.both(self.norm(x)).chunk(2, dim=-1)
        return self.down(value * F.silu(gate))


class WrittenOutNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(N_IN) + 0.5)

    def forward(self, x):
        wide = x.to(torch.float32)
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * wide.to(x.dtype)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.left, self.right = (
            nn.Linear(N_IN, WIDTH),
            nn.Linear(WIDTH, N_OUT),
            nn.Linear(WIDTH, 1),
        )
        self.stem, self.norm = nn.Linear(N_IN, N_IN), nn.LayerNorm(WIDTH)

    def forward(self, x):
        h = self.norm(self.trunk(self.stem(x).relu())).tanh()
        return self.left(h), self.right(h).exp()


def convolutions(kind=nn.Conv2d, norm=nn.BatchNorm2d):
    model = nn.Sequential(kind(N_IN, WIDTH, 1), norm(WIDTH), nn.Tanh(), kind(WIDTH, N_OUT, 1)).eval()
    model[1].running_mean.normal_(), model[1].running_var.uniform_(0.5, 2)
    return model


def extras(model):
    (entry,) = mlpfuse.activity(model).chains
    assert entry.backend == "triton", entry.reason
    return entry.extras


@pytest.mark.parametrize("in_place", [False, True])
def test_dropout_draws_the_originals_own_numbers(device, in_place):
    twins = Twins(device, lambda: Residual(0.3, in_place))
    assert extras(twins.model) == ("dropout", "residual", "LayerNorm")
    twins.agree(lambda model, x: (step(model, x), infer(model, x), torch.rand(3, device=device)))
    twins.change(nn.Module.half)
    twins.agree(infer, torch.randn(5, 67, N_IN, device=device).half())  # A mask depends on the dtype too.


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpointing(device, reentrant):
    twins = Twins(device, lambda: Residual(0.3))
    twins.agree(through(lambda model, x: checkpoint(model, x, use_reentrant=reentrant)))


@pytest.mark.parametrize(
    "build", [Residual, Gated, lambda: Gated(WrittenOutNorm())], ids=["post", "pre", "formula"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast_gives_the_originals_dtypes(device, build, dtype):
    def cast(model, x):
        with torch.autocast(device.type, torch.float16):
            return model(x)

    twins = Twins(device, build)
    twins.agree(through(cast), twins.x.to(dtype), tolerance=4e-3)
    assert {"RMSNorm", "LayerNorm"} & set(extras(twins.model))


def test_rms_norm_has_pytorchs_default_epsilon(device):
    twins = Twins(
        device, lambda: Gated().half(), run=infer, x=torch.randn(12, N_IN, device=device).half() * 3e-4
    )
    assert extras(twins.model) == ("RMSNorm", "gate")


def test_an_unused_head_gets_no_gradient_and_cannot_spoil_the_others(device):
    twins = Twins(device, Heads, run=through(lambda model, x: torch.cat(model(x), 1)))
    assert extras(twins.model) == ("LayerNorm",)
    assert extras(Twins(device, Heads, run=infer).model) == ("LayerNorm", "heads")
    twins.change(lambda model: nn.init.constant_(model.right.bias, 1e3))
    assert twins.agree(through(lambda model, x: model(x)[0]))["right.weight"] is None


def test_one_head_may_be_stepped_before_the_others_backward(device):
    def in_turn(model, x):
        left, right = model(x)
        right.sum().backward(retain_graph=True)
        torch.optim.SGD(model.right.parameters(), 0.1).step()
        nn.init.zeros_(model.left.bias)
        left.square().sum().backward()
        return gradients(model)

    Twins(device, Heads, run=in_turn)


@pytest.mark.parametrize("name", ["trunk.weight", "norm.bias", "left.weight"])
def test_a_head_refuses_what_has_changed_since_its_forward(device, name):
    twins = Twins(device, Heads, run=through(lambda model, x: torch.cat(model(x), 1)))
    left, _ = twins.model(twins.x)
    nn.init.zeros_(twins.model.get_parameter(name))
    with pytest.raises(RuntimeError, match=r"in.?place"):
        left.sum().backward()


def test_hooks_on_an_unused_head_are_not_called(device):
    def left_alone(model, x):
        outputs = model(x)
        for y in outputs:
            y.register_hook(lambda grad: 2 * grad)
        return outputs[0]

    def clamp(param):
        param.grad.clamp_(-1, 1)

    Twins(device, Heads, run=through(left_alone))
    for hook in (
        lambda p: p.register_hook(torch.tanh),
        lambda p: p.register_post_accumulate_grad_hook(clamp),
    ):
        twins = Twins(device, Heads, run=infer)
        twins.change(lambda model, hook=hook: hook(model.right.weight))
        twins.agree(through(left_alone))


def test_heads_on_a_frozen_trunk_keep_separate_graphs(device):
    def separately(model, x):
        for y in model(x):
            y.sum().backward()
        return gradients(model)

    twins = Twins(device, Heads, run=infer)
    twins.change(lambda model: [part.requires_grad_(False) for part in (model.stem, model.trunk, model.norm)])
    twins.agree(separately)


def test_a_residual_may_be_changed_in_place_before_the_backward(device):
    def call(model, x):
        shortcut = x * 2
        y = model(x, shortcut)
        shortcut.zero_()
        return y

    Twins(device, Residual, run=through(call))


def test_double_backward_and_a_retained_graph(device):
    def run(model, x):
        model.zero_grad()
        x = x.clone().requires_grad_()
        y = model(x)
        y.backward(cotangent(y), retain_graph=True)
        (slope,) = torch.autograd.grad(y, x, cotangent(y), create_graph=True)
        slope.square().sum().backward()
        return gradients(model)

    Twins(device, lambda: Residual(0.3), run=run, tolerance=1e-4)


def test_a_residual_that_broadcasts_leaves_the_chain_inside_fused(device):
    twins = Twins(device, Residual, run=through(lambda model, x: model(x, x[:1])))
    assert extras(twins.model) == ()


@pytest.mark.parametrize("shape", [(0, N_IN), (N_IN,), (2, 1, 3, N_IN)])
def test_any_rank_and_no_rows(device, shape):
    Twins(device, Residual).agree_always(torch.randn(shape, device=device), fused=0 not in shape)


@pytest.mark.parametrize("build", [sequential, Residual])
def test_a_sign_that_is_only_a_flag_counts(device, build):
    def negated_gradient(model, x):
        y = model(x)
        return torch.autograd.grad(y, [*model.parameters()], torch._neg_view(cotangent(y)))

    def negate_bias(model):
        layer = next(model.children())
        layer.bias = nn.Parameter(torch._neg_view(layer.bias))

    twins = Twins(device, build)
    for x in (torch.complex(twins.x, twins.x).conj().imag, torch._neg_view(twins.x)):
        twins.agree(infer, x)
        twins.agree(negated_gradient, x)
    twins.change(negate_bias)
    twins.agree(infer, fused=False)


def test_strided_and_permuted_inputs_keep_the_outputs_strides(device):
    def call(model, x):
        y = model(x)
        return y, y.stride()

    class Plain(Residual):
        def forward(self, x):
            return x + self.down(self.up(x).relu())

    twins, wide = Twins(device, Plain), torch.randn(3, 4, 2 * N_IN + 1, device=device)
    for x in (wide[..., 1::2], wide[:1, :, :N_IN].expand(3, -1, -1), wide[..., :N_IN].transpose(0, 1)):
        twins.agree(call, x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_keep_their_memory_format(device, layout):
    x = torch.randn(3, N_IN, 5, 7, device=device).to(memory_format=layout)
    twins = Twins(device, convolutions, x=x)
    assert extras(twins.model) == ("1x1 conv", "BatchNorm")
    twins.agree(lambda model, x: infer(model, x).stride())
    twins.agree_always(x[0][None, :, :4, :4].clone(memory_format=layout))


def test_planes_of_any_size_are_offered_for_timing():
    model, x = convolutions().eval(), torch.empty(4, N_IN, 85, 85, device="meta")
    (block,) = mlpfuse.explain(model, (x,), gpu="h100").chains
    assert "profile --model" in block.reason
    assert "256 or more" in mlpfuse.explain(model, (x[..., :5, :5],), gpu="h100").chains[0].reason


def test_channels_last_heads_keep_the_stride_of_a_single_image(device):
    def build():
        model = Heads()
        model.stem, model.trunk, model.left, model.right = (nn.Conv2d(N_IN, N_IN, 1) for _ in range(4))
        model.norm = nn.Identity()
        return model

    x = torch.randn(1, 5, 7, N_IN, device=device).movedim(-1, 1)
    for run in (infer, nn.Module.__call__):
        Twins(device, build, run=lambda model, x, run=run: [(y, y.stride()) for y in run(model, x)], x=x)


def test_a_channels_last_output_is_no_view(device):
    def changed(model, x):
        y, shift = infer(model, x), torch.ones(1, device=device, requires_grad=True)
        y += shift
        return (
            model(x).detach_(),
            step(model, x, lambda x: model(x).relu_()),
            torch.autograd.grad(y.sum(), shift),
        )

    x = torch.randn(3, N_IN, 5, 7, device=device).to(memory_format=torch.channels_last)
    Twins(device, convolutions, run=changed, x=x)


@pytest.mark.parametrize(
    ("width", "eps", "value"), [(192, 1e-12, 3.3), (64, 1e-12, 0.1), (100, 1e-5, 1000.3)]
)
def test_layer_norm_of_equal_values_is_zero(device, width, eps, value):
    def build():
        return nn.Sequential(nn.LayerNorm(width, eps), nn.Linear(width, WIDTH), nn.Linear(WIDTH, N_OUT))

    twins = Twins(device, build, run=infer, x=torch.randn(2, width, device=device))
    found = infer(twins.model, torch.full_like(twins.x, value))
    assert_same(found, infer(twins.plain, torch.zeros_like(twins.x)), tolerance=1e-6)
    assert extras(twins.model) == ("LayerNorm",)


def test_batch_norm_follows_its_mode_and_statistics(device):
    twins = Twins(
        device,
        functools.partial(convolutions, nn.Conv1d, nn.BatchNorm1d),
        x=torch.randn(2, N_IN, 9, device=device),
    )
    twins.change(nn.Module.train)
    twins.agree(infer, fused=False)
    twins.change(nn.Module.eval)
    twins.agree_always()
    twins.fail_alike(infer, twins.x[0])


def test_batch_norm_over_another_axis_is_not_fused(device):
    def build():
        return nn.Sequential(nn.Linear(N_IN, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, N_OUT)).eval()

    twins = Twins(device, build)
    twins.change(lambda model: model[1].running_mean.normal_())
    twins.agree(x=torch.randn(2, WIDTH, N_IN, device=device), fused=False)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm_is_fused_and_stays_fresh(device, norm):
    def run(model, x):
        return step(model, x), model.up.weight

    twins = Twins(device, Residual)
    twins.change(lambda model: (norm(model.up), norm(model.down)))
    twins.agree(run)
    twins.change(lambda model: torch.optim.SGD(model.parameters(), 0.1).step())
    twins.agree(run)
    assert extras(twins.model) == ("residual", "LayerNorm")


@pytest.mark.parametrize("way", ["optimize", "backend"])
def test_a_gate_stays_fused_under_compile(device, way):
    torch.compiler.reset()
    ops.calls.clear()
    twins = Twins(device, Gated)
    if way == "optimize":
        twins.model = torch.compile(twins.model, fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        options = {"force": True, "backends": ["triton"]}
        twins.model = torch.compile(
            copy.deepcopy(twins.plain), fullgraph=True, backend="mlpfuse", options=options
        )
    for rows in (12, 7):
        twins.agree(lambda model, x: list(step(model, x).values()), torch.randn(rows, N_IN, device=device))
    assert ops.calls == {"triton": 2, "triton backward": 2}


def test_the_registered_op_passes_opcheck(device):
    workload = Workload.of(gated(N_IN, WIDTH), "fp32")
    tensors = [tensor.requires_grad_() for tensor in sample(workload, device, 6)]
    dispatcher = Dispatcher(workload.graph, Options(backends=("triton",), force=True))
    _, key = compiling.choose(dispatcher, [*map(FakeTensorMode().from_tensor, tensors)], training=True)
    assert set(torch.library.opcheck(torch.ops.mlpfuse.route.default, (tensors, key)).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_training_step_with_dropout_in_a_cuda_graph(device):
    def captured(model, x):
        x, side, graph = x.clone().requires_grad_(), torch.cuda.Stream(), torch.cuda.CUDAGraph()

        def run():
            y = model(x)
            return y.detach(), torch.autograd.grad(y, [x, *model.parameters()], cotangent(y))

        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            run()
        with torch.cuda.graph(graph, stream=side):
            results = run()
        graph.replay()
        first = results[0].clone()
        graph.replay()
        assert not torch.equal(first, results[0])
        return results

    twins = Twins(device, lambda: Residual(0.3), run=captured)
    assert mlpfuse.activity(twins.model).chains[0].calls == {"triton": 2}
