"""Timing one chain in the middle of a user's forward, where no table answers."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

import torch

from mlpfuse.autotune.benchmarker import Benchmarker, is_out_of_memory, summary
from mlpfuse.backends import compilers
from mlpfuse.backends.protocol import Runner
from mlpfuse.cost.decision import Span
from mlpfuse.cost.search_space import SearchSpace
from mlpfuse.cost.table import Candidate, Table

#: Once one fused candidate is timed, those not ready by then are passed over.
PATIENCE_SECONDS = 20.0
#: No candidate is waited for longer.
LIMIT_SECONDS = 90.0
MOST_BYTES = 2 * 2**30
#: Timings that scatter more were made on a busy GPU, and serve this process only.
NOISY = 0.15
_HOST_TURNS = 3


def memory_budget(device: torch.device) -> int:
    """A quarter of what is free, counting what PyTorch has cached."""
    if device.type != "cuda":
        return MOST_BYTES
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min(MOST_BYTES, (torch.cuda.mem_get_info(device)[0] + cached) // 4)


def _cover(space: SearchSpace, longest: int) -> list[tuple[int, int]]:
    """From the left, the longest spans that some backend runs, without stranding a single last layer."""
    spans, start = [], 0
    while start < space.depth - 1:
        stops = range(min(space.depth, start + longest), start + 1, -1)
        fits = [stop for stop in stops if space.candidates(start, stop)]
        stop = min(fits, key=lambda stop: stop == space.depth - 1, default=start + 1)
        spans += [(start, stop)] * bool(fits)
        start = stop
    return spans


def worth_timing(
    space: SearchSpace,
    hints: Sequence[tuple[int, int]] = (),
    may_win: Callable[[Span], bool] = lambda span: True,
) -> list[Candidate]:
    """PyTorch, the whole chain, and the spans of likely splits. ``hints`` are further spans to time."""
    workload, depth = space.workload, space.depth
    spans = [(0, depth), *hints, *_cover(space, depth)]
    if workload.training and depth > 3:
        spans += _cover(space, 3)  # The fastest backward holds only a few layers' gradients in registers.
    fused = [
        way
        for span in spans
        if space.is_worth_trying(*span)
        for way in space.candidates(*span)
        if may_win(Span(*span, way.backend, way.config))
    ]
    if not fused:
        return []
    split = any(way.workload != workload for way in fused)
    layers = space.torch_layers() if split else []
    return list(dict.fromkeys([Candidate(workload, "torch"), *layers, *fused]))


def _compile_ahead(
    benchmarker: Benchmarker, candidates: Sequence[Candidate], over: threading.Event
) -> dict[Candidate, Future[None]]:
    pool, started = ThreadPoolExecutor(compilers.threads(), "mlpfuse-compile"), time.monotonic()
    futures = {one: pool.submit(benchmarker.precompile, one) for one in candidates if one.backend != "torch"}
    # Compiling threads take turns at the interpreter, and would inflate every host time measured beside them.
    while not all(one.done() for one in futures.values()) and not over.wait(0.02):
        served = any(one.done() and not one.exception() for one in futures.values())
        if time.monotonic() - started > (PATIENCE_SECONDS if served else LIMIT_SECONDS):
            break
    pool.shutdown(wait=False, cancel_futures=True)
    begun = {candidate: future for candidate, future in futures.items() if not future.cancelled()}
    wait(begun.values(), 0 if over.is_set() else max(0, started + LIMIT_SECONDS - time.monotonic()))
    return {candidate: future for candidate, future in begun.items() if future.done()}


def _time_all(benchmarker: Benchmarker, candidates: Sequence[Candidate], over: threading.Event) -> Table:
    news, started = benchmarker.empty_table(), time.monotonic()
    runners: dict[Candidate, Runner | None] = {}
    # In a checkpoint's recomputation the caller is autograd's own thread, which cannot serve us as well.
    with benchmarker.current(), torch.autograd.set_multithreading_enabled(False):
        benchmarker.wait()  # Gives this thread its CUDA context.
        for candidate in candidates:  # First, so that a lack of memory shows before anything is compiled.
            if candidate.backend == "torch":
                news.series[candidate] = replace(benchmarker.series(candidate, None), own=True)
        for candidate, compiled in _compile_ahead(benchmarker, candidates, over).items():
            if over.is_set():
                break
            served = any(key.backend not in ("torch", candidate.backend) for key in news.series)
            if served and time.monotonic() - started > PATIENCE_SECONDS:
                continue  # tinycudann compiles in `prepare`, one network after another.
            try:
                compiled.result()
                runners[candidate] = benchmarker.prepare(candidate)
                news.series[candidate] = replace(benchmarker.series(candidate, runners[candidate]), own=True)
            except Exception as error:
                if is_out_of_memory(summary(error)):
                    raise
                news.failures[candidate] = summary(error)
        # The host's speed drifts with the machine's load, so all take turns once more and keep their best.
        for candidate in [*news.series] * (0 if over.is_set() else _HOST_TURNS):
            series = news.series[candidate]
            host, fixed = min(
                (series.host_us, series.fixed_us),
                benchmarker.host(candidate, runners.get(candidate)),
                key=sum,
            )
            news.series[candidate] = replace(series, host_us=host, fixed_us=fixed)
    return news


def time_candidates(benchmarker: Benchmarker, candidates: Sequence[Candidate]) -> Table:
    """Their series and failures. Raises where memory runs out, or PyTorch itself cannot be timed.

    The work is done in a new thread, which autocast, grad modes, saved-tensor hooks and dispatch modes
    do not reach.
    """
    over = threading.Event()
    benchmarker.wait()  # The caller's stream, whose work would otherwise overlap ours.
    with ThreadPoolExecutor(1, "mlpfuse-timing") as pool:
        try:
            return pool.submit(_time_all, replace(benchmarker, guest=True), candidates, over).result()
        finally:
            over.set()  # Lets an interrupt take effect.
