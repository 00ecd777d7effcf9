"""Times one job's contestants in turn, and checks their numbers."""

from __future__ import annotations

import contextlib
import copy
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

import mlpfuse
from mlpfuse.cli.bench.cases import Job
from mlpfuse.cli.bench.peers import Contestant, contestant, contestant_names
from mlpfuse.cli.factory import one_line
from mlpfuse.ir.reference import DTYPES, matmul_precision
from mlpfuse.ir.workload import Precision, storage

ROUNDS = 5
LEAST_STEPS = 10  # In a sample, so that the wait for the first launch is a small part of it.
SAMPLE_SECONDS = 0.01
CACHE_BYTES = 256 << 20  # Inputs take turns until they add up to this, so that none stays in L2.
REFERENCE_ROWS = 1 << 16

#: Suffixes of the timings. Handing a backward to autograd's own thread can cost more than its kernels,
#: so training is timed that way, which is the default, and also on the calling thread.
THREADINGS = ("", "_one_thread")

Step = Callable[[], list[Tensor]]


@dataclass(frozen=True)
class Setup:
    device: torch.device
    peers: tuple[str, ...]
    options: dict[str, Any]


#: Peers that this process has compiled, kept from ``warm`` to ``measure``.
_warmed: dict[tuple[Job, str], Contestant] = {}


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _seconds(step: Callable[[], object], count: int, device: torch.device) -> float:
    """Wall clock for each of ``count`` calls in a row."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        step()
    _synchronize(device)
    return (time.perf_counter() - start) / count


def ceilings(device: torch.device, precisions: set[Precision]) -> dict[str, float]:
    """This device's rates for a large copy and for a large matrix product."""
    size = 8192 if device.type == "cuda" else 128

    def rate(work: float, step: Callable[[], object]) -> float:
        return work / min(_seconds(step, 4, device) for _ in range(3))

    def flops(precision: Precision) -> float:
        a, b = torch.randn(2, size, size, device=device, dtype=DTYPES[storage(precision)])
        with matmul_precision(precision):
            return rate(2 * size**3, lambda: a @ b)

    source, target = torch.randn(2, 2 * size * size, device=device)
    rates = {"bytes_per_s": rate(2 * source.nbytes, lambda: target.copy_(source))}
    for precision in sorted(precisions):
        rates[f"{precision}_flops"] = flops(precision)
    if "fp32" in precisions:  # Three TF32 products are as accurate as one in fp32, and can be faster.
        rates["fp32_flops"] = max(rates["fp32_flops"], flops("tf32") / 3)
    return rates


