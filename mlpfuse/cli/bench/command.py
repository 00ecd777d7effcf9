"""``mlpfuse bench``: time optimized models beside eager, ``torch.compile`` and tinycudann."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor, wait
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from typer import Exit, Option

from mlpfuse.autotune.workers import cores
from mlpfuse.backends import get as get_backend
from mlpfuse.backends.device import gpu_of
from mlpfuse.cli.bench import measure
from mlpfuse.cli.bench.cases import BENCH_MODES, CASES, MODULES, Job, parse_widths
from mlpfuse.cli.bench.measure import THREADINGS, Setup
from mlpfuse.cli.bench.peers import PEERS, contestant_names
from mlpfuse.cli.factory import one_line
from mlpfuse.cli.regret import regret as run_regret
from mlpfuse.cli.terminal import cuda_device
from mlpfuse.options import FUSED_BACKENDS

LARGE, SMALL = 1 << 20, 4096
MAX_ROWS = 1 << 26
MAX_WORKERS = 16
WORKER_BYTES = 1 << 30  # A CUDA context with its libraries.


def bench(
    case: Annotated[str | None, Option(help=f"Some of {', '.join(CASES)}. Default: all.")] = None,
    widths: Annotated[list[str] | None, Option(help="Your own chain, such as 32-64-64-3.")] = None,
    activation: Annotated[str, Option(help="The activation for --widths.")] = "relu",
    bias: Annotated[bool, Option(help="Whether the layers have biases.")] = True,
    mode: Annotated[str, Option(help=f"Some of {', '.join(BENCH_MODES)}.")] = "fp16,fp32,train",
    rows: Annotated[str | None, Option(help="Row counts. Default: 1048576 and, but in fp32, 4096.")] = None,
    peers: Annotated[str, Option(help="Some of eager, compile, tcnn.")] = ",".join(PEERS),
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
    chains = {name: CASES[name] for name in _chosen("case", case, CASES)} if case or not widths else {}
    for text in widths or ():
        chains[text] = (parse_widths(text), _chosen("activation", activation, MODULES)[0])
    jobs = [
        Job(name, *chain, bias, one, count)
        for one in _chosen("mode", mode, BENCH_MODES)
        for count in _row_counts(rows, one)
        for name, chain in chains.items()
    ]
    names = None if backends is None else _chosen("backends", backends, FUSED_BACKENDS)
    for name in names or ():
        if why := get_backend(name).missing():
            raise ValueError(why)
    options = {"force": force, "backends": names}
    chosen_peers = _chosen("peers", peers, PEERS)
    # The CPU serves only to try the command out, through Triton's interpreter.
    setup = Setup(torch.device(device) if device == "cpu" else cuda_device(device), chosen_peers, options)
    if json_file and not os.access(json_file if json_file.exists() else json_file.parent, os.W_OK):
        raise ValueError(f"cannot write {json_file}")
    if regret:
        run_regret(regret, seed, setup.device, json_file, max_seconds)
        return

    record: dict[str, Any] = {"card": asdict(gpu_of(setup.device)), "options": options, "lines": []}
    record["versions"] = {"torch": torch.__version__} | {n: get_backend(n).version() for n in FUSED_BACKENDS}
    with contextlib.ExitStack() as stack:
        places = _warm(jobs, setup, workers or _worker_count(jobs, setup.device), stack)
        record["ceilings"] = measure.ceilings(setup.device, {job.workload.precision for job in jobs})
        measure.release(setup)
        for job in track(jobs, "Timing", console=Console(stderr=True), transient=True, auto_refresh=False):
            line = _measure(job, setup, places.get(job))
            record["lines"].append(_with_ratios(line, job.floor_us(record["ceilings"])))
            if json_file:
                json_file.write_text(json.dumps(record, indent=1) + "\n")
        _print(record)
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


def _worker_count(jobs: list[Job], device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    each = WORKER_BYTES + sum(job.eager_bytes for job in jobs) // len(jobs)
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (4 << 30) if os.name == "posix" else 1
    return max(1, min(MAX_WORKERS, cores(), host, torch.cuda.mem_get_info(device)[0] // each))


def _start_worker() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Else each worker starts a pool of its own.
    torch.set_num_threads(1)


def _warm(jobs: list[Job], setup: Setup, count: int, stack: contextlib.ExitStack) -> dict[Job, Executor]:
    """Compile in parallel. Each job is later timed in the process that compiled it, with the rest idle."""
    groups: dict[tuple[str, str], list[Job]] = {}
    for job in jobs:
        groups.setdefault((job.case, job.mode), []).append(job)  # These share their kernels.
    if min(count, len(groups)) == 1:
        return {}
    spawn = multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, spawn, _start_worker) for _ in range(min(count, len(groups)))]
    stack.callback(_shut_down, pools)
    loads, futures = dict.fromkeys(pools, 0), []
    places: dict[Job, Executor] = {}

    def submit(group: list[Job], load: int, only: str | None = None) -> Executor:
        pool = min(loads, key=loads.__getitem__)
        for job in group:
            loads[pool] += load
            futures.append(pool.submit(measure.warm, job, setup, only))
        futures.append(pool.submit(measure.release, setup))
        return pool

    training = [group for group in groups.values() if group[0].workload.training]
    for group in training:
        places |= dict.fromkeys(group, submit(group, 3))
    for first, *_ in training:  # The slowest compile of all. Another process leaves it in the disk cache.
        if "tcnn-jit" in contestant_names(first, setup.peers, setup.device):
            submit([first], 3, "tcnn-jit")
    for group in groups.values():
        if group not in training:
            places |= dict.fromkeys(group, submit(group, 1))
    with Console(stderr=True).status(f"Compiling in {len(pools)} processes"):
        wait(futures)
    return places


def _shut_down(pools: Sequence[Executor]) -> None:
    with ThreadPoolExecutor(len(pools)) as threads:  # Each takes seconds to leave CUDA.
        for pool in pools:
            threads.submit(pool.shutdown, cancel_futures=True)


def _measure(job: Job, setup: Setup, worker: Executor | None) -> dict[str, Any]:
    try:
        if worker is None:
            return measure.measure(job, setup)
        try:
            return worker.submit(measure.measure, job, setup).result()
        finally:
            worker.submit(measure.release, setup).exception()
    except Exception as error:  # Out of memory, or a worker that died: the other lines still count.
        return {**asdict(job), "results": {"mlpfuse": {"failure": one_line(error)}}}


def _times(line: dict[str, Any], suffix: str) -> dict[str, float]:
    return {name: one[f"us{suffix}"] for name, one in line["results"].items() if f"us{suffix}" in one}


def _with_ratios(line: dict[str, Any], floor_us: float) -> dict[str, Any]:
    line = line | {"floor_us": floor_us}
    for suffix in THREADINGS:
        times = _times(line, suffix)
        if own := times.pop("mlpfuse", None):
            line[f"over_floor{suffix}"] = own / floor_us
            line[f"speedup_eager{suffix}"] = times["eager"] / own if "eager" in times else None
            line[f"speedup_best_peer{suffix}"] = min(times.values()) / own if times else None
    return line


def _cells(line: dict[str, Any], suffix: str) -> Iterator[str]:
    def show(value: float | None, form: str) -> str:
        return "-" if value is None else form.format(value)

    def pair(field: str, form: str, unit: float = 1) -> str:
        values = [line["results"].get(name, {}).get(field) for name in ("mlpfuse", "eager")]
        return " / ".join(show(value and value / unit, form) for value in values)

    yield line["case"]
    for peer in (*PEERS, "mlpfuse"):
        times = [us for name, us in _times(line, suffix).items() if name.startswith(peer)]
        yield show(min(times, default=None), "{:.0f}")
    for ratio in ("speedup_eager", "speedup_best_peer", "over_floor"):
        yield show(line.get(ratio + suffix), "{:.2f}")
    yield pair("peak_bytes", "{:.0f}", 1 << 20)
    yield pair("gradient_error" if BENCH_MODES[line["mode"]][1] else "error", "{:.1e}")
    ran = (f"{chain['backend']} {chain.get('setting', '')}".strip() for chain in line.get("chains", ()))
    yield ", ".join(ran) or "-"


def _print(record: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    rates = dict(record["ceilings"])
    facts = [f"copy {rates.pop('bytes_per_s') / 1e9:.0f} GB/s"]
    facts += [f"{name.removesuffix('_flops')} {rate / 1e12:.0f} TFLOP/s" for name, rate in rates.items()]
    console.print(f"{record['card']['name']}: {', '.join(facts)}")
    console.print("Microseconds a call by the wall clock. Memory and error against float64: mlpfuse / eager.")
    tables: dict[str, Table] = {}
    for line, suffix in product(record["lines"], THREADINGS):
        if suffix and not _times(line, suffix):
            continue
        title = f"{line['mode']}, {line['rows']:,} rows{', one thread' if suffix else ''}"
        if title not in tables:
            tables[title] = Table(title, box=None, pad_edge=False)
            for header in (*PEERS, "mlpfuse", "vs eager", "vs best", "x floor", "peak MiB", "error"):
                tables[title].add_column(header, justify="right")
            tables[title].add_column("ran on")
        tables[title].add_row(*_cells(line, suffix))
    for table in tables.values():
        console.print("", table)
    for line in record["lines"]:
        for name, result in line["results"].items():
            if "failure" in result:
                where = f"{line['case']}, {line['mode']}, {line['rows']} rows"
                console.print(f"{name} failed on {where}: {result['failure'][:400]}", soft_wrap=True)
