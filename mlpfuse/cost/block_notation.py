"""The text that stands for a block and its number formats in a table."""

from __future__ import annotations

import functools
import re
from typing import Any, get_args

from mlpfuse.cost.notation import MAX_WIDTH, activation_text, parse_activation
from mlpfuse.ir.activations import IDENTITY
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.grid import WORD, Level, Table
from mlpfuse.ir.ops import CONSTANT, INDEXING, KINDS, Op
from mlpfuse.ir.workload import INDEX, MODES, DType, Precision, Workload

MAX_OPS = 256
_PLANAR = ("planar", "planar-ragged")
_HOLDS = ("", "nodes", "indices", "entries")
_GIVES = ("first", "wide", *get_args(DType))


def block_text(block: Graph) -> str:
    """For example ``input width=8; linear 0 width=8 params=weight; add 0 1``. Numbers name earlier ops."""
    head = [_PLANAR[block.ragged]] * block.channels_first + [f"members={block.members}"] * bool(block.members)
    return "; ".join([*head, *map(_op_text, block.ops)])


def _op_text(op: Op) -> str:
    activation = activation_text(op.activation) if op.activation != IDENTITY else ""
    fields = {"width": op.width, "params": ",".join(op.params), "by": activation}
    fields |= {"number": op.number and repr(float(op.number)), "gives": op.gives}
    fields["waves"] = ",".join(name if name == "x" else f"{name}:{float(w)!r}" for name, w in op.waves)
    fields |= {"spelling": ",".join(op.spelling), "holds": op.holds, "grid": op.grid and _grid_text(op.grid)}
    return " ".join(
        [op.kind, *map(str, op.args), *(f"{name}={value}" for name, value in fields.items() if value)]
    )


def _grid_text(table: Table) -> str:
    levels = (
        ":".join(map(repr, (one.scale, one.size, int(one.hashed), *one.factors))) for one in table.levels
    )
    return ",".join([f"{table.features}:{table.degree}", *levels])


def _parse_grid(text: str) -> Table:
    (features, degree), *parts = (part.split(":") for part in text.split(","))
    if not parts or min(map(len, parts)) < 4:
        raise ValueError("cannot read the levels of a grid")
    levels, start = [], 0
    for scale, size, hashed, *factors in parts:
        levels.append(Level(float(scale), start, int(size), hashed == "1", tuple(map(int, factors))))
        start += int(size)
    return Table(tuple(levels), int(features), int(degree))


def _parse_wave(text: str) -> tuple[str, float]:
    name, _, frequency = text.partition(":")
    return name, float(frequency or 1)


def _parse_op(text: str) -> Op:
    kind, *words = text.split() or [""]
    if kind not in KINDS:
        raise ValueError(f"unknown op {kind[:40]!r}; choose from {', '.join(KINDS)}")
    fields = dict(word.split("=", 1) for word in words if "=" in word)
    op = Op(
        kind,
        tuple(int(word) for word in words if "=" not in word),
        int(fields.pop("width", 0)),
        tuple(filter(None, fields.pop("params", "").split(","))),
        parse_activation(fields.pop("by", "none")),
        float(fields.pop("number", 0)),
        fields.pop("gives", ""),
        waves=tuple(map(_parse_wave, filter(None, fields.pop("waves", "").split(",")))),
        spelling=tuple(filter(None, fields.pop("spelling", "").split(","))),
        holds=fields.pop("holds", ""),
        grid=_parse_grid(fields.pop("grid")) if kind == "grid" and "grid" in fields else None,
    )
    spelled = kind in (*INDEXING, "pool") or (kind, op.spelling) == ("input", CONSTANT)
    stray = kind not in ("encode", "bands") and (op.waves or (op.spelling and not spelled))
    known = not (fields or stray) and op.gives in ("", *_GIVES) and op.holds in _HOLDS
    if not known or op.width > MAX_WIDTH or not 0 <= op.number <= (WORD if op.holds else MAX_WIDTH):
        raise ValueError(f"cannot read the op {text.strip()[:60]!r}")
    return op


@functools.lru_cache(maxsize=1024)
def parse_block(text: str) -> Graph:
    parts = text.split(";")
    if len(parts) > MAX_OPS:
        raise ValueError(f"a block has at most {MAX_OPS} ops")
    channels_first, ragged = parts[0].strip() in _PLANAR, parts[0].strip() == _PLANAR[True]
    stacked = re.fullmatch("members=([1-9][0-9]{0,8})", parts[0].strip())
    ops = tuple(map(_parse_op, parts[channels_first or bool(stacked) :]))
    used = {arg for op in ops for arg in op.args}
    outputs = tuple(at for at in range(len(ops)) if at not in used)
    block = Graph(ops, outputs, channels_first, int(stacked[1]) if stacked else 0, ragged)
    if flaw := block.flaw():
        raise ValueError(flaw)
    return block


def mode_text(workload: Workload) -> str:
    """One of ``MODES`` where that says it all, else the formats joined by slashes."""
    for mode in MODES:
        if workload == Workload.of(workload.graph, mode, training=workload.training):
            return mode
    formats = [workload.precision, workload.baseline, ",".join(workload.input_dtypes), workload.param_dtype]
    return "/".join(formats)


def parse_workload(block: Graph, mode: str, training: bool) -> Workload:
    if mode in MODES:
        return Workload.of(block, mode, training=training)
    formats: list[Any] = mode.removesuffix("/autocast").split("/")
    inputs = tuple(formats[2].split(",")) if len(formats) == 4 else ()
    floats = {
        one for one, op in zip(inputs, block.ops, strict=False) if (one, op.holds) != (INDEX, "indices")
    }
    known = {*formats[:2]} <= {*get_args(Precision)} and {*floats, formats[-1]} <= {*get_args(DType)}
    if not known or len(inputs) != block.input_count:
        raise ValueError(
            f"expected one of {', '.join(MODES)}, or precision/baseline/inputs/parameters[/autocast]"
        )
    return Workload(
        block.under(mode.endswith("/autocast")), formats[0], formats[1], inputs, formats[3], training
    )
