"""Builds the model and the example inputs that a command line names."""

from __future__ import annotations

import functools
import importlib
import math
import os
import re
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn

MAX_INPUT_ELEMENTS = 1 << 32
_MOST_WITH_VALUES = 1 << 27  # A larger input has only a shape.

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "int32": torch.int32,
    "int64": torch.int64,
    "bool": torch.bool,
}


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def load_model(spec: str) -> tuple[nn.Module, tuple[object, ...] | None]:
    """Call ``package.module:factory``, which returns a model, or a model and its example arguments."""
    module_name, _, path = spec.partition(":")
    if not module_name or not path:
        raise ValueError(f"name the model as package.module:factory, not {spec!r}")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # As `python -m` does; a console script does not.
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise ValueError(f"cannot import {module_name!r}: {one_line(error)}") from error
    try:
        factory = functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        raise ValueError(f"{module_name!r} has no {path!r}") from None
    try:
        built = factory if isinstance(factory, nn.Module) else factory()  # type: ignore[operator]
    except Exception as error:
        raise ValueError(f"calling {spec} with no arguments failed: {one_line(error)}") from error
    model, args = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    if not isinstance(model, nn.Module):
        raise ValueError(f"{spec} gave a {type(model).__name__}, not a torch.nn.Module")
    if args is None:
        return model, None
    return model, tuple(args) if isinstance(args, tuple | list) else (args,)


def parse_input(spec: str, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Tensor:
    """A tensor from ``4096x32`` or ``8x128:int64``. Floats are random, integers 0 and booleans true."""
    match = re.fullmatch(r"([0-9]{1,12}(?:x[0-9]{1,12}){0,15})(?::(\w+))?", spec.strip().lower())
    if not match:
        raise ValueError(f"write an input as its sizes, such as 4096x32 or 8x128:int64, not {spec!r}")
    shape = [int(size) for size in match[1].split("x")]
    if match[2] and match[2] not in DTYPES:
        raise ValueError(f"unknown dtype {match[2]!r}; choose from {', '.join(DTYPES)}")
    if math.prod(max(size, 1) for size in shape) > MAX_INPUT_ELEMENTS:
        raise ValueError(f"an input may have at most 2^32 elements, and {spec} has more")
    dtype = DTYPES[match[2]] if match[2] else dtype
    if math.prod(shape) > _MOST_WITH_VALUES:
        return torch.empty(shape, dtype=dtype, device="meta")
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype, device=device)
    return torch.full(shape, dtype == torch.bool, dtype=dtype, device=device)


def load_example(
    spec: str,
    inputs: Sequence[str] = (),
    *,
    dtype: str | None = None,
    device: torch.device | str | None = None,
) -> tuple[nn.Module, tuple[object, ...]]:
    """The model and its arguments, moved to ``device`` and cast to ``dtype`` where those are given."""
    if dtype is not None and not DTYPES.get(dtype, torch.bool).is_floating_point:
        raise ValueError(f"unknown dtype {dtype!r}; choose from fp16, bf16, fp32, fp64")
    model, args = load_model(spec)
    floats = DTYPES[dtype] if dtype else None
    model.to(device=device, dtype=floats)
    if inputs:
        like = next((param for param in model.parameters() if param.is_floating_point()), torch.empty(0))
        return model, tuple(parse_input(one, like.dtype, like.device) for one in inputs)
    if args is None:
        raise ValueError(f"give --input, such as --input 4096x32, or let {spec} return (model, args)")

    def move(arg: object) -> object:
        if not isinstance(arg, Tensor):
            return arg
        return arg.to(device=device, dtype=floats if arg.is_floating_point() else None)

    return model, tuple(map(move, args))
