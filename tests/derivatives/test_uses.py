"""Ways in which training loops take and use derivatives, beside the untouched model."""

import contextlib

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.func import functional_call

from tests.chains import ON_GPU
from tests.derivatives.test_steps import agree, learned, pinn, residual, slope, stepping
from tests.hazards.twins import Twins, gradients


def cached_jacobian(model, x):
    """As DeepXDE: a row of the Jacobian is kept, and the output meets the boundary by construction."""
    y = x[:, :1] * model(x) + x[:, 1:2]
    rows = [slope(y[:, at : at + 1], x) for at in range(2)]
    second = [slope(rows[i][:, j : j + 1], x)[:, j] for i in range(2) for j in range(2)]
    return (sum(second) + rows[0][:, 1] * y[:, 0])[4:].square().sum() + y[:4].square().sum()


def mixed(model, x):
    x, t = (part.detach().requires_grad_() for part in (x[:, :7], x[:, 7:]))
    u = model(torch.cat([x, t], 1))
    u_x, u_t = grad(u.sum(), [x, t], create_graph=True)
    return (slope(u_x, t) + slope(u_t, x)[:, :1] + u_t).square().sum()


def by_intermediates(model, x):
    y = model(h := x.sin())
    loss = residual(lambda _: y, h)
    by_y, by_h = grad(loss, [y, h], create_graph=True)
    return by_y.square().sum() + by_h.sum()


def hooked(model, x):
    y = model(h := x.sin())
    first = slope(y, x)
    for scale, one in enumerate((y, h, first), 2):
        one.register_hook(lambda g, scale=scale: g if g is None else g * scale)
    return y.square().sum() + slope(first[:, 0], x).square().sum() + first.sum()


def maml(model, x):
    params = dict(model.named_parameters())
    for _ in range(2):
        found = grad(functional_call(model, params, x).square().mean(), [*params.values()], create_graph=True)
        params = {name: one - 0.1 * g for (name, one), g in zip(params.items(), found, strict=True)}
    return functional_call(model, params, x.flip(1)).square().sum()


def unused_output(model, x):
    y = model(x)
    loss = slope(slope(y, x), x).square().sum()
    assert grad(loss, [y, x], retain_graph=True, allow_unused=True)[0] is None
    return loss


def unfrozen_again(model, x):
    y = model(x)
    model.requires_grad_(False)
    first = slope(y, x)
    model.requires_grad_(True)
    return first.square().sum()


def retained(model, x):
    model.zero_grad()
    x = x.clone().requires_grad_()
    kept = [y := model(h := x.sin()), h, first := slope(y, x)]
    for one in kept:
        one.retain_grad()
    loss = y.square().sum() + slope(first[:, 0], x).square().sum()
    loss.backward(inputs=[y, first], retain_graph=True)
    loss.backward(inputs=[h, model[2].weight], retain_graph=True)
    loss.backward()
    return [one.grad for one in kept], gradients(model)


def each_loss(model, x):
    """As GradNorm and learning-rate annealing."""
    first = slope(y := model(x := x.clone().requires_grad_()), x)
    losses = y.square().sum(), first.square().sum(), slope(first[:, 0], x).square().sum()
    chosen = [*model.parameters()], [model[2].weight]
    return [grad(loss, some, retain_graph=True, allow_unused=True) for loss in losses for some in chosen]


def interrupted(model, x):
    def fail(_):
        raise KeyError

    y = model(x := x.clone().requires_grad_())
    loss, handle = residual(lambda _: y, x), y.register_hook(fail)
    with pytest.raises(KeyError):
        loss.backward(retain_graph=True)
    handle.remove()
    model.zero_grad()
    loss.backward()
    return gradients(model)


def optimizer_in_backward(model, x):
    def update(param):
        param.detach().sub_(param.grad, alpha=1e-3)

    with contextlib.ExitStack() as stack:
        for param in model.parameters():
            stack.enter_context(param.register_post_accumulate_grad_hook(update))
        return stepping(cached_jacobian)(model, x)


LOSSES = mixed, by_intermediates, hooked, maml, unused_output, unfrozen_again
RUNS = {loss.__name__: stepping(loss) for loss in LOSSES}
RUNS |= {run.__name__: run for run in (retained, each_loss, interrupted, optimizer_in_backward)}


@pytest.mark.parametrize("name", RUNS)
def test_training_loops(device, name):
    twins = Twins(device, run=RUNS[name], fused=None, tolerance=1e-4, backends=["cuda"])
    agree(twins, RUNS[name], fused=None)
    agree(twins, RUNS[name])


@pytest.mark.skipif(ON_GPU, reason="gloo would copy every bucket to the host")
def test_ddp(device, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        twins = learned(device)
        twins.replace(lambda m: nn.parallel.DistributedDataParallel(m, find_unused_parameters=True))
        for _ in range(3):
            agree(twins, pinn)
    finally:
        torch.distributed.destroy_process_group()
