"""Builds one job's contestants, checks their numbers and times them."""

from __future__ import annotations

import contextlib
import gc
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import cast
from unittest import mock

import torch
from torch import Tensor
from torch._functorch import config as aot_config

import mlpfuse
from mlpfuse.autotune.timer import Timer
from mlpfuse.cli.bench.cases import ChainJob, ChainTrial
from mlpfuse.cli.bench.peers import OWN, WITH_CUDA_GRAPHS, Contestant, Setup, contestant, tinycudann
from mlpfuse.cli.bench.results import THREADINGS, Figures, Results
from mlpfuse.cli.bench.steps import StepJob, StepTrial
from mlpfuse.cli.factory import one_line
from mlpfuse.ir.reference import DTYPES, matmul_precision
from mlpfuse.ir.workload import Precision, storage

Job = ChainJob | StepJob
Trial = ChainTrial | StepTrial

#: mlpfuse compiles higher derivatives at the third, when it has learned which are needed.
FIRST_STEPS = 3

#: What this process keeps from ``build`` to ``measure``.
_built: dict[Job, dict[str, Contestant]] = defaultdict(dict)
_results: dict[Job, Results] = defaultdict(dict)


def ceilings(device: torch.device, precisions: set[Precision]) -> dict[str, float]:
    """This device's rates for a large copy and for a large matmul."""
    size = 8192 if device.type == "cuda" else 128

    def rate(work: float, step: Callable[[], object]) -> float:
        return 1e6 * work / min(Timer(device).wall(step, 4) for _ in range(3))

    def flops(precision: Precision) -> float:
        a, b = torch.randn(2, size, size, device=device, dtype=DTYPES[storage(precision)])
        with matmul_precision(precision):
            return rate(2 * size**3, lambda: a @ b)

    source, target = torch.randn(2, 2 * size * size, device=device)
    rates = {"bytes_per_s": rate(2 * source.nbytes, lambda: target.copy_(source))}
    rates |= {f"{precision}_flops": flops(precision) for precision in sorted(precisions)}
    if "fp32" in precisions:  # Three TF32 matmuls are as accurate as one in fp32, and can be faster.
        rates["fp32_flops"] = max(rates["fp32_flops"], flops("tf32") / 3)
    return rates


@contextlib.contextmanager
def _trial(job: Job, device: torch.device) -> Iterator[Trial]:
    """The same model and data each time, under the job's grad mode and TF32 setting."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    trial = job.trial(device)
    matmul = torch.backends.cuda.matmul
    with torch.set_grad_enabled(trial.training), warnings.catch_warnings(), contextlib.ExitStack() as stack:
        # Inductor's autotuner raises where TF32 was set through the newer `fp32_precision`.
        stack.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
        matmul.allow_tf32 = job.precision == "tf32"
        warnings.filterwarnings("ignore", "TensorFloat32")  # Inductor's advice. Strict fp32 is meant.
        yield trial


def _spy(owner: type, method: str) -> contextlib.AbstractContextManager[mock.Mock]:
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


def release() -> None:
    """Leave the GPU's memory to other processes."""
    gc.collect()
    torch.cuda.empty_cache()


def _first_steps(job: Job, setup: Setup, name: str, result: Figures) -> Contestant:
    # AOTAutograd's cache would bring back the choices that mlpfuse made in another process.
    caching = aot_config.patch(enable_autograd_cache=False) if name in OWN else contextlib.nullcontext()
    with _trial(job, setup.device) as trial, caching, _spy(Timer, "wait") as wait:
        if isinstance(job, ChainJob) and name.startswith("tcnn"):
            one = tinycudann(name, job.widths, job.activation)
        else:
            one = contestant(name, trial.model, setup.options)
        step, timer = trial.step(one), Timer(setup.device)
        result["first_step_s"] = FIRST_STEPS * timer.wall(step, FIRST_STEPS) / 1e6
        timer.wall(step, 1)  # By now CUDA graphs are recorded too.
        result["timed_kernels"] = any(call.args[0] is not timer for call in wait.call_args_list)
    return one


def build(job: Job, setup: Setup, names: Iterable[str]) -> Results:
    """Take the first steps of those contestants that have not taken them."""
    results = _results[job]
    for name in names:
        if name not in results or results[name].get("failure", "").startswith("OutOfMemoryError"):
            results[name] = {}
            try:
                _built[job][name] = _first_steps(job, setup, name, results[name])
            except Exception as error:
                results[name] = {"failure": one_line(error)}
            release()
    return results


def _check(trial: Trial, one: Contestant, exact: list[Tensor], device: torch.device) -> Figures:
    """Its errors, its peak memory above what was held before the step, and what really ran."""
    errors = torch.stack([(a - b).norm() / b.norm() for a, b in zip(trial.results(one), exact, strict=True)])
    if not errors.isfinite().all():
        raise ArithmeticError("its results are not finite")
    error, *others = errors.tolist()
    found = Figures(error=error, gradient_error=max(others, default=None))
    step = trial.step(one)
    step()  # Gives the optimizer its state.
    if one.name in WITH_CUDA_GRAPHS:  # A replay allocates nothing, so it shows no peak.
        with _spy(torch.cuda.CUDAGraph, "replay") as replay:
            step()
        if replay.call_count < 1 + trial.training:
            found["warning"] = f"CUDA graphs were skipped: a step replays {replay.call_count}"
    elif device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        found["peak_bytes"] = torch.cuda.max_memory_allocated(device) - before
    if one.name in OWN:
        found["chains"] = mlpfuse.activity(one.module).to_dict()["chains"]
    return found


def measure(job: Job, setup: Setup) -> Results:
    build(job, setup, job.contestants(setup))
    results, steps = _results.pop(job), {}
    with _trial(job, setup.device) as trial:
        exact = trial.reference()
        for name, one in _built.pop(job, {}).items():
            try:
                results[name] |= _check(trial, one, exact, setup.device) if one.same_model else {}
                steps[name] = trial.step(one)
                steps[name]()
            except Exception as error:
                results[name]["failure"] = one_line(error)
                steps.pop(name, None)
        for suffix in THREADINGS if isinstance(job, ChainJob) and trial.training else THREADINGS[:1]:
            with torch.autograd.set_multithreading_enabled(not suffix):
                rounds = Timer(setup.device).rounds([*steps.values()], trial.least_calls, setup.seconds)
            for name, times in zip(steps, rounds, strict=True):
                low, median, high = statistics.quantiles(times, method="inclusive")
                samples = [round(one, 2) for one in times]
                timing = Figures(us=median, spread=(high - low) / median, samples_us=samples)
                results[name] |= cast(Figures, {key + suffix: value for key, value in timing.items()})
    return results
