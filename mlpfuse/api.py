"""The public functions. They check their arguments, and load the rest of the package on first use."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import nn

from mlpfuse import backends as registry
from mlpfuse.options import FUSED_BACKENDS, PRECISIONS, Options
from mlpfuse.report import Report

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
        backends: The names allowed, from ``"triton"``, ``"cuda"`` and ``"tcnn"``. None is all that work here.
        force: Use the first allowed backend that can run a chain, whatever it costs.
        profile: A cost table's path or GPU name. None finds this GPU's.
        measure: Time a chain once, and keep the result, where no table answers.
        skip: Glob patterns of module names to leave alone.
    """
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
    model: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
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
    """
    from mlpfuse.autotune.planner import planner_for
    from mlpfuse.capture import find, private, state

    _check_model(model)
    options = check_options(precision, backends, force, profile, measure, skip)
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}; put the arguments in one tuple")
    if gpu is not None and not isinstance(gpu, str):
        raise TypeError(f"gpu must be a name such as 'h100', not {gpu!r}")
    if why := "MLPFUSE_DISABLE is set" if state.disabled() else private.missing():
        return Report((), f"Nothing is fused: {why}")
    check_available(options, named=backends is not None and gpu is None)
    title = "Predicted" if gpu is None else f"Predicted for {planner_for(gpu, options).gpu.name}"
    return Report(tuple(find.predictions(model, args, kwargs, options, gpu)), title)


def activity(model: nn.Module) -> Report:
    """What an optimized model has run so far: each chain's latest decision, and its calls by backend."""
    from mlpfuse.capture import find

    _check_model(model)
    return Report(tuple(find.entries(model)), "Calls since optimize")


def restore(model: Model) -> Model:
    """Undo ``optimize``, in place. A model that was not optimized is left as it is."""
    from mlpfuse.capture import install

    _check_model(model)
    install.restore(model)
    return model


def check_options(
    precision: Any = "auto",
    backends: Any = None,
    force: Any = False,
    profile: Any = None,
    measure: Any = True,
    skip: Any = (),
) -> Options:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    names = FUSED_BACKENDS if backends is None else _strings("backends", backends)
    for name in names or [None]:  # type: ignore[list-item]
        if name not in FUSED_BACKENDS:
            what = f"unknown backend {name!r}" if names else "backends is empty"
            raise ValueError(f"{what}; choose from {', '.join(FUSED_BACKENDS)}")
    for keyword, flag in (("force", force), ("measure", measure)):
        if not isinstance(flag, bool):
            raise TypeError(f"{keyword} must be True or False, not {flag!r}")
    if profile is not None and not isinstance(profile, (str, os.PathLike)):
        raise TypeError(f"profile must be a table's path or a GPU's name, not {profile!r}")
    if profile is not None:  # The table is read later, perhaps from another working directory.
        profile = os.path.abspath(profile) if os.path.isfile(profile) else os.fspath(profile)
    return Options(precision, names, force, profile, measure, _strings("skip", skip))


def _strings(keyword: str, value: Any) -> tuple[str, ...]:
    items = (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, (str, nn.Module)) else (value,)
    )
    if not all(isinstance(item, str) for item in items):
        choices = f" from {', '.join(FUSED_BACKENDS)}" if keyword == "backends" else ", as glob patterns"
        raise TypeError(f"{keyword} must hold names{choices}, not {value!r}")
    return tuple(dict.fromkeys(items))


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")


def check_available(options: Options, *, named: bool) -> None:
    for name in options.backends if named else ():
        if why := registry.get(name).missing():
            raise RuntimeError(f"backend {name!r} was asked for and cannot be used: {why}")
    if options.profile is not None:
        from mlpfuse.cost import table

        table.resolve(options.profile)
