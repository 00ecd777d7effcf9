"""Optimized models whose steps hold derivatives, beside their untouched twins."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func, nn
from torch.autograd import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mlpfuse
from mlpfuse.cli.bench.workloads import WORKLOADS
from tests.chains import ON_GPU
from tests.derivatives.stand_in import programs
from tests.hazards import test_steps as whole
from tests.hazards.test_blocks import Gated
from tests.hazards.twins import (
    N_IN,
    WIDTH,
    Twins,
    assert_same,
    cotangent,
    fuse,
    gradients,
    infer,
    net,
    sequential,
    through,
)

#: The first step shows that there is a higher order, and the second shows what is needed.
LEARNING_STEPS = 2


def slope(y, x):
    return torch.autograd.grad(y, x, cotangent(y), create_graph=True)[0]


def residual(call, x):
    y = call(x)
    first = slope(y, x)
    return y.square().sum() + first.square().sum() + slope(first[:, :1], x).square().sum()


def stepping(loss):
    def run(model, x):
        model.zero_grad()
        x = x.clone().requires_grad_()
        value = loss(model, x)
        value.backward()
        return {"loss": value.detach(), "input": x.grad, **gradients(model)}

    return run


pinn = stepping(residual)


def agree(twins, run, *, fused=True, tolerance=1e-4):
    """With ``fused``, nothing went through torch ops."""
    with programs() as seen:
        found = twins.agree(run, fused=None, tolerance=tolerance)
    assert fused is None or bool(seen and all(seen)) == fused, seen
    return found


def learned(device, run=pinn, build=sequential, *, fused=True, tolerance=1e-4):
    """Twins that have agreed in each step, up to the first that is fused."""
    twins = Twins(device, build, run=run, fused=None, tolerance=tolerance, backends=["cuda"])
    for _ in range(LEARNING_STEPS - 1):
        agree(twins, run, fused=False, tolerance=tolerance)
    agree(twins, run, fused=fused, tolerance=tolerance)
    return twins


ORDERS = {
    "surface": [0, 1, 2],
    "burgers": [0, 1, 2, 3],
    "cavity_flow": [0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 2],
    "force_field": None,
}


@pytest.mark.parametrize("name", ["burgers"] if ON_GPU else ORDERS)
def test_a_whole_step_is_fused_from_the_third_on(device, name):
    with device:
        plain, loss = WORKLOADS[name].build(whole.SHRINK[name])
    exact = whole.step(copy.deepcopy(plain).double(), loss, "fp64", device)
    model = fuse(copy.deepcopy(plain), backends=["cuda"])
    theirs = whole.step(plain, loss, "fp32", device)
    for _ in range(LEARNING_STEPS + 1):
        model.zero_grad()
        with programs() as seen:
            ours = whole.step(model, loss, "fp32", device)
        for key, value in theirs.items():
            assert (ours[key] - value).norm() <= 1e-5 * value.norm() + 3 * (value - exact[key]).norm(), key
    assert seen and all(seen) and sorted(ORDERS[name] or ()) in ([], sorted(one.order for one in seen))
    assert {entry.backend for entry in mlpfuse.activity(model).chains if len(entry.layers) > 1} == {"cuda"}


def weight_normed():
    model = sequential()
    for layer in model[::2]:
        nn.utils.parametrizations.weight_norm(layer)
    return model


def tied():
    model = sequential()
    model.insert(2, nn.Linear(WIDTH, WIDTH)).insert(3, nn.Tanh())
    model[2].weight = model[4].weight
    return model


def frozen():
    model = sequential()
    model[0].requires_grad_(False)
    return model


def transposed():
    model = sequential()
    model[2].weight = nn.Parameter(model[2].weight.detach().T.contiguous().T)
    return model


BUILDS = {
    "weight norm": weight_normed,
    "tied": tied,
    "block": Gated,
    "frozen": frozen,
    "transposed": transposed,
    "squashed": lambda: sequential().append(nn.Sigmoid()),
    "dropout": lambda: nn.Sequential(*sequential().insert(2, nn.Dropout(0.25))),
}


@pytest.mark.parametrize("name", BUILDS)
def test_models(device, name):
    learned(device, build=BUILDS[name])


def twice(model, x):
    return residual(lambda x: model(x + model(x).repeat(1, 2)), x)


def by_parameters(model, x):
    grads = torch.autograd.grad(model(x).square().sum(), [*model.parameters()], create_graph=True)
    return sum(grad.square().sum() for grad in grads)


def refilled(model, x):
    """A buffer of cotangents that PyTorch does not save, since the last layer is frozen."""
    model[-1].requires_grad_(False)
    y, total = model(x), 0
    buffer = torch.empty_like(y)
    for column in range(2):
        buffer.zero_()[:, column] = 1
        total = total + torch.autograd.grad(y, x, buffer, create_graph=True)[0].square().sum()
    return total


LOSSES = {
    "called twice": twice,
    "by the parameters": by_parameters,
    "forces alone": lambda model, x: slope(model(x), x).square().sum(),
    "laplacian alone": lambda model, x: (
        sum(slope(first[:, at], x)[:, at] for first in [slope(model(x), x)] for at in range(4)).square().sum()
    ),
    "through the cotangent": lambda model, x: slope(slope(model(x).square(), x), x).square().sum(),
    "many slopes": lambda model, x: sum(
        slope(y[:, at % 4], x).square().sum() for y in [model(x)] for at in range(20)
    ),
    "three dimensions": lambda model, x: residual(lambda x: model(x.view(3, 4, -1)), x),
    "strided": lambda model, x: residual(lambda x: model(x.repeat(1, 2)[:, ::2]), x),
    "output changed": lambda model, x: residual(lambda x: model(x).add_(1), x),
    "refilled cotangent": refilled,
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(device, name):
    found = agree(learned(device, stepping(LOSSES[name])), stepping(LOSSES[name]))
    assert (found["4.bias"] is None) == name.endswith(("alone", "slopes", "refilled cotangent"))


def test_autocast(device):
    def call(model, x):
        with torch.autocast(device.type, torch.bfloat16):
            return model(x).float()

    learned(device, stepping(lambda model, x: residual(lambda x: call(model, x), x)), tolerance=5e-2)


@pytest.mark.parametrize("when", ["slope", "backward"])
@pytest.mark.parametrize("what", ["0.weight", "0.bias", "4.weight", "4.bias", "input"])
def test_a_change_in_place_raises_only_where_pytorchs_does(device, what, when):
    def forces(model, x, change=lambda moment: None):
        y = model(x)
        change("slope")
        found = slope(y, x)
        change("backward")
        return found.square().sum()

    def changed(model, x):
        @torch.no_grad()
        def change(moment):
            if moment == when:
                (x if what == "input" else model.get_parameter(what)).add_(0.5)

        return forces(model, x, change)

    def run(model, x):
        try:
            return stepping(changed)(model, x)
        except RuntimeError as problem:
            return "modified by an inplace operation" in str(problem)

    raised = agree(learned(device, stepping(forces)), run) is True
    assert raised == (what in ("0.weight", "input") or (what, when) == ("4.weight", "slope"))


def test_retained_graphs_and_chosen_inputs(device):
    def run(model, x):
        model.zero_grad()
        x = x.clone().requires_grad_()
        loss = residual(model, x)
        some = torch.autograd.grad(loss, [model[2].weight, x], retain_graph=True)
        loss.backward(inputs=[model[0].bias], retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return some, gradients(model)

    learned(device, run)


def test_hooks_hear_only_of_what_pytorch_would_tell_them(device):
    def run(model, x):
        x, heard = x.clone().requires_grad_(), []
        handles = [
            one.register_hook(lambda _, name=name: heard.append(name))
            for name, one in model.named_parameters()
        ]
        (y := model(x)).register_hook(lambda _: heard.append("output"))
        slope(y, x).square().sum().backward()
        for handle in handles:
            handle.remove()
        return sorted(heard)

    learned(device, run)


def test_a_step_leaves_nothing_for_the_garbage_collector(device):
    twins = learned(device)
    gc.disable()
    try:
        x = twins.x.clone().requires_grad_()
        with torch.autograd.set_multithreading_enabled(False):  # A GPU's thread lets go in its own time.
            loss, alive = residual(twins.model, x), weakref.ref(x)
        del x, loss
        assert alive() is None
    finally:
        gc.enable()


def batched(y, x):
    basis = torch.stack([cotangent(y), torch.ones_like(y)])
    return torch.autograd.grad(y, x, basis, create_graph=True, is_grads_batched=True)[0]


def mapped(y, x):
    basis = torch.stack([cotangent(y), torch.ones_like(y)])
    return func.vmap(lambda one: torch.autograd.grad(y, x, one, retain_graph=True)[0])(basis)


def watched(model, x):
    y = model(x)
    with FlopCounterMode(display=False) as counter:
        found = slope(y, x)
    assert counter.get_total_flops()
    return found


def on_cpu(model, x):
    y = model(x)
    with torch.autograd.graph.save_on_cpu():
        return slope(y, x)


def one_row(model, x):
    return lambda row: model(row[None]).square().sum(), x[0]


OTHERWISE = {
    "batched": lambda model, x: batched(model(x), x),
    "batched second": lambda model, x: batched(slope(model(x), x), x),
    "batched twice": lambda model, x: batched(batched(model(x).square(), x), x),
    "batched by a weight": lambda model, x: batched(model(x), model[0].weight),
    "vmap": lambda model, x: slope(func.vmap(model, 1)(x.T), x),
    "nested vmap": lambda model, x: slope(func.vmap(func.vmap(model))(x.view(3, 4, -1)), x),
    "vmap of grad": lambda model, x: mapped(slope(model(x), x), x) * model(x).sum(),
    "dispatch mode": watched,
    "hooks in the backward": on_cpu,
    "checkpoint": lambda model, x: slope(checkpoint(model, x, use_reentrant=False), x),
    "jacobian": lambda model, x: functional.jacobian(model, x[:1], create_graph=True),
    "hessian": lambda model, x: functional.hessian(*one_row(model, x), create_graph=True),
    "vectorized": lambda model, x: functional.hessian(*one_row(model, x), create_graph=True, vectorize=True),
    "jvp": lambda model, x: functional.jvp(model, x, x.flip(0), create_graph=True)[1],
    "hvp": lambda model, x: functional.hvp(
        lambda x: model(x).square().sum(), x, x.flip(0), create_graph=True
    )[1],
    "jacrev": lambda model, x: func.vmap(func.jacrev(model))(x),
    "func.jvp": lambda model, x: func.jvp(model, (x,), (x.flip(0),))[1],
    "func.hessian": lambda model, x: func.vmap(func.hessian(model))(x),
}


FUSED = {
    "batched",
    "batched second",
    "batched twice",
    "jacobian",
    "hessian",
    "vectorized",
    "jvp",
    "hvp",
    "vmap",
    "nested vmap",
}


@pytest.mark.parametrize("name", OTHERWISE)
def test_other_ways_to_differentiate(device, name):
    twins, run = learned(device), stepping(lambda model, x: OTHERWISE[name](model, x).square().sum())
    agree(twins, run, fused=None)
    agree(twins, run, fused=name in FUSED)


def test_a_habit_of_vectorized_jacobians_is_fused(device):
    def run(model, x):
        return functional.jacobian(model, x[:2], vectorize=True)

    twins = Twins(device, run=run, fused=None, backends=["cuda"])
    for _ in range(LEARNING_STEPS):
        agree(twins, run, fused=False)
    agree(twins, run)


def test_vmap_over_the_inputs_takes_the_first_orders_kernels(device):
    twins = Twins(device, run=through(lambda model, x: func.vmap(model)(x)), fused=None, backends=["cuda"])
    twins.agree(lambda model, x: infer(func.vmap(model, 1, 1), x.view(3, 4, -1)), fused=None)
    twins.agree(lambda model, x: func.grad(lambda x: func.vmap(model)(x).sum())(x), fused=None)
    assert [entry.calls for entry in mlpfuse.activity(twins.model).chains] == [{"cuda": 2, "torch": 1}]


def test_a_derivative_inside_forward(device):
    def forward(self, x):
        return slope(self.chain(x), x)

    learned(device, stepping(lambda model, x: model(x).square().sum()), net(forward))


def test_threads_share_one_graph(device):
    def run(model, x):
        x = x.clone().requires_grad_()
        loss = residual(model, x)
        with ThreadPoolExecutor(4) as pool:
            return [
                *pool.map(
                    lambda _: torch.autograd.grad(loss, [*model.parameters()], retain_graph=True), range(8)
                )
            ]

    learned(device, run)


def test_compiled_autograd(device):
    def run(model, x):
        model.zero_grad()
        torch.compiler.reset()
        loss = residual(model, x.clone().requires_grad_())
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        return gradients(model)

    agree(learned(device), run, fused=None)


@pytest.mark.gpu
def test_a_whole_step_in_a_cuda_graph(device):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        twins = learned(device)
        twins.model.zero_grad()
    torch.cuda.synchronize()
    graph, x = torch.cuda.CUDAGraph(), torch.zeros(len(twins.x), N_IN, device=device)
    with programs() as seen, torch.cuda.graph(graph, stream=stream):
        found = pinn(twins.model, x)
    x.copy_(twins.x)
    graph.replay()
    assert seen and all(seen)
    assert_same(found, pinn(twins.plain, twins.x), 1e-4)
