"""The benchmark's ratios and tables."""

from __future__ import annotations

from collections import Counter, defaultdict
from itertools import product

from rich.table import Table

from mlpfuse.cli.bench.peers import OWN
from mlpfuse.cli.bench.results import THREADINGS, Line, Record
from mlpfuse.cli.terminal import console

#: These share a peer's column, which shows the better time.
VARIANTS = {"tcnn-jit": "tcnn", "max-autotune-no-cudagraphs": "max-autotune"}
COLUMNS = ("eager", "compile", "reduce-overhead", "make_fx", "max-autotune", "tcnn", *OWN)
RATIOS = {
    "speedup_best_peer": "best peer / mlpfuse",
    "speedup_eager": "eager / mlpfuse",
    "speedup_compiled": "compile / compile+mlpfuse",
    "over_floor": "x floor",
}


def _figures(line: Line, field: str) -> dict[str, float]:
    return {name: one[field] for name, one in line["results"].items() if one.get(field) is not None}


def with_ratios(line: Line) -> Line:
    for suffix in THREADINGS:
        times = _figures(line, f"us{suffix}")
        own, compiled = times.pop("mlpfuse", None), times.pop("compile+mlpfuse", None)
        pairs = [(min(times.values(), default=None), own), (times.get("eager"), own)]
        pairs += [(times.get("compile"), compiled), (own, line.get("floor_us"))]
        line = line | {name + suffix: a / b for name, (a, b) in zip(RATIOS, pairs, strict=True) if a and b}
    return line


def _cells(line: Line, suffix: str) -> dict[str, str]:
    """By heading. Empty where there is no figure."""

    def show(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    def pair(field: str, form: str, peer: str = "eager", unit: float = 1) -> str:
        values = [_figures(line, field).get(name) for name in ("mlpfuse", peer)]
        return "" if values[0] is None else " / ".join(show(v and v / unit, form) or "-" for v in values)

    cells, times = {}, _figures(line, f"us{suffix}")
    for column in COLUMNS:
        best = min((us for name, us in times.items() if VARIANTS.get(name, name) == column), default=None)
        cells[column] = show(best, ".0f")
    cells |= {heading: show(line.get(name + suffix), ".2f") for name, heading in RATIOS.items()}
    ran = Counter(
        f"{chain['backend']} {chain['setting']}".strip() if "rows" in line else chain["backend"]
        for chain in line["results"]["mlpfuse"].get("chains", ())
    )
    return cells | {
        "spread": show(max(_figures(line, f"spread{suffix}").values(), default=None), ".0%"),
        "peak MiB": pair("peak_bytes", ".0f", unit=1 << 20),
        "first step s": pair("first_step_s", ".0f", "compile"),
        "error": pair("gradient_error", ".1e", "eager" if "rows" in line else "compile")
        or pair("error", ".1e"),
        "ran on": ", ".join(f"{name} x{count}".removesuffix(" x1") for name, count in ran.items()),
    }


def show(record: Record) -> None:
    screen, rates = console(), record.get("ceilings", {})
    screen.width = screen.width if screen.is_terminal else 240
    facts = [
        f"copy {rate / 1e9:.0f} GB/s" if name == "bytes_per_s" else f"{name[:4]} {rate / 1e12:.0f} TFLOP/s"
        for name, rate in rates.items()
    ]
    screen.print(", ".join([str(record["card"]["name"]), *facts]))
    errors = "against float64: mlpfuse / eager" if rates else "against eager: mlpfuse / compile"
    screen.print("Microseconds by the wall clock. Peak: mlpfuse / eager. First step: mlpfuse / compile.")
    screen.print(f"Error {errors}.")
    tables: dict[str, list[tuple[str, dict[str, str]]]] = defaultdict(list)
    notes = []
    for line, suffix in product(record["lines"], THREADINGS):
        title = f"{line['mode']}, {line['rows']:,} rows" if "rows" in line else "whole steps"
        if not suffix or _figures(line, f"us{suffix}"):
            tables[title + ", one thread" * bool(suffix)].append((line["case"], _cells(line, suffix)))
        for kind, verb in () if suffix else (("failure", "failed"), ("warning", "is in doubt")):
            for name, why in _figures(line, kind).items():
                notes.append(f"{name} {verb} on {line['case']}, {title}: {why!s:.400}")
    for title, rows in tables.items():
        headings = [heading for heading in rows[0][1] if any(cells[heading] for _, cells in rows)]
        table = Table(title, box=None, pad_edge=False)
        for heading in headings:
            table.add_column(heading, justify="left" if heading == "ran on" else "right", overflow="fold")
        for case, cells in rows:
            table.add_row(case, *(cells[heading] or "-" for heading in headings))
        screen.print("", table, soft_wrap=False)
    screen.print(*notes, sep="\n")
