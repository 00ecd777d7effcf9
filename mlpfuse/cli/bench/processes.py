"""Runs the benchmark's jobs: compiling in parallel, and timing one at a time while the rest sleep."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor, wait

import torch
from typer import echo

from mlpfuse.autotune import local
from mlpfuse.backends.compilers import cores
from mlpfuse.cli.bench.measure import Job, build, measure, release
from mlpfuse.cli.bench.peers import OWN, Setup
from mlpfuse.cli.bench.results import Results
from mlpfuse.cli.factory import one_line
from mlpfuse.cost.store import cache_folder

MAX_WORKERS = 16
WORKER_BYTES = 1 << 30  # A CUDA context with its libraries.


def worker_count(jobs: Sequence[Job], device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    each = WORKER_BYTES + sum(job.eager_bytes for job in jobs) // len(jobs)
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (8 << 30) if os.name == "posix" else 1
    return max(1, min(MAX_WORKERS, cores(), host, torch.cuda.mem_get_info(device)[0] // each))


def _start(cache: str) -> None:
    os.environ["MLPFUSE_CACHE"] = cache
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Else each worker starts a pool of its own.
    torch.set_num_threads(1)


def _process(cache: str) -> Executor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (cache,))


def _or_failure(work: Callable[[], Results]) -> Results:
    try:
        return work()
    except Exception as error:  # Out of memory, or a worker that died: the other jobs still count.
        return {"mlpfuse": {"failure": one_line(error)}}


def _build_own(job: Job, setup: Setup) -> Results:
    local.PATIENCE_SECONDS = local.LIMIT_SECONDS  # What it passed over would be compiled while all wait.
    return build(job, setup, [name for name in job.contestants(setup) if name in OWN])


def _rehearse(job: Job, setup: Setup) -> Results:
    """Compile mlpfuse's kernels to disk. What it times meanwhile, on a busy GPU, is thrown away."""
    with tempfile.TemporaryDirectory() as scratch, _process(scratch) as process:
        for table in cache_folder().glob("*.json"):
            shutil.copy(table, scratch)
        return _or_failure(process.submit(_build_own, job, setup).result)


def run(jobs: Sequence[Job], setup: Setup, count: int) -> Iterator[Results]:
    started = time.monotonic()

    def log(text: str) -> None:
        echo(f"{time.monotonic() - started:4.0f} s  {text}", err=True)

    if min(count, len(jobs)) == 1:
        for job in jobs:
            log(f"timing {job.case}")
            yield _or_failure(lambda job=job: measure(job, setup))  # type: ignore[misc]
            release()
        return
    pools = [_process(str(cache_folder())) for _ in range(min(count, len(jobs)))]
    homes = {job: pools[index % len(pools)] for index, job in enumerate(jobs)}
    with ThreadPoolExecutor(len(pools)) as threads, contextlib.ExitStack() as stack:
        for pool in pools:  # Each takes seconds to leave CUDA.
            stack.callback(threads.submit, pool.shutdown, cancel_futures=True)
        log(f"compiling in {2 * len(pools)} processes")
        peers = {job: [name for name in job.contestants(setup) if name not in OWN] for job in jobs}
        compiling = [homes[job].submit(build, job, setup, peers[job]) for job in jobs]
        rehearsals = dict(zip(jobs, threads.map(_rehearse, jobs, [setup] * len(jobs)), strict=True))
        wait(compiling)

        def ask(job: Job, work: Callable[..., Results], *args: object) -> Results:
            return _or_failure(lambda: homes[job].submit(work, job, setup, *args).result())

        alone = {
            job: [name for name, one in rehearsals[job].items() if one.get("timed_kernels")] for job in jobs
        }
        for job in filter(alone.get, jobs):
            log(f"{job.case}: {' and '.join(alone[job])} timing kernels")
            ask(job, build, alone[job])
        log("building the rest")
        list(threads.map(lambda job: ask(job, build, job.contestants(setup)), jobs))
        for job in jobs:
            log(f"timing {job.case}")
            results = ask(job, measure)
            with contextlib.suppress(RuntimeError):  # The worker has died.
                homes[job].submit(release).result()
            for name in results.keys() & rehearsals[job].keys():
                results[name]["first_step_s"] = rehearsals[job][name].get("first_step_s")
                if results[name].get("timed_kernels") and name not in alone[job]:
                    results[name]["warning"] = "it timed its kernels on a busy GPU"
            yield results
