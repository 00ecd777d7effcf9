"""Inputs, weights and gradients of awkward shape, layout, range and type."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.hazards.twins import (
    N_IN,
    ROWS,
    TOLERANCE,
    Twins,
    cotangent,
    gradients,
    infer,
    sequential,
    step,
    through,
)


@pytest.mark.parametrize("lead", [(), (1,), (0,), (2, 0), (2, 3), (2, 1, 3), (2, 1, 2, 3)], ids=str)
def test_ranks_and_empty_batches(twins, lead):
    twins.agree_always(torch.randn(*lead, N_IN, device=twins.device), fused=None if 0 in lead else True)


def test_a_new_row_count_at_every_call(either):
    for rows in range(1, 200, 9):
        either.agree(infer, torch.randn(rows, N_IN, device=either.device))


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


LAYOUTS = {
    "row-slice": lambda t: t.repeat_interleave(2, 0)[::2],
    "column-slice": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "window": lambda t: torch.cat([t, t], -1)[..., 1 : 1 + t.shape[-1]],
    "transposed": lambda t: t.t().contiguous().t(),
    "expanded": lambda t: t[:1].expand(t.shape),
    "misaligned": misaligned,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_input_layouts(twins, layout):
    twins.agree(lambda model, x: infer(model, LAYOUTS[layout](x)))
    twins.agree(through(lambda model, x: model(LAYOUTS[layout](x))))


def test_leading_dimensions_that_cannot_be_flattened(twins):
    twins.agree(lambda model, x: infer(model, x.view(3, -1, N_IN).transpose(0, 1)))
    twins.agree(through(lambda model, x: model(x.view(3, -1, N_IN).transpose(0, 1))))


def test_a_lazily_negated_input(twins):
    twins.agree(lambda model, x: infer(model, torch.complex(x, x).conj().imag), fused=None)


@pytest.mark.parametrize("layout", ["column-slice", "transposed", "expanded", "misaligned"])
def test_weight_layouts(twins, layout):
    twins.agree(infer)
    twins.change(lambda model: [setattr(p, "data", LAYOUTS[layout](p.data)) for p in model.parameters()])
    twins.agree(infer)
    twins.agree(lambda model, x: torch.autograd.grad(model(x.requires_grad_()).sum(), [*model.parameters()]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_output_gradient_layouts(twins, layout):
    def run(model, x):
        y = model(x := x.clone().requires_grad_())
        return torch.autograd.grad(y, [x, *model.parameters()], LAYOUTS[layout](cotangent(y)))

    twins.agree(run)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_propagate(device, activation, bad):
    twins = Twins(device, lambda: sequential(activation))
    twins.x[3, 2] = bad
    out = twins.agree(infer)
    assert out[3].isnan().all() == (activation is nn.ReLU or bad != bad)
    twins.agree(lambda model, x: [grad.isfinite().all() for grad in [*step(model, x).values()][2:]][::2])


def test_a_nan_weight_propagates(device):
    twins = Twins(device, lambda: sequential(nn.ReLU))
    twins.change(lambda model: model[0].weight.data[1].fill_(torch.nan))
    assert twins.agree(infer).isnan().all()


def test_large_fp32_inputs_stay_finite(device):
    twins = Twins(device, lambda: sequential(nn.ReLU))
    assert twins.agree(x=twins.x * 1e5)["output"].isfinite().all()


@pytest.mark.parametrize("scale", [1e-8, 1e4])
def test_loss_scales(twins, scale):
    twins.agree(through(lambda model, x: model(x) * scale))


def test_grad_scaler_sees_an_overflow(twins):
    def run(model, x):
        optimizer, scaler = (
            torch.optim.SGD(model.parameters(), 0.1),
            torch.amp.GradScaler(x.device.type, 2.0**20),
        )
        scales = []
        for scale in (2.0**30, 2.0**4):
            optimizer.zero_grad()
            with torch.autocast(x.device.type, torch.half):
                loss = model(x).float().square().mean()
            scaler.scale(loss)
            scaler.update(scale)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, gradients(model)

    assert twins.agree(run, tolerance=TOLERANCE[torch.half])[0] == [2.0**29, 2.0**4]


FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


@pytest.mark.parametrize("weights", FLOATS, ids=str)
@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16], ids=str)
def test_every_mix_of_dtypes(twins, weights, autocast):
    def call(model, x):
        with torch.autocast(x.device.type, autocast) if autocast else contextlib.nullcontext():
            return model(x)

    twins.change(lambda model: model.to(weights))
    for inputs in (*FLOATS, torch.int64):
        x = twins.x.to(inputs)
        used = {autocast if autocast and one in FLOATS[:3] else one for one in (inputs, weights)}
        if len(used) > 1:
            twins.fail_alike(call, x)
            continue
        if used == {torch.bfloat16} and x.is_cpu:
            continue  # Triton's interpreter cannot multiply bf16.
        tolerance = max(TOLERANCE[one] for one in (inputs, weights, *used))
        fused = used != {torch.float64}
        twins.agree(torch.no_grad()(call), x, fused=fused, tolerance=tolerance)
        if inputs == weights:
            twins.agree(through(call), x, fused=fused, tolerance=tolerance)


def test_layers_of_different_dtypes(twins):
    twins.change(lambda model: model.middle.half())
    twins.fail_alike(infer, twins.x)
    under_autocast = torch.autocast(twins.device.type, torch.half)(infer)
    twins.agree(under_autocast, fused=None)


@pytest.mark.parametrize("shape", [(ROWS, N_IN + 1), (N_IN, 1), (0, 3), ()], ids=str)
@pytest.mark.parametrize("run", [infer, step])
def test_a_wrong_width_raises_pytorchs_own_error(either, shape, run):
    either.fail_alike(run, torch.randn(shape, device=either.device))
    either.agree(run)


def test_the_output_is_changed_in_place_or_viewed(twins):
    twins.agree(through(lambda model, x: model(x).mul_(2).relu_()))
    twins.agree(through(lambda model, x: model(x).view(-1)[3:].add_(1)))

    def two_calls(model, x):
        first, second = infer(model, x), infer(model, x + 1)
        return first, second.zero_(), first.is_contiguous()

    twins.agree(two_calls)


def test_changing_a_saved_tensor_is_still_an_error(twins):
    for model in (twins.plain, twins.model):
        y = model(x := twins.x.clone())
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


class Shifted(torch.Tensor):
    """Gives every linear layer another meaning."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        out = super().__torch_function__(function, types, args, kwargs or {})
        return out + 1 if function is nn.functional.linear else out


def test_tensor_subclasses(either):
    assert type(either.agree(infer, either.x.as_subclass(Shifted), fused=False)) is Shifted
    either.change(lambda model: setattr(layer := [*model.modules()][1], "weight", shifted(layer.weight)))
    either.agree(infer, fused=None)


def shifted(param):
    return nn.Parameter(param.detach().as_subclass(Shifted))


def test_function_and_dispatch_modes_see_every_layer(either):
    class Shifting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            return out + 1 if function is nn.functional.linear else out

    def shifting(model, x):
        with Shifting():
            return infer(model, x)

    def flops(model, x):
        with FlopCounterMode(display=False) as counter:
            step(model, x)
        return counter.get_total_flops()

    either.agree(shifting, fused=None)
    assert either.agree(flops, fused=None) > 0
    either.agree()


def test_sparse_inputs(either):
    either.agree(lambda model, x: infer(model, x.relu().to_sparse()), fused=False)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_inputs(either, layout):
    def run(model, x):
        return infer(model, torch.nested.nested_tensor([x[:3], x[3:]], layout=layout)).unbind()

    either.agree(run, fused=False)
