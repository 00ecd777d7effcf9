"""The public functions. They check their arguments, and load the rest of the package on first use."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch import nn

from mlpfuse import collector
from mlpfuse.options import check_options
from mlpfuse.report import Comparison, Report

Model = TypeVar("Model", bound=nn.Module)


def optimize(
    model: Model,
    *,
    precision: str = "auto",
    backends: Iterable[str] | None = None,
    force: bool = False,
    profile: str | os.PathLike[str] | None = None,
    measure: bool = True,
    skip: Iterable[str] = (),
) -> Model:
    """Run the model's chains of linear layers as fused kernels, wherever that is faster.

    The model is changed in place and returned. Its chains are found at its first call.

    Args:
        precision: ``"auto"`` computes as PyTorch would; ``"tf32"``, ``"bf16"`` or ``"fp16"`` allows less.
        backends: The names allowed, from ``"triton"``, ``"cuda"`` and ``"tcnn"``. None is the first two,
            and with ``precision="fp16"`` also tinycudann, whose error bound is wider.
        force: Use the first allowed backend that can run a chain, whatever it costs.
        profile: A cost table's path or GPU name. None finds this GPU's.
        measure: Time a chain once, and keep the result, where no table answers.
        skip: Glob patterns of module names to leave alone.
    """
    with collector.paused():
        from mlpfuse.autotune.planner import check_available
        from mlpfuse.capture import install, private, state, variant

    _check_model(model)
    options = check_options(precision, backends, force, profile, measure, skip)
    if state.disabled():
        return model
    check_available(options, named=backends is not None)
    if why := private.missing():
        warnings.warn(f"mlpfuse leaves the model as it is: {why}", stacklevel=2)
    else:
        install.install(model, variant.Policy(options))
    return model


def explain(
    model: nn.Module | Callable[..., object],
    args: object,
    kwargs: Mapping[str, object] | None = None,
    *,
    gpu: str | None = None,
    precision: str = "auto",
    backends: Iterable[str] | None = None,
    force: bool = False,
    profile: str | os.PathLike[str] | None = None,
    measure: bool = True,
    skip: Iterable[str] = (),
) -> Report:
    """What ``optimize``, with the same options, would do for the call ``model(*args, **kwargs)``.

    A copy of the model is run, in the present grad mode and autocast. ``args`` is a tuple or one argument.
    ``gpu`` names a GPU with a cost table to predict for, whatever device the model is on.
    ``model`` may also be a bound method of a module, and tensors in ``args`` may be on ``meta``.
    """
    from mlpfuse.autotune.planner import check_available, planner_for
    from mlpfuse.capture import find, private, rehearsal, state

    module, method = _module_and_method(model)
    options = check_options(precision, backends, force, profile, measure, skip)
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}; put the arguments in one tuple")
    if gpu is not None and not isinstance(gpu, str):
        raise TypeError(f"gpu must be a name such as 'h100', not {gpu!r}")
    if why := "MLPFUSE_DISABLE is set" if state.disabled() else private.missing():
        return Report((), f"Nothing is fused: {why}")
    check_available(options, named=backends is not None and gpu is None)
    title = "Predicted" if gpu is None else f"Predicted for {planner_for(gpu, options).gpu.name}"
    return find.prediction(rehearsal.Request(module, args, kwargs, method), options, gpu, title)


def activity(model: nn.Module) -> Report:
    """What an optimized model has run so far: each chain's latest decision, and its calls by backend."""
    from mlpfuse.capture import coverage, find

    _check_model(model)
    return coverage.report(model, find.entries(model), "Calls since optimize")


def compare(
    model: Model, step: Callable[[Model], object], *, seconds: float = 2.0, **options: Any
) -> Comparison:
    """Time ``step(model)`` with and without mlpfuse, and compare what it gives.

    ``step`` is called many times, on two copies of the model, and must use the one that it is given. The
    tensors that it returns are compared, and so are the gradients that it leaves. ``options`` are those of
    ``optimize``.
    """
    from mlpfuse import comparing

    _check_model(model)
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(f"step must be a function that takes the model, not {type(step).__name__}")
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be a number from 0 up, not {seconds!r}")
    return comparing.compare(model, step, lambda copy: optimize(copy, **options), seconds)


def restore(model: Model) -> Model:
    """Undo ``optimize``, in place. A model that was not optimized is left as it is."""
    from mlpfuse.capture import install

    _check_model(model)
    install.restore(model)
    return model


def _module_and_method(model: object) -> tuple[nn.Module, str]:
    if isinstance(model, nn.Module):
        return model, "__call__"
    owner, name = getattr(model, "__self__", None), getattr(model, "__name__", "")
    if not (isinstance(owner, nn.Module) and hasattr(owner, name)):
        raise TypeError(f"expected a torch.nn.Module or a method of one, not {type(model).__name__}")
    return owner, name


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
