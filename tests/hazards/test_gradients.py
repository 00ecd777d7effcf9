"""Where autograd's own rules decide the result: poles, absent gradients, changes in place, checkpoints."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mlpfuse
from tests.chains import error, needs_hopper
from tests.hazards.test_blocks import Gated, Heads, Residual, convolutions
from tests.hazards.twins import (
    N_IN,
    ROWS,
    WIDTH,
    Twins,
    cotangent,
    gradients,
    infer,
    sequential,
    step,
    through,
)

BACKENDS = ["triton", pytest.param("cuda", marks=[pytest.mark.gpu, needs_hopper])]


@pytest.fixture(params=["eager", "compiled"])
def calling(request):
    """Turns a model into what calls it."""
    torch.compiler.reset()
    if request.param == "eager":
        return lambda model: model
    return lambda model: torch.compile(model, backend="aot_eager", fullgraph=True)


class Squashed(nn.Module):
    def __init__(self, squash, block):
        super().__init__()
        self.up, self.down, self.squash = nn.Linear(N_IN, WIDTH), nn.Linear(WIDTH, N_IN), squash
        self.norm = nn.LayerNorm(WIDTH) if block else nn.Identity()

    def forward(self, x):
        return self.squash(self.down(self.norm(self.up(x)).relu()), x)


#: What ends the model, and a loss with a pole where that saturates.
POLES = {
    "bce": (lambda z, x: z.sigmoid(), lambda y: F.binary_cross_entropy(y, torch.zeros_like(y))),
    "log of sigmoid": (lambda z, x: z.sigmoid(), lambda y: (1 - y + 1e-7).log().mean()),
    "sac": (lambda z, x: z.tanh(), lambda y: (1 - y.square() + 1e-6).log().mean()),
    "scaled sac": (lambda z, x: 2 * z.tanh(), lambda y: (1 - (y / 2).square() + 1e-6).log().mean()),
    "masked": (lambda z, x: z.sigmoid() * torch.ones_like(z), lambda y: (1 - y + 1e-7).log().mean()),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("pole", POLES)
@settings(max_examples=4)
@given(
    bias=st.sampled_from([19.0, -19.0, 9.5, 5.0, 8.0, 16.5, 90.0, -110.0]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    block=st.booleans(),
)
def test_a_loss_with_a_pole_gets_pytorchs_gradient(device, backend, pole, bias, dtype, block):
    if device.type == "cpu" and dtype is torch.bfloat16:
        dtype = torch.float16  # The interpreter has no bf16.
    squash, loss = POLES[pole]

    def flat_gradient(model, x):
        model.zero_grad()
        loss(model(x).double() if x.dtype is torch.float64 else model(x).float()).backward()
        return torch.cat([grad.flatten() for grad in gradients(model).values()])

    x = torch.randn(64, N_IN, device=device, dtype=dtype)
    twins = Twins(device, lambda: Squashed(squash, block).to(dtype), run=infer, x=x, backends=[backend])
    twins.change(lambda model: nn.init.constant_(model.down.bias, bias))
    exact = flat_gradient(copy.deepcopy(twins.plain).double(), x.double())
    plain, ours = flat_gradient(twins.plain, x), flat_gradient(twins.model, x)
    assert sum(entry.calls.get(backend, 0) for entry in mlpfuse.activity(twins.model).chains) == 2
    finite = plain.isfinite()  # In fp16 the loss's own gradient may overflow.
    assert torch.equal(ours.isfinite(), finite)
    ours, plain, exact = ours[finite], plain[finite], exact[finite]
    if not plain.any():
        assert not ours.any()
    else:  # Near saturation one rounding of the output moves PyTorch's own gradient by this much.
        assert error(ours, exact) <= 2 * error(plain, exact) + 1e-6


@pytest.mark.parametrize("pole", ["bce", "sac"])
@pytest.mark.parametrize("block", [False, True])
def test_a_saturated_output_has_no_gradient(device, calling, pole, block):
    squash, loss = POLES[pole]

    def run(model, x):
        nn.init.constant_(model.down.bias, 19)
        loss(calling(model)(x)).backward()
        return gradients(model)

    twins = Twins(device, lambda: Squashed(squash, block), run=infer)
    assert not any(grad.any() for grad in twins.agree(run).values())


class FirstOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, estimate):
        return value + estimate.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@pytest.mark.parametrize("build", [sequential, Residual, Gated, Heads])
def test_an_absent_gradient_stays_absent(device, build):
    found = Twins(device, build, run=infer).agree(through(lambda model, x: FirstOnly.apply(x, model(x)[0])))
    assert all(grad is None for name, grad in found.items() if "." in name)


def test_each_head_has_its_own_backward(device):
    def one_by_one(model, x):
        left, right = model(x)
        left.sum().backward(inputs=[*model.left.parameters()])
        right.sum().backward(inputs=[*model.right.parameters()])
        return gradients(model)

    def late_hook(model, x):
        left, _ = model(x)
        model.right.weight.register_hook(lambda grad: 2 * grad)
        return left

    Twins(device, Heads, run=one_by_one)
    assert Twins(device, Heads, run=infer).agree(through(late_hook))["right.weight"] is None


def test_ddp_misses_an_unused_head(device):
    def two_steps(model, x):
        dist = torch.distributed
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            parallel = nn.parallel.DistributedDataParallel(model)
            parallel(x)[0].sum().backward()
            with pytest.raises(RuntimeError, match="finished reduction"):
                parallel(x)
        finally:
            dist.destroy_process_group()

    Twins(device, Heads, run=two_steps)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("build", [sequential, Residual])
@settings(max_examples=10)
@given(data=st.data(), autocast=st.booleans(), twice=st.booleans(), needs_input=st.booleans())
def test_a_change_before_the_backward_raises_only_where_pytorchs_does(
    device, backend, build, data, autocast, twice, needs_input
):
    autocast = autocast or backend == "cuda"
    twins = Twins(device, build, run=infer, fused=None, backends=[backend])
    name = data.draw(st.sampled_from([*dict(twins.plain.named_parameters()), "input"]))

    def run(model, x):
        x = x.clone().requires_grad_(needs_input) * 1
        with torch.autocast(device.type, torch.float16, enabled=autocast):
            y = model(x)
        with torch.no_grad():
            (x if name == "input" else model.get_parameter(name)).add_(0.5)
        try:
            grads = torch.autograd.grad(y, [*model.parameters()], cotangent(y), create_graph=twice)
        except RuntimeError as problem:
            return "modified by an inplace operation" in str(problem)
        if twice:
            grads += torch.autograd.grad(grads[0].square().sum(), next(model.parameters()))
        return [grad.detach() for grad in grads]

    twins.agree(run, tolerance=2e-2 if autocast else 1e-4)


def test_an_output_that_pytorch_saves_may_not_change(device, calling):
    def changed(model, x):
        y = calling(model)(x)
        y += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()

    for last in (nn.ReLU, nn.Sigmoid):
        Twins(device, lambda last=last: sequential().append(last()), run=changed)


@pytest.mark.parametrize("build", [sequential, Gated])
def test_a_bias_written_behind_autograds_back_changes_no_gradient(device, calling, build):
    def call(model, x):
        y = calling(model)(x)
        next(param for name, param in model.named_parameters() if "bias" in name).data.add_(1)
        return y

    Twins(device, build, run=infer).agree(through(call))


@pytest.mark.parametrize("build", [sequential, Residual])
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_recomputes_as_its_forward_ran(device, build, watched):
    def run(model, x):
        x = x.clone().requires_grad_()
        with FlopCounterMode(display=False) if watched == "forward" else contextlib.nullcontext():
            y = checkpoint(lambda x: model(x) + model(2 * x), x, use_reentrant=False)
        for _ in range(2):
            with FlopCounterMode(display=False) if watched == "backward" else contextlib.nullcontext():
                y.backward(cotangent(y), retain_graph=True)
        return x.grad, gradients(model)

    Twins(device, build, run=infer).agree(run, fused=watched == "backward")


def test_a_checkpoint_outlasts_a_habit_of_higher_derivatives(twins):
    def run(model, x):
        x = x.clone().requires_grad_()
        y = checkpoint(model, x, use_reentrant=False)
        for _ in range(3):
            torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(y, x, cotangent(y))

    twins.agree(run)


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm2d])
def test_gradients_keep_their_parameters_memory_format(device, calling, norm):
    def build():
        model = convolutions()
        model[1] = norm(WIDTH).eval()
        return model.to(memory_format=torch.channels_last)

    def run(model, x):
        return step(model, x, calling(model)), [param.grad.stride() for param in model.parameters()]

    x = torch.randn(2, N_IN, 3, 4, device=device).to(memory_format=torch.channels_last)
    Twins(device, build, run=infer, x=x).agree(run)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_a_norm_of_the_wrong_width_raises(device, norm):
    twins = Twins(device, lambda: Gated(norm(N_IN, elementwise_affine=False)))
    twins.change(lambda model: setattr(model.norm, "normalized_shape", (5,)))
    twins.fail_alike(infer, twins.x)


def test_a_declined_block_tries_the_smaller_ones_inside(device):
    class Conditioned(Gated):
        def forward(self, x, shift):
            return super().forward(x) + shift

    shift = torch.randn(ROWS, N_IN, device=device)
    twins = Twins(device, Conditioned, run=through(lambda model, x: model(x, shift)))
    twins.agree(through(lambda model, x: model(x, shift[:1])))
    calls = {entry.extras: entry.calls for entry in mlpfuse.activity(twins.model).chains}
    assert calls == {
        ("RMSNorm", "gate", "residual"): {"triton": 1, "torch": 1},
        ("RMSNorm", "gate"): {"triton": 1},
    }


@pytest.mark.parametrize("block", [False, True])
@pytest.mark.parametrize("last", [F.elu, F.celu, F.selu])
def test_a_final_activation_in_place_is_derived_from_its_result(device, last, block):
    floor = last(torch.tensor(-99.0)).item()

    def run(model, x):
        nn.init.constant_(model.down.bias, -19)
        (model(x) - floor + 1e-6).abs().log().mean().backward()
        return [grad.abs().max().item() < 1e-3 for grad in gradients(model).values()]

    twins = Twins(device, lambda: Squashed(lambda z, x: last(z, inplace=True), block), run=infer)
    twins.agree(run)


OVERWRITES = {
    "dropout after relu": lambda z, x: F.dropout(z.relu(), 0.5, inplace=True),
    "scaled sigmoid": lambda z, x: z.sigmoid().mul_(2),
    "residual after relu": lambda z, x: z.relu_().add_(x),
    "shifted leaky relu": lambda z, x: F.leaky_relu_(z).add_(1),
    "the operand of softplus": lambda z, x: z.mul_(F.softplus(z).tanh()),
}


@pytest.mark.parametrize("block", [False, True])
@pytest.mark.parametrize("name", OVERWRITES)
def test_overwriting_what_autograd_saved_raises(device, name, block):
    def run(model, x):
        y = model(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
        return y

    Twins(device, lambda: Squashed(OVERWRITES[name], block), run=run)


def test_a_patch_does_not_reach_the_ops_that_stand_in_for_the_model(device, monkeypatch):
    twins = Twins(device, lambda: Squashed(lambda z, x: z.sigmoid(), False))
    monkeypatch.setattr(torch, "sigmoid", torch.cos)
    twins.agree()


@pytest.mark.parametrize("build", [sequential, Residual])
def test_parameters_may_be_frozen_before_a_second_derivative(device, build):
    def run(model, x):
        x = x.clone().requires_grad_()
        y = model(x)
        model.requires_grad_(False)
        (first,) = torch.autograd.grad(y, x, cotangent(y), create_graph=True)
        return first.detach(), torch.autograd.grad(first.square().sum(), x)

    Twins(device, build, run=run, tolerance=1e-4)


def test_a_checkpoint_outlasts_later_traces(device):
    class Stepped(Squashed):
        def forward(self, x, dt):
            return x + self.down(self.up(x).tanh()) * dt

    def solve(model, x):
        for dt in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6):
            x = checkpoint(model, x, dt, use_reentrant=False)
        return x

    Twins(device, lambda: Stepped(None, False), run=through(solve))


@pytest.mark.parametrize("build", [sequential, Residual])
def test_compiled_autograd_runs_the_fused_backward(device, build):
    def run(model, x):
        torch.compiler.reset()
        y = model(x)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            y.backward(cotangent(y))
        return gradients(model)

    Twins(device, build, run=run)


@pytest.mark.parametrize("build", [sequential, Gated])
def test_a_weight_may_not_step_before_the_backward(device, calling, build):
    def run(model, x):
        y = calling(model)(x)
        with torch.no_grad():
            [*model.parameters()][-2].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()

    Twins(device, build, run=run)


#: The bias that saturates each, and code whose constants must meet it in their own order.
CANCELLING = {
    "gan": (19, lambda z, x: torch.log(1 - z.sigmoid() + 1e-8)),
    "variance": (-19, lambda z, x: torch.log(F.elu(z) + 1 + 1e-8)),
    "action": (-19, lambda z, x: ((z.tanh() + 1) * 0.3 + 1e-30).log()),
    "divided": (19, lambda z, x: ((1 - z.sigmoid()) / 3 + 1e-30).log()),
}


@pytest.mark.parametrize("block", [False, True])
@pytest.mark.parametrize("name", CANCELLING)
def test_an_epsilon_after_a_saturated_activation_is_kept(device, name, block):
    bias, squash = CANCELLING[name]
    twins = Twins(device, lambda: Squashed(squash, block))
    twins.change(lambda model: nn.init.constant_(model.down.bias, bias))
    twins.agree_always()
    assert infer(twins.model, twins.x).isfinite().all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("build", [sequential, lambda: Residual(0.25)], ids=["chain", "dropout"])
def test_hooks_may_compress_saved_tensors(device, backend, build):
    def pack(tensor):
        return tensor.to(torch.float16 if tensor.dtype is torch.float32 else torch.bfloat16), tensor.dtype

    def call(model, x):
        autocast = torch.autocast(device.type, torch.float16, enabled=backend == "cuda")
        with autocast, torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return model(x)

    def unpack(packed):
        return packed[0].to(packed[1] if device.type == "cuda" else torch.float32)

    fused = None if backend == "cuda" and build is not sequential else True
    Twins(device, build, run=through(call), tolerance=2e-2, backends=[backend], fused=fused)


@pytest.mark.parametrize("hooked", ["forward", "backward"])
def test_a_layers_hook_may_come_or_go_before_a_checkpoints_backward(device, hooked):
    def run(model, x):
        def hook(side):
            layer = model[0][0]
            return (
                layer.register_forward_hook(lambda *_: None) if side == hooked else contextlib.nullcontext()
            )

        with hook("forward"):
            y = checkpoint(model, x, use_reentrant=False)
        with hook("backward"):
            y.backward(cotangent(y))
        return gradients(model)

    def build():
        return nn.Sequential(sequential().append(nn.Linear(4, N_IN)), nn.Tanh(), sequential())

    Twins(device, build, run=infer).agree(run)


def test_a_checkpoint_may_be_differentiated_from_inside(device):
    def run(model, x):
        def perturbed(x):
            (slope,) = torch.autograd.grad(model(x).sum(), x, retain_graph=True)
            return model(x + 0.1 * slope)

        return step(model, x, lambda x: checkpoint(perturbed, x, use_reentrant=False))

    Twins(device, run=run)


def test_a_recomputation_may_skip_a_call_without_gradients(device):
    def run(model, x):
        cached = functools.cache(lambda: infer(model, x[:0]).sum() + 1)
        return step(model, x, lambda x: checkpoint(lambda x: cached() * model(x), x, use_reentrant=False))

    Twins(device, run=run)
