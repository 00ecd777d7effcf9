"""``mlpfuse show``: which backend wins where, by a cost table."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Annotated

import torch
from typer import Option

from mlpfuse import backends
from mlpfuse.autotune.planner import Planner
from mlpfuse.backends.device import gpu_of
from mlpfuse.cli import terminal
from mlpfuse.cli.show_plot import draw
from mlpfuse.cost import store
from mlpfuse.cost.decision import Decision
from mlpfuse.cost.table import Table
from mlpfuse.ir.activations import ACTIVATIONS
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import MODES, Workload
from mlpfuse.options import check_options

WIDTHS = (16, 32, 64, 128, 256, 512, 1024)
ROWS = tuple(4**power for power in range(4, 12))


def _table(name: str | None) -> Table:
    if name is not None:
        return store.resolve(name)
    if not torch.cuda.is_available():
        raise ValueError("no GPU is attached, so name one, as in --gpu h100")
    gpu = gpu_of(torch.device("cuda"))
    if tables := store.tables_for(gpu):
        return store.combine(gpu, tables)
    raise ValueError(f"there is no cost table for {gpu.name}; `mlpfuse profile` measures one")


def contents(table: Table) -> str:
    counts = Counter(key.backend for key in table.series)
    series = ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "0"
    return f"{series} series; {len(table.failures)} failed candidates"


def _cell(decision: Decision) -> str:
    if decision.spans:
        return f"{decision.backend} {decision.speedup:.1f}x"
    return "torch" if decision.torch_us else "?"


def _map(title: str, decisions: list[list[Decision]]) -> list[str]:
    lines = [["rows \\ width", *map(str, WIDTHS)]]
    lines += [[f"{rows:,}", *map(_cell, row)] for rows, row in zip(ROWS, decisions, strict=True)]
    sizes = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["", title, *("  ".join(map(str.rjust, line, sizes)) for line in lines)]


def show(
    gpu: Annotated[
        str | None, Option(help="A GPU's name, such as h100, or a table's path. Default: the attached GPU.")
    ] = None,
    mode: Annotated[str, Option(help=f"One of {', '.join(MODES)}.")] = "fp16",
    layers: Annotated[int, Option(min=2, max=64, help="The number of layers, all of one width.")] = 4,
    activation: Annotated[str, Option(help=f"One of {', '.join(ACTIVATIONS)}.")] = "relu",
    bias: Annotated[bool, Option(help="Whether the layers have biases.")] = True,
    backend: Annotated[
        str | None, Option(help="Set only this backend against PyTorch, such as tcnn.")
    ] = None,
    plot: Annotated[Path | None, Option(dir_okay=False, help="Also draw it: a .png, .svg or .pdf.")] = None,
) -> None:
    """Print which backend wins at each width and row count, and by how much."""
    options = check_options(backends=backend, measure=False)
    chains = [Chain.of([width] * (layers + 1), activation, bias=bias) for width in WIDTHS]
    phases = {
        title: [Workload.of(chain, mode, training=training) for chain in chains]
        for title, training in (("Inference", False), ("Training", True))
    }
    table = _table(gpu)
    # The table speaks of its own machine, so a backend counts whether or not it is installed here.
    planner = Planner(table, options, {name: backends.get(name) for name in options.backends})
    maps = {
        title: [[planner.decide(workload, rows) for workload in workloads] for rows in ROWS]
        for title, workloads in phases.items()
    }
    subject = f"{layers} layers of equal width, {activation}, {mode}{'' if bias else ', no biases'}"
    versions = ", ".join(f"{name} {version}" for name, version in table.versions.items())
    lines = [
        f"{table.gpu.name}: {table.source}",
        f"{contents(table)}; measured with {versions or 'unknown versions'}",
    ]
    if table.note:
        lines.append(f"{table.note}; `mlpfuse profile` measures today's kernels")
    lines += ["", f"Predicted speed-up over PyTorch for {subject}"]
    for title, decisions in maps.items():
        lines += _map(title, decisions)
    if any(_cell(one) == "?" for decisions in maps.values() for row in decisions for one in row):
        lines += ["", "?: the table has nothing like this chain"]
    terminal.console().print(*lines, sep="\n")
    if plot:
        draw(plot, f"{table.gpu.name}: predicted speed-up over PyTorch\n{subject}", WIDTHS, ROWS, maps)
        terminal.console().print(f"\nWrote {plot}")
