"""``mlpfuse bench``: time optimized models beside eager, ``torch.compile`` and tinycudann."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import torch
from typer import Exit, Option

from mlpfuse.backends import get as get_backend
from mlpfuse.backends.device import gpu_of
from mlpfuse.cli.bench import measure, processes, table, workloads
from mlpfuse.cli.bench.cases import BENCH_MODES, CASES, MODULES, ChainJob, parse_widths
from mlpfuse.cli.bench.peers import CHAIN_PEERS, STEP_PEERS, OwnOptions, Setup
from mlpfuse.cli.bench.results import Record
from mlpfuse.cli.bench.steps import StepJob, workloads_of
from mlpfuse.cli.regret import regret as run_regret
from mlpfuse.cli.terminal import cuda_device
from mlpfuse.options import FUSED_BACKENDS

LARGE, SMALL = 1 << 20, 4096
MAX_ROWS = 1 << 26


def bench(
    case: Annotated[str | None, Option(help=f"Some of {', '.join(CASES)}. Default: all.")] = None,
    widths: Annotated[list[str] | None, Option(help="Your own chain, such as 32-64-64-3.")] = None,
    activation: Annotated[str, Option(help="The activation for --widths.")] = "relu",
    bias: Annotated[bool, Option(help="Whether the layers have biases.")] = True,
    mode: Annotated[str, Option(help=f"Some of {', '.join(BENCH_MODES)}.")] = "fp16,fp32,train",
    rows: Annotated[str | None, Option(help="Row counts. Default: 1048576 and, but in fp32, 4096.")] = None,
    steps: Annotated[str | None, Option(help="Time whole training steps: all, or their names.")] = None,
    steps_from: Annotated[str | None, Option(help="Your own module of steps.")] = None,
    shrink: Annotated[int, Option(min=1, help="Divide the steps' rows by this.")] = 1,
    peers: Annotated[
        str | None, Option(help=f"Some of {', '.join(CHAIN_PEERS)}; for steps, of {', '.join(STEP_PEERS)}.")
    ] = None,
    seconds: Annotated[float | None, Option(min=0, max=3600, help="Time a line this long at most.")] = None,
    backends: Annotated[str | None, Option(help="Those that mlpfuse may use: triton, cuda, tcnn.")] = None,
    force: Annotated[bool, Option("--force", help="Fuse whatever the table says.")] = False,
    device: Annotated[str, Option(help="The GPU, such as cuda:1.")] = "cuda",
    workers: Annotated[int | None, Option(min=1, max=64, help="Processes that compile at once.")] = None,
    json_file: Annotated[
        Path | None, Option("--json", dir_okay=False, help="Write every figure here.")
    ] = None,
    regret: Annotated[
        int | None, Option(min=1, help="Instead, score the planner's choices on this many random workloads.")
    ] = None,
    seed: Annotated[int, Option(help="The seed for --regret.")] = 0,
    max_seconds: Annotated[float | None, Option(min=1, help="Stop --regret then; --json resumes it.")] = None,
) -> None:
    """Time mlpfuse beside eager, torch.compile and tinycudann. Lists are separated by commas."""
    jobs: list[measure.Job]
    if whole := steps is not None or steps_from is not None:
        if case or widths or rows or regret:
            raise ValueError("--steps does not go with --case, --widths, --rows or --regret")
        module = steps_from or workloads.__name__
        known = workloads_of(module)
        chosen = _chosen("steps", None if steps == "all" else steps, known)
        # Unless it is asked for, make_fx runs where it is the only way to compile.
        rewrites = {
            name: peers is not None or getattr(known[name], "holds_derivatives", False) for name in chosen
        }
        jobs = [StepJob(name, known[name].precision, module, shrink, rewrites[name]) for name in chosen]
    else:
        chains = {name: CASES[name] for name in _chosen("case", case, CASES)} if case or not widths else {}
        for text in widths or ():
            chains[text] = (parse_widths(text), _chosen("activation", activation, MODULES)[0])
        jobs = [
            ChainJob(name, *chain, bias, one, count)
            for one in _chosen("mode", mode, BENCH_MODES)
            for count in _row_counts(rows, one)
            for name, chain in chains.items()
        ]
    names = None if backends is None else _chosen("backends", backends, FUSED_BACKENDS)
    for name in names or ():
        if why := get_backend(name).missing():
            raise ValueError(why)
    options = OwnOptions(force=force, backends=names)
    chosen_peers = _chosen("peers", peers, STEP_PEERS if whole else CHAIN_PEERS)
    # The CPU serves only to try the command out, through Triton's interpreter.
    target = torch.device(device) if device == "cpu" else cuda_device(device)
    setup = Setup(target, chosen_peers, options, (8.0 if whole else 0.25) if seconds is None else seconds)
    if json_file and not os.access(json_file if json_file.exists() else json_file.parent, os.W_OK):
        raise ValueError(f"cannot write {json_file}")
    if regret:
        run_regret(regret, seed, target, json_file, max_seconds)
        return

    versions = {"torch": torch.__version__} | {name: get_backend(name).version() for name in FUSED_BACKENDS}
    record = Record(card=asdict(gpu_of(target)), options=options, lines=[], versions=versions)
    if not whole:
        record["ceilings"] = measure.ceilings(target, {job.precision for job in jobs})
        measure.release()
    results = processes.run(jobs, setup, workers or processes.worker_count(jobs, target))
    for job, found in zip(jobs, results, strict=True):
        floor = {"floor_us": job.floor_us(record["ceilings"])} if isinstance(job, ChainJob) else {}
        record["lines"].append(table.with_ratios({**asdict(job), **floor, "results": found}))
        if json_file:
            json_file.write_text(json.dumps(record, indent=1) + "\n")
    table.show(record)
    if any("us" not in line["results"]["mlpfuse"] for line in record["lines"]):
        raise Exit(1)


def _chosen(option: str, text: str | None, choices: Collection[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(choices if text is None else (name.strip() for name in text.split(","))))
    for name in names:
        if name not in choices:
            raise ValueError(f"unknown --{option} {name!r}; choose from {', '.join(choices)}")
    return names


def _row_counts(text: str | None, mode: str) -> Sequence[int]:
    if text is None:
        return (LARGE,) if mode == "fp32" else (LARGE, SMALL)
    counts = [int(one) if one.strip().isdecimal() and len(one) < 20 else 0 for one in text.split(",")]
    if not 1 <= min(counts) <= max(counts) <= MAX_ROWS:
        raise ValueError(f"--rows takes counts from 1 to {MAX_ROWS}, such as 4096,65536, not {text!r}")
    return tuple(dict.fromkeys(counts))
