"""The options that ``optimize`` and ``explain`` share, and their checks."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import nn

PRECISIONS = ("auto", "tf32", "bf16", "fp16")
#: The default. A CUDA build of PyTorch brings all that they need, and they keep the common error bound.
BUILT_IN_BACKENDS = ("triton", "cuda")
#: tinycudann sums in fp16 and its ReLU hides NaN, so it takes part only where the user asks for that.
FUSED_BACKENDS = (*BUILT_IN_BACKENDS, "tcnn")


@dataclass(frozen=True)
class Options:
    """Checked arguments of ``optimize``, in a form that can be hashed and pickled."""

    precision: str = "auto"
    backends: tuple[str, ...] = BUILT_IN_BACKENDS  # In order of preference under ``force``.
    force: bool = False
    profile: str | None = None
    measure: bool = True
    skip: tuple[str, ...] = ()
    steady: bool = False  # No choice may rest on a timing that another process could lack.

    def in_present_mode(self) -> Options:
        """Other kernels give other bits, so deterministic mode chooses by profiled tables alone."""
        deterministic = torch.are_deterministic_algorithms_enabled()
        return replace(self, measure=False, steady=True) if deterministic else self


def check_options(
    precision: object = "auto",
    backends: object = None,
    force: object = False,
    profile: object = None,
    measure: object = True,
    skip: object = (),
) -> Options:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    return Options(
        precision,
        _backends(backends, precision),
        _flag("force", force),
        None if profile is None else _profile(profile),
        _flag("measure", measure),
        _strings(skip, "skip must hold names, as glob patterns"),
    )


def _backends(value: object, precision: str) -> tuple[str, ...]:
    if value is None:
        return FUSED_BACKENDS if precision == "fp16" else BUILT_IN_BACKENDS
    choices = ", ".join(FUSED_BACKENDS)
    names = _strings(value, f"backends must hold names from {choices}")
    if not names:
        raise ValueError(f"backends is empty; choose from {choices}")
    for name in names:
        if name not in FUSED_BACKENDS:
            raise ValueError(f"unknown backend {name!r}; choose from {choices}")
    return names


def _flag(keyword: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{keyword} must be True or False, not {value!r}")
    return value


def _profile(value: object) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"profile must be a table's path or a GPU's name, not {value!r}")
    # The table is read later, perhaps from another working directory.
    return os.path.abspath(value) if os.path.isfile(value) else os.fspath(value)


def _strings(value: object, demand: str) -> tuple[str, ...]:
    items = (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, (str, nn.Module)) else (value,)
    )
    names = [item for item in items if isinstance(item, str)]
    if len(names) < len(items):
        raise TypeError(f"{demand}, not {value!r}")
    return tuple(dict.fromkeys(names))
