"""``mlpfuse profile``: measure this GPU's cost table."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from mlpfuse.autotune import grid, shapes, sweep
from mlpfuse.autotune.benchmarker import Benchmarker
from mlpfuse.autotune.local import worth_timing
from mlpfuse.autotune.workers import Failed
from mlpfuse.capture import find
from mlpfuse.cli import terminal
from mlpfuse.cli.factory import DTYPES, load_example
from mlpfuse.cost import gpus, notation, store
from mlpfuse.cost.search_space import SearchSpace
from mlpfuse.cost.table import Candidate, Series
from mlpfuse.ir.workload import MODES, Workload
from mlpfuse.options import FUSED_BACKENDS

QUICK_SECONDS = 100.0
_FAILURES_SHOWN = 10


def _model_workloads(spec: str, inputs: list[str], modes: list[str]) -> list[Workload]:
    model, args = load_example(spec, inputs)
    dtypes = {param.dtype for param in model.parameters()}
    modes = modes or [mode for mode in ("fp16", "bf16", "fp32") if DTYPES[mode] in dtypes]
    found = [
        Workload.of(chain, mode, training=training)
        for chain in find.workloads(model, args)
        for mode in modes
        for training in (False, True)
    ]
    # Under autocast, a chain's input may still be fp32.
    return list(dict.fromkeys([*found, *map(shapes.with_fp32_input, found)]))


def _run(
    benchmarker: Benchmarker, path: Path, wanted: list[Candidate], deadline: float | None, *, own: bool
) -> bool:
    """Returns whether all were tried."""
    screen, started, wanted = terminal.console(), time.monotonic(), list(dict.fromkeys(wanted))
    left = sweep.outstanding(wanted, store.existing(path, benchmarker.gpu), own=own)
    screen.print(
        f"{benchmarker.gpu.name}: {len(left)} candidates to time, {len(wanted) - len(left)} already in {path}"
    )
    failed: list[str] = []
    with terminal.progress(len(left)) as advance:

        def report(candidate: Candidate, result: Series | Failed) -> None:
            name = f"{candidate.backend} {candidate.config}".strip()
            advance(item := f"{notation.describe(candidate.workload)}, {name}")
            if isinstance(result, Failed):
                failed.append(f"  {item}: {result.reason}")

        timed = len(sweep.sweep(left, benchmarker, path, own=own, deadline=deadline, report=report).series)
    screen.print(f"Timed {timed} in {time.monotonic() - started:.0f} s and wrote {path}")
    if failed:
        screen.print(
            f"{len(failed)} failed, and will not be chosen. The first:", *failed[:_FAILURES_SHOWN], sep="\n"
        )
    if untried := len(left) - timed - len(failed):
        screen.print(f"Time ran out with {untried} left. The table works; run this again to finish it.")
    table = store.read(path)
    if failed and all(key.backend == "torch" for key in table.series):
        raise ValueError("no fused candidate ran; `mlpfuse doctor` may show why")
    return not untried


def profile(
    gpu: Annotated[
        str | None, Option(help="Stop unless the attached GPU has this name, such as h100.")
    ] = None,
    device: Annotated[str, Option(help="The GPU to measure, such as cuda:1.")] = "cuda",
    out: Annotated[
        Path | None, Option(dir_okay=False, help="The table to write or resume. Default: in your cache.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="A smaller grid, in under two minutes.")] = False,
    max_seconds: Annotated[
        float | None, Option(min=1, help="Stop after this long, keeping the results.")
    ] = None,
    model: Annotated[str | None, Option(help="Time only the chains of package.module:factory.")] = None,
    inputs: Annotated[
        list[str] | None, Option("--input", help="With --model: an input's sizes, such as 4096x32.")
    ] = None,
    modes: Annotated[
        list[str] | None,
        Option("--mode", help=f"With --model: any of {', '.join(MODES)}. Default: the model's dtype."),
    ] = None,
) -> None:
    """Check and time every backend on this GPU, and write the cost table."""
    seconds = max_seconds or (QUICK_SECONDS if quick else None)
    deadline = seconds and time.monotonic() + seconds
    if (inputs or modes) and not model:
        raise ValueError("--input and --mode describe a model, so they need --model")
    for mode in set(modes or ()) - set(MODES):
        raise ValueError(f"unknown mode {mode!r}; choose from {', '.join(MODES)}")
    where = terminal.cuda_device(device)
    attached = terminal.gpu_of(where).name
    if gpu is not None and not gpus.is_named(attached, gpu):
        raise ValueError(f"--gpu names {gpu!r}, but the attached GPU is {attached}")
    benchmarker = terminal.benchmarker_on(where, FUSED_BACKENDS)
    path, usable = out or store.cache_file(benchmarker.gpu), benchmarker.backends()
    if not model:
        _run(benchmarker, path, grid.candidates(benchmarker.gpu, usable, quick=quick), deadline, own=False)
        return
    workloads = _model_workloads(model, inputs or [], modes or [])
    wanted = [way for one in workloads for way in worth_timing(SearchSpace(one, benchmarker.gpu, usable))]
    if not wanted:
        raise ValueError(f"{model} has no chain that a backend can fuse; `mlpfuse explain` says why")
    if _run(benchmarker, path, wanted, deadline, own=True):
        timed = {Candidate(workload, name) for workload in workloads for name in benchmarker.names}
        store.add(path, replace(benchmarker.empty_table(), timed=timed))
