"""``mlpfuse explain``: list a model's chains and what would run each."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Annotated

import torch
from rich.console import Console
from typer import Argument, Option

import mlpfuse
from mlpfuse.cli.factory import DTYPES, load_example, one_line


def explain(
    model: Annotated[str, Argument(help="package.module:factory, returning a model or (model, args).")],
    inputs: Annotated[
        list[str] | None, Option("--input", help="Sizes of each argument: 4096x32, or 8x128:int64.")
    ] = None,
    gpu: Annotated[
        str | None, Option(help="Predict for this GPU's table instead of the attached one.")
    ] = None,
    dtype: Annotated[str | None, Option(help="Cast the model to fp16, bf16, fp32 or fp64.")] = None,
    autocast: Annotated[str | None, Option(help="Run under fp16 or bf16 autocast.")] = None,
    train: Annotated[bool, Option("--train", help="Train mode with gradients, not inference.")] = False,
    precision: Annotated[str, Option(help="auto, tf32, bf16 or fp16.")] = "auto",
    backends: Annotated[str | None, Option(help="Those allowed. Default: triton,cuda.")] = None,
    force: Annotated[bool, Option("--force", help="Fuse whatever can be, at any cost.")] = False,
    profile: Annotated[str | None, Option(help="A cost table's path or GPU name.")] = None,
    skip: Annotated[list[str] | None, Option(help="A glob of module names to leave alone.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """List a model's chains, the backend chosen for each, and why."""
    if autocast not in (None, "fp16", "bf16"):
        raise ValueError(f"unknown --autocast {autocast!r}; choose from fp16, bf16")
    device = "cuda" if gpu is None and torch.cuda.is_available() else None
    # What the user's code prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr), torch.set_grad_enabled(train):
        built, args = load_example(model, inputs or (), dtype=dtype, device=device)
        try:
            with _autocast(DTYPES[autocast]) if autocast else contextlib.nullcontext():
                report = mlpfuse.explain(
                    built.train(train),
                    args,
                    gpu=gpu,
                    precision=precision,
                    backends=None if backends is None else backends.split(","),
                    force=force,
                    profile=profile,
                    skip=skip or (),
                )
        except (RuntimeError, TypeError, IndexError, AssertionError) as error:
            raise ValueError(f"cannot explain {model} on this input: {one_line(error)}") from error
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        Console(markup=False, highlight=False).print(report)


@contextlib.contextmanager
def _autocast(dtype: torch.dtype) -> Iterator[None]:
    """Autocast on the CPU and the GPU. ``torch.autocast("cuda")`` turns itself off where there is none."""
    enabled, before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        with torch.autocast("cpu", dtype):
            yield
    finally:
        torch.set_autocast_enabled("cuda", enabled)
        torch.set_autocast_dtype("cuda", before)
