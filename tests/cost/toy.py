"""A made-up GPU and backend whose times follow a formula, so that every right choice is known."""

import functools
import os
import time
from dataclasses import dataclass
from itertools import pairwise

import torch

from mlpfuse import backends
from mlpfuse.autotune import grid
from mlpfuse.autotune.benchmarker import Benchmarker
from mlpfuse.autotune.planner import Planner
from mlpfuse.backends.device import Gpu
from mlpfuse.backends.protocol import Recalled, Runner
from mlpfuse.cost import schema
from mlpfuse.cost.plan import MIXED_HOST
from mlpfuse.cost.search_space import candidate_of
from mlpfuse.cost.table import ROWS, Candidate, Series, Table
from mlpfuse.ir import reference
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import BYTES, PLAIN, Workload
from mlpfuse.options import FUSED_BACKENDS, Options

CPU = torch.device("cpu")
GPU = Gpu("Toy T100 SXM", (9, 0), 100, 2**33, 232448)
FIELD = Workload.of(Chain.of((32, 64, 64, 3)))


class ToyRunner(Runner):
    def __init__(self, workload, layout, gain=1.0):
        super().__init__(workload, layout)
        self.gain, self.reads = gain, tuple(range(len(self.needs)))

    def forward(self, tensors):
        return [y * self.gain for y in reference.run(self.workload, tensors)], ()

    def backward(self, grads, read, saved):
        leaves = [tensor.detach().requires_grad_() for tensor in read]
        with torch.enable_grad():
            return list(torch.autograd.grad(self.forward(leaves)[0], leaves, grads))

    def recall(self, tensors, saved):
        return Recalled({})


@dataclass(frozen=True)
class ToyBackend:
    """Stands in for Triton. Configs named after a fault have that fault."""

    name: str = "triton"
    offered: tuple[str, ...] = ("narrow", "wide")
    longest: int = 12
    runs_blocks: bool = False
    runs_derivatives: bool = False

    @property
    def revision(self):
        return REVISIONS[self.name]

    def missing(self):
        return None

    def version(self):
        return "0.0"

    def refusal(self, workload, gpu):
        widths = workload.graph.widths
        if len(widths) > 2 and any(min(pair) > 256 for pair in pairwise(widths)):
            return "too wide"
        return "too long" if len(widths) - 1 > self.longest else None

    def configs(self, workload, gpu):
        return self.offered

    def padded_widths(self, workload):
        return padded(workload)

    def error_limit(self, workload, torch_error, *, gradient):
        return 2 * torch_error + 1e-6

    def precompile(self, workload, gpu, config, layout=PLAIN):
        if config == "compiler-error":
            raise RuntimeError("out of shared memory")
        if config == "compiler-abort":
            os._exit(1)

    def prepare(self, workload, device, config, layout=PLAIN):
        if config == "hang":
            time.sleep(60)
        if config == "crash":
            os._exit(1)
        return ToyRunner(workload, layout, 1.5 if config == "wrong" else 1.0)


REVISIONS = {name: backends.get(name).revision for name in FUSED_BACKENDS}
TOY = {"triton": ToyBackend()}


def install(monkeypatch, offered=("narrow", "wide")):
    """Tables are read against the installed backends, so toy tables need toy backends."""
    monkeypatch.setattr(backends, "get", lambda name: ToyBackend(name, offered))


def set_revisions(monkeypatch, **revisions):
    for name, revision in revisions.items():
        monkeypatch.setattr(type(backends.get(name)), "revision", revision)


def padded(workload):
    return tuple(max(16, 1 << (width - 1).bit_length()) for width in workload.graph.widths)


def series_of(candidate):
    """The formula. Fusing saves traffic and host time, but computes slowly, most of all in long backwards."""
    workload, backend, config = candidate
    layers, size = (workload.graph.chain or workload.graph).layers, BYTES[workload.precision]
    passes, slowness = (3 if workload.training else 1), {"tf32": 2, "fp32": 12}.get(workload.precision, 1)
    if backend == "torch":
        host, fixed, latency = 25.0 * passes * len(layers), 0.0, 4.0 * passes * len(layers)
        traffic = sum(one.n_in + one.n_out * (1 + 2 * (one.activation.kind != "none")) for one in layers)
        products = sum(one.n_in * one.n_out for one in layers)
    else:
        widths = padded(workload)
        products = sum(a * b for a, b in pairwise(widths))
        host, fixed, latency = 15.0 * passes**2, 8.0, passes * (4 + products / 1e4)
        traffic = workload.graph.widths[0] + workload.graph.widths[-1]
        products *= 9 if (config == "narrow") == (max(widths[1:-1], default=512) > 128) else 5
        products *= 4 if workload.training and len(layers) > 3 else 1
    per_row = passes * (traffic * size / 3e6 + slowness * products / 4e8)
    return Series(ROWS, tuple(round(latency + per_row * rows, 2) for rows in ROWS), host, fixed)


def wall_of(workload, spans, rows):
    parts = [candidate_of(workload, span) for span in spans] or [Candidate(workload, "torch")]
    series = [series_of(part) for part in parts]
    mixed = len({part.backend == "torch" for part in parts}) > 1
    host = sum(one.host_us for one in series) * (MIXED_HOST if mixed else 1)
    host += max(one.fixed_us for one in series)
    return max(host, sum(one.at(rows) for one in series))


@dataclass(frozen=True)
class RealTimerBenchmarker(Benchmarker):
    """Really times the toy backend, on the CPU."""

    toy: ToyBackend = TOY["triton"]

    def backend(self, name):
        return self.toy


@dataclass(frozen=True)
class ToyBenchmarker(RealTimerBenchmarker):
    """Reads its times from the formula."""

    def series(self, candidate, runner):
        if candidate.config == "wrong":
            return super().series(candidate, runner)
        if candidate.config == "no-memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        if candidate.config == "fault":
            os.environ["TOY_FAULT"] = "1"  # Like a CUDA fault, it lasts as long as the process.
        self.wait()
        return series_of(candidate)

    def host(self, candidate, runner):
        return series_of(candidate).host_us, series_of(candidate).fixed_us

    def walls(self, workload, rows, plans, runners):
        return [wall_of(workload, spans, rows) for spans in plans]

    def wait(self):
        if "TOY_FAULT" in os.environ:
            raise RuntimeError("an illegal memory access was encountered")


def benchmarker(kind=ToyBenchmarker, budget=2**26, gpu=GPU, **backend):
    return kind(CPU, gpu, ("triton",), budget, toy=ToyBackend(**backend))


def table_of(candidates, gpu=GPU):
    return Table(gpu, {}, {"triton": REVISIONS["triton"]}, {one: series_of(one) for one in candidates})


@functools.cache
def _grid_series():
    return table_of(grid.candidates(GPU, TOY)).series


def full_table():
    """What a whole sweep of the toy GPU gives."""
    table = table_of([])
    table.series.update(_grid_series())
    return table


def small_table(gpu=GPU, workload=FIELD):
    ways = [("torch", ""), ("triton", "narrow"), ("triton", "wide")]
    return table_of([Candidate(workload, *way) for way in ways], gpu)


def write(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(schema.dumps(table))
    return path


def planner(table, device=None, usable=TOY, **options):
    return Planner(table, Options(**options), usable, device=device)
