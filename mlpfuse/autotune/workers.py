"""Running many timing jobs: compiling in parallel, timing one at a time, and outliving crashes.

Compilers and kernels run in child processes only. A compiler that aborts, a kernel that hangs, or a fault
that ruins the CUDA context costs one job and a new process.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import queue
import signal
import threading
import time
import warnings
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Generic, Protocol, TypeVar

import torch

from mlpfuse.autotune.benchmarker import Benchmarker, summary
from mlpfuse.backends.compilers import cores, reset
from mlpfuse.cost.table import Candidate

#: No single compile or timing may take longer.
TIMEOUT_SECONDS = 150.0

Prepared = TypeVar("Prepared")
Result = TypeVar("Result", covariant=True)


class Job(Protocol[Prepared, Result]):
    @property
    def needs(self) -> Sequence[Candidate]:
        """What must be compiled first."""

    def prepare(self, benchmarker: Benchmarker, lost: Mapping[Candidate, str]) -> Prepared:
        """Load kernels, while another job is timed. ``lost`` holds the needs that did not compile."""

    def run(self, benchmarker: Benchmarker, prepared: Prepared) -> Result:
        """Time, with the device to itself."""


@dataclass(frozen=True)
class Failed:
    reason: str


def timer_count(memory: int) -> int:
    """Loading a kernel takes longer than timing it, so several processes take turns on a large GPU."""
    return max(1, min(5, cores() // 3, memory // (12 * 2**30)))


def _serve(pipe: Connection, benchmarker: Benchmarker, timer: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent saves its results, then ends us.
    torch.set_num_threads(1)
    reset(1)  # Each core has a process.
    # PyTorch says this where a backward starts with a matmul, and then mends it by itself.
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA context")
    if not timer and hasattr(os, "nice"):
        os.nice(10)  # Compilers must not disturb the measuring of host time.
    prepared = None
    with (
        contextlib.suppress(EOFError, ConnectionError),
        benchmarker.current() if timer else contextlib.nullcontext(),
    ):
        while True:
            verb, item, lost = pipe.recv()
            result = None
            try:
                if verb == "compile":
                    benchmarker.precompile(item)
                elif verb == "prepare":
                    prepared = item.prepare(benchmarker, lost)
                else:
                    result = item.run(benchmarker, prepared)
            except Exception as error:
                result = Failed(summary(error))
            fault = _tidy(benchmarker) if timer else None
            pipe.send((fault or result, fault is None))


def _tidy(benchmarker: Benchmarker) -> Failed | None:
    """Leave memory for the other timers, and report a device that no longer answers."""
    try:
        benchmarker.wait()
        if (
            benchmarker.device.type == "cuda"
            and torch.cuda.memory_reserved(benchmarker.device) > benchmarker.budget
        ):
            torch.cuda.empty_cache()
    except Exception as error:
        return Failed(summary(error))
    return None


def _context() -> Any:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # torch is imported once, not in every worker.
    return context


class _Worker:
    """A child process, started at first use and again after it is lost."""

    def __init__(self, benchmarker: Benchmarker, timer: bool, timeout: float) -> None:
        self.benchmarker, self.timer, self.timeout = benchmarker, timer, timeout
        self.process: BaseProcess | None = None
        self.closed = False
        self.lock = threading.Lock()

    def call(self, verb: str, item: object, lost: object = None) -> Any:
        usable = False
        try:
            with self.lock:
                if self.closed:
                    return Failed("stopped")
                if self.process is None:
                    self._start()
            self.pipe.send((verb, item, lost))
            if self.pipe.poll(self.timeout):
                result, usable = self.pipe.recv()
            else:
                result = Failed(f"no answer within {self.timeout:g} s")
        except (EOFError, ConnectionError):
            result = Failed("its process crashed")
        if not usable:
            self._kill()
        return result

    def _start(self) -> None:
        context = _context()
        self.pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self.benchmarker, self.timer), daemon=True)
        process.start()
        theirs.close()
        self.process = process

    def _kill(self) -> None:
        with self.lock:
            if self.process is not None:
                self.process.kill()
                self.process.join(10)
                self.process = None

    def close(self) -> None:
        self.closed = True
        self._kill()


class _Schedule(Generic[Prepared, Result]):
    """Hands out compiles in the jobs' order, and the earliest job whose compiles are done."""

    def __init__(self, jobs: Sequence[Job[Prepared, Result]], quiet: bool) -> None:
        self.jobs, self.quiet = jobs, quiet
        self.waiting = [set(job.needs) for job in jobs]
        self.users: dict[Candidate, list[int]] = {}
        self.compiles: queue.SimpleQueue[Candidate] = queue.SimpleQueue()
        self.ready: queue.PriorityQueue[int] = queue.PriorityQueue()
        self.results: queue.SimpleQueue[tuple[int, Result | Failed] | BaseException] = queue.SimpleQueue()
        self.lost: dict[Candidate, str] = {}
        self.books, self.device = threading.Lock(), threading.Lock()
        for index, job in enumerate(jobs):
            if not job.needs:
                self.ready.put(index)
            for candidate in dict.fromkeys(job.needs):
                if candidate not in self.users:
                    self.compiles.put(candidate)
                self.users.setdefault(candidate, []).append(index)

    def drive(self, worker: _Worker) -> None:
        try:
            while not worker.closed:
                self._time(worker) if worker.timer else self._compile(worker)
        except BaseException as error:  # Such as no room for another process.
            self.results.put(error)

    def _compile(self, worker: _Worker) -> None:
        try:
            candidate = self.compiles.get_nowait()
        except queue.Empty:
            return worker.close()
        result = worker.call("compile", candidate)
        with self.books:
            if isinstance(result, Failed):
                self.lost[candidate] = result.reason
            for index in self.users[candidate]:
                self.waiting[index].remove(candidate)
                if not self.waiting[index]:
                    self.ready.put(index)

    def _time(self, worker: _Worker) -> None:
        if self.quiet and any(self.waiting):
            return time.sleep(0.2)
        try:
            index = self.ready.get(timeout=0.2)
        except queue.Empty:
            return
        job = self.jobs[index]
        lost = {need: self.lost[need] for need in job.needs if need in self.lost}
        result = worker.call("prepare", job, lost)
        if not isinstance(result, Failed):
            with self.device:
                result = worker.call("run", job)
        self.results.put((index, result))


def run_jobs(
    jobs: Sequence[Job[Prepared, Result]],
    benchmarker: Benchmarker,
    deadline: float | None = None,
    timeout: float = TIMEOUT_SECONDS,
    *,
    quiet: bool = False,
) -> Generator[tuple[int, Result | Failed], None, None]:
    """Each job's index and result or ``Failed``, until all are done or the monotonic ``deadline`` passes.

    With ``quiet``, nothing is timed until all is compiled. Compilers can double the host time beside them.
    """
    schedule, timers = _Schedule(jobs, quiet), timer_count(benchmarker.gpu.memory)
    compilers = min(max(1, cores() - max(1, timers - 1)), 32, len(schedule.users))
    workers = [_Worker(benchmarker, timer, timeout) for timer in [True] * timers + [False] * compilers]
    try:
        for worker in workers:
            threading.Thread(target=schedule.drive, args=(worker,), daemon=True).start()
        for _ in jobs:
            try:
                left = None if deadline is None else max(0, deadline - time.monotonic())
                result = schedule.results.get(timeout=left)
            except queue.Empty:
                return
            if isinstance(result, BaseException):
                raise result
            yield result
    finally:
        for worker in workers:
            worker.closed = True
        for worker in workers:
            worker.close()
