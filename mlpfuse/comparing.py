"""Times a user's step on a plain and an optimized copy of their model, and compares its results."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from mlpfuse.autotune.timer import Step, Timer
from mlpfuse.capture import coverage, find
from mlpfuse.capture.copying import copy_call
from mlpfuse.capture.rehearsal import clone, same_random_state
from mlpfuse.report import Comparison

#: A loss with derivatives is fused from its third step on.
_FIRST_STEPS = 4


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def _dense(model: nn.Module) -> dict[str, Tensor]:
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: one for name, one in named if one.layout is torch.strided}


def _take_weights(copy: nn.Module, source: nn.Module) -> None:
    """Steps that train have moved the two apart."""
    given = _dense(source)
    for name, own in _dense(copy).items():
        if name in given and given[name].shape == own.shape:
            own.data.copy_(given[name].detach())


def _results(copy: nn.Module, step: Step) -> tuple[list[Tensor], list[Tensor]]:
    """Outputs and gradients, from the present random state."""
    with same_random_state(_tensors(copy)):
        outputs = [leaf.detach().clone() for leaf in pytree.tree_leaves(step()) if isinstance(leaf, Tensor)]
    return outputs, [param.grad for param in copy.parameters() if param.grad is not None]


def _difference(theirs: Sequence[Tensor], ours: Sequence[Tensor]) -> float | None:
    """An infinity or a NaN that both have is no difference."""
    if [one.shape for one in theirs] != [one.shape for one in ours]:
        return math.inf
    gap = size = 0.0
    for pair in zip(theirs, ours, strict=True):
        a, b = (one.to_dense().to(torch.promote_types(one.dtype, torch.float64)) for one in pair)
        gap = math.hypot(gap, (a - b).masked_fill(torch.isclose(a, b, 0, 0, equal_nan=True), 0).norm())
        size = math.hypot(size, a[a.isfinite()].norm())
    return None if not theirs else gap / size if size else gap


def _peak(step: Step, copy: nn.Module, device: torch.device) -> int:
    copy.zero_grad()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return torch.cuda.max_memory_allocated(device) - before


@contextlib.contextmanager
def _without_gradients(model: nn.Module) -> Iterator[None]:
    """The user's optimizer, should the step call it, then finds nothing to apply."""
    held = [(param, param.grad) for param in model.parameters()]
    model.zero_grad()
    try:
        yield
    finally:
        for param, grad in held:
            param.grad = grad


def _try(step: Step, model: nn.Module) -> None:
    """Takes a first step. If that reaches the user's own model, it is undone and refused."""
    held, called = [(one, one.detach().clone()) for one in _dense(model).values()], list[nn.Module]()
    try:
        with contextlib.ExitStack() as hooks:
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(lambda m, _: called.append(m)))
            step()
    finally:
        changed = [(one, old) for one, old in held if not torch.allclose(one, old, 0, 0, equal_nan=True)]
        for one, old in changed:
            one.data.copy_(old)
    if called or changed or any(param.grad is not None for param in model.parameters()):
        raise ValueError("step used the original model; it must use the copy that is its argument")


def compare(
    model: nn.Module,
    step: Callable[[Any], object],
    optimize: Callable[[nn.Module], nn.Module],
    seconds: float,
) -> Comparison:
    def run(copy: nn.Module) -> object:
        copy.zero_grad()
        return step(copy)

    if any(map(nn.parameter.is_lazy, _tensors(model))):
        raise ValueError("the model has lazy layers; call it once first")
    device = next((one.device for one in _tensors(model) if one.is_cuda), torch.device("cpu"))
    plain, fused = copy_call(model, (), clone)[0], optimize(copy_call(model, (), clone)[0])
    copies, timer = (plain, fused), Timer(device)
    steps = [functools.partial(run, copy) for copy in copies]
    with same_random_state(_tensors(model)), _without_gradients(model):
        with same_random_state(_tensors(model)):  # Both take the same steps, since a model may count them.
            _try(steps[0], model)
            timer.wall(steps[0], _FIRST_STEPS - 1)
        start_seconds = _FIRST_STEPS * timer.wall(steps[1], _FIRST_STEPS) / 1e6
        _take_weights(fused, plain)
        theirs, ours = map(_results, copies, steps)
        differences = [*map(_difference, theirs, ours)]
        del theirs, ours
        peaks: Any = tuple(map(_peak, steps, copies, (device, device))) if device.type == "cuda" else None
        before, after = map(statistics.median, timer.rounds(steps, 1, seconds))
    activity = coverage.report(fused, find.entries(fused), "Calls of the optimized copy")
    return Comparison((before, after), peaks, differences[0], differences[1], start_seconds, activity)