@contextlib.contextmanager
def _conditions(job: Job, device: torch.device) -> Iterator[tuple[nn.Module, list[Tensor], Tensor]]:
    """The job's model, inputs and output gradient, under its grad mode and TF32 setting."""
    workload = job.workload
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    model = job.model().to(device, DTYPES[workload.param_dtype]).train(workload.training)
    x = torch.randn(job.rows, job.widths[0], device=device, dtype=DTYPES[workload.input_dtype])
    inputs = [x, *(torch.randn_like(x) for _ in range(min(3, CACHE_BYTES // x.nbytes)))]
    grad = torch.randn(job.rows * workload.training, job.widths[-1], device=device, dtype=x.dtype)
    with (
        torch.set_grad_enabled(workload.training),
        matmul_precision(workload.precision),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "TensorFloat32")  # Inductor's advice. Strict fp32 is meant.
        yield model, inputs, grad


def _step(job: Job, one: Contestant, inputs: list[Tensor], grad: Tensor) -> Step:
    """One call, or one forward and backward. It returns the output, then any gradients."""
    workload, call = job.workload, one.call
    if not one.same_model:
        inputs = [x.float() for x in inputs]
    turns = itertools.cycle([x.detach().requires_grad_(workload.training) for x in inputs])
    params = list(one.module.parameters())
    cast = one.same_model and workload.param_dtype != storage(workload.precision)
    autocast = torch.autocast(grad.device.type, grad.dtype) if cast else contextlib.nullcontext()

    def infer() -> list[Tensor]:
        with autocast:
            return [call(next(turns))]

    def train() -> list[Tensor]:
        x = next(turns)
        with autocast:
            y = call(x)
        return [y.detach(), *torch.autograd.grad(y, [x, *params], grad)]

    return train if workload.training else infer


def _reference(model: nn.Module, x: Tensor, grad: Tensor) -> list[Tensor]:
    """What ``_step`` should return, in float64, a piece at a time."""
    model, outputs, input_grads = copy.deepcopy(model).double(), [], []
    for start in range(0, len(x), REFERENCE_ROWS):
        piece = x[start : start + REFERENCE_ROWS].double().requires_grad_(len(grad) > 0)
        y = model(piece)
        outputs.append(y.detach())
        if len(grad):
            y.backward(grad[start : start + REFERENCE_ROWS].double())
            input_grads.append(piece.grad)
    if not len(grad):
        return [torch.cat(outputs)]
    return [torch.cat(outputs), torch.cat(input_grads), *(param.grad for param in model.parameters())]  # type: ignore[arg-type, list-item]


def _errors(results: list[Tensor], exact: list[Tensor]) -> dict[str, float | None]:
    errors = torch.stack([(a - b).norm() / b.norm() for a, b in zip(results, exact, strict=True)])
    if not errors.isfinite().all():
        raise ArithmeticError("its results are not finite")
    return {"error": errors[0].item(), "gradient_error": errors[1:].max().item() if len(errors) > 1 else None}


def _peak_bytes(step: Step, device: torch.device) -> int | None:
    """Above what was held before the step: its input, output gradient and parameters."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return torch.cuda.max_memory_allocated(device) - before


def warm(job: Job, setup: Setup, only: str | None = None) -> None:
    """Compile all that the job needs. Other processes share the GPU now, so nothing may be timed."""
    with contextlib.suppress(Exception), _conditions(job, setup.device) as (model, inputs, grad):
        for name in [only] if only else contestant_names(job, setup.peers, setup.device):
            with contextlib.suppress(Exception):  # It fails again in `measure`, which reports it.
                one = contestant(name, job, model, {**setup.options, "measure": False})
                _step(job, one, inputs[:1], grad)()
                if name != "mlpfuse":
                    _warmed[job, name] = one
        _synchronize(setup.device)


def release(setup: Setup) -> None:
    """Leave the GPU's memory to the next process."""
    if setup.device.type == "cuda":
        torch.cuda.empty_cache()


def _samples(
    steps: dict[str, Step], guesses: dict[str, float], device: torch.device
) -> dict[str, list[float]]:
    """Microseconds. The contestants take turns, so that drift hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _, name in itertools.product(range(ROUNDS), steps):
        count = max(LEAST_STEPS, min(1000, round(SAMPLE_SECONDS / guesses[name])))
        samples[name].append(1e6 * _seconds(steps[name], count, device))
    return samples


def measure(job: Job, setup: Setup) -> dict[str, Any]:
    device, results, steps, guesses = setup.device, {}, {}, {}
    line = asdict(job)
    with _conditions(job, device) as (model, inputs, grad):
        exact = _reference(model, inputs[0], grad)
        for name in contestant_names(job, setup.peers, device):
            try:
                one = _warmed.pop((job, name), None) or contestant(name, job, model, setup.options)
                step = _step(job, one, inputs, grad)
                first = step()
                result: dict[str, Any] = _errors(first, exact) if one.same_model else {}
                del first
                guesses[name] = _seconds(step, 4, device)
                if one.same_model:  # tinycudann's arena is hidden from PyTorch.
                    result["peak_bytes"] = _peak_bytes(step, device)
                if name == "mlpfuse":
                    line["chains"] = mlpfuse.activity(one.module).to_dict()["chains"]
                results[name], steps[name] = result, step
            except Exception as error:
                results[name] = {"failure": one_line(error)}
        for suffix in THREADINGS if job.workload.training else THREADINGS[:1]:
            with torch.autograd.set_multithreading_enabled(not suffix):
                for name, times in _samples(steps, guesses, device).items():
                    results[name][f"us{suffix}"] = statistics.median(times)
                    results[name][f"samples_us{suffix}"] = [round(one, 2) for one in times]
    return {**line, "results": results}
