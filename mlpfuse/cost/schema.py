"""Tables as JSON text, one entry to a line. docs/tables.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from itertools import pairwise
from typing import Any, TypeVar

from mlpfuse.backends.device import Gpu
from mlpfuse.cost import block_notation, notation
from mlpfuse.cost.table import Candidate, Series, Table, TableError
from mlpfuse.ir.workload import AnyWorkload, BlockWorkload, Workload

VERSION = 1
MAX_BYTES = 16 * 2**20
_MAX_NUMBER = 2**53

T = TypeVar("T")


class NewerSchema(TableError):
    """The file is sound, but a later release wrote it."""


class Fields:
    """A JSON object whose readers name the file and the field in their errors."""

    def __init__(self, values: Any, source: str, path: str = "") -> None:
        self.values, self.source, self.path = values, source, path
        if not isinstance(values, dict):
            where = path.rstrip(".") or "the top level"
            raise TableError(f"{source}: {where}: expected an object, found {_shown(values)}")

    def error(self, name: str, problem: str) -> TableError:
        return TableError(f"{self.source}: {self.path}{name}: {problem}")

    def get(self, name: str, read: Callable[[Any], T], default: Any = ...) -> T:
        if self.values.get(name) is None:
            if default is ...:
                raise self.error(name, "missing")
            return default
        try:
            return read(self.values[name])
        except ValueError as problem:
            raise self.error(name, f"{problem}; found {_shown(self.values[name])}") from None

    def child(self, name: str, default: Any = ...) -> Fields:
        return Fields(self.get(name, lambda value: value, default), self.source, f"{self.path}{name}.")

    def children(self, name: str, default: Any = ...) -> Iterator[Fields]:
        for index, value in enumerate(self.get(name, _list, default)):
            yield Fields(value, self.source, f"{self.path}{name}[{index}].")


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _of_type(kind: type[T], words: str) -> Callable[[Any], T]:
    def read(value: Any) -> T:
        if not isinstance(value, kind):
            raise ValueError(f"expected {words}")
        return value

    return read


_text, _flag, _list = _of_type(str, "text"), _of_type(bool, "true or false"), _of_type(list, "a list")


def _name(value: Any) -> str:
    if not _text(value).strip() or not " ".join(value.split()).isprintable():
        raise ValueError("expected a name")
    return value


def number(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value <= _MAX_NUMBER:
        raise ValueError("expected a finite number, 0 or more")
    return float(value)


def _whole(value: Any) -> int:
    if type(value) not in (int, float) or not 0 <= value <= _MAX_NUMBER or value != int(value):
        raise ValueError("expected a whole number, 0 or more")
    return int(value)


def count(value: Any) -> int:
    if _whole(value) < 1:
        raise ValueError("expected 1 or more")
    return int(value)


def _rows(value: Any) -> tuple[int, ...]:
    rows = tuple(map(count, _list(value)))
    if not rows or any(a >= b for a, b in pairwise(rows)):
        raise ValueError("expected row counts in rising order")
    return rows


def _times(value: Any) -> tuple[float, ...]:
    times = tuple(map(number, _list(value)))
    if any(time < 1e-3 for time in times):
        raise ValueError("expected times of 0.001 microseconds or more")
    return times


def _capability(value: Any) -> tuple[int, int]:
    if len(_list(value)) != 2:
        raise ValueError("expected [major, minor]")
    return _whole(value[0]), _whole(value[1])


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        names = [name for name, _ in pairs]
        twice = next(name for name, after in pairwise(sorted(names)) if name == after)
        raise ValueError(f"the field {_shown(twice)} is given twice in one object")
    return values


def document(data: bytes, source: str) -> Fields:
    """A file's JSON, with its schema version checked. UTF-8, 16 and 32 are read, with or without a BOM."""
    if len(data) > MAX_BYTES:
        raise TableError(f"{source}: larger than the {MAX_BYTES >> 20} MiB that a table may have")
    if not data.strip():
        raise TableError(f"{source}: the file is empty")
    try:
        fields = Fields(json.loads(data, object_pairs_hook=_unique), source)
    except TableError:
        raise
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise TableError(f"{source}: {where}: not valid JSON, or cut short ({error.msg})") from None
    except UnicodeDecodeError as error:
        raise TableError(f"{source}: byte {error.start}: not Unicode text; save it as UTF-8") from None
    except RecursionError:
        raise TableError(f"{source}: nested too deeply to be a table") from None
    except ValueError as error:
        raise TableError(f"{source}: {error}") from None
    version = fields.get("schema", count)
    if version > VERSION:
        raise NewerSchema(
            f"{source}: schema: {version} is newer than this release's {VERSION}; upgrade mlpfuse"
        )
    return fields


def read_gpu(fields: Fields) -> Gpu:
    gpu = fields.child("card")
    return Gpu(
        gpu.get("name", _name),
        gpu.get("capability", _capability),
        gpu.get("sm_count", count),
        gpu.get("memory", _whole),
        gpu.get("shared_memory", _whole),
    )


def read_workload(entry: Fields) -> Workload:
    chain = entry.get("chain", lambda value: notation.parse_chain(_text(value)))
    precision, baseline, x, params, y = entry.get("mode", lambda value: notation.parse_mode(_text(value)))
    return Workload(chain, precision, baseline, x, params, y, entry.get("training", _flag, False))


def _read_block(entry: Fields) -> BlockWorkload:
    block = entry.get("block", lambda value: block_notation.parse_block(_text(value)))
    training = entry.get("training", _flag, False)
    return entry.get("mode", lambda value: block_notation.parse_workload(block, _text(value), training))


def _read_series(entry: Fields) -> Series:
    rows, times = entry.get("rows", _rows), entry.get("device_us", _times)
    if len(rows) != len(times):
        raise entry.error("device_us", f"{len(times)} times for {len(rows)} row counts")
    return Series(
        rows,
        times,
        entry.get("host_us", number),
        entry.get("fixed_us", number, 0.0),
        entry.get("spread", number, 0.0),
        entry.get("error", number, None),
        entry.get("gradient_error", number, None),
        entry.get("own", _flag, False),
    )


def read_table(fields: Fields) -> Table:
    table = Table(read_gpu(fields), source=fields.source)
    versions, revisions = fields.child("versions", {}), fields.child("revisions")
    table.versions = {name: versions.get(name, str, "") for name in versions.values}
    table.revisions = {name: revisions.get(name, _whole) for name in revisions.values}

    def candidate(entry: Fields) -> Candidate:
        backend = entry.get("backend", _text)
        if backend != "torch" and backend not in table.revisions:
            raise entry.error("backend", f"{_shown(backend)} is neither torch nor listed under revisions")
        workload = _read_block(entry) if "block" in entry.values else read_workload(entry)
        return Candidate(workload, backend, entry.get("setting", _text, ""))

    for entry in fields.children("series"):
        series = _read_series(entry)
        if table.series.setdefault(candidate(entry), series) != series:
            raise entry.error("chain", "an earlier series gives other times for the same candidate")
    table.failures = {
        candidate(entry): entry.get("reason", _text) for entry in fields.children("failures", [])
    }
    table.timed = {candidate(entry) for entry in fields.children("timed", [])}
    return table


def loads(data: bytes, source: str) -> Table:
    return read_table(document(data, source))


def workload_fields(workload: AnyWorkload) -> dict[str, Any]:
    if isinstance(workload, Workload):
        fields = {"chain": notation.chain_text(workload.chain), "mode": notation.mode_text(workload)}
    else:
        fields = {
            "block": block_notation.block_text(workload.chain),
            "mode": block_notation.mode_text(workload),
        }
    return {**fields, "training": True} if workload.training else fields


def _entry(candidate: Candidate, **fields: Any) -> dict[str, Any]:
    entry = {**workload_fields(candidate.workload), "backend": candidate.backend}
    return entry | {name: value for name, value in {"setting": candidate.config, **fields}.items() if value}


def _order(candidate: Candidate) -> tuple[Any, ...]:
    workload, chain = candidate.workload, candidate.workload.chain
    texts = tuple(workload_fields(workload).values())[:2]
    return (
        isinstance(workload, BlockWorkload),
        len(chain.layers) == 1,
        chain.widths,
        texts,
        workload.training,
        candidate[1:],
    )


def _lines(entries: Iterable[dict[str, Any]]) -> str:
    lines = ",\n".join(f"  {json.dumps(entry, separators=(',', ':'), allow_nan=False)}" for entry in entries)
    return f"[\n{lines}\n ]" if lines else "[]"


def dumps(table: Table, **more: list[dict[str, Any]]) -> str:
    """Sorted, so that two runs on one GPU can be compared line by line. ``more`` adds further lists."""
    parts = {
        "schema": json.dumps(VERSION),
        "card": json.dumps(asdict(table.gpu)),
        "versions": json.dumps(table.versions, sort_keys=True),
        "revisions": json.dumps(table.revisions, sort_keys=True),
        "series": _lines(
            _entry(key, **vars(table.series[key])) | {"host_us": table.series[key].host_us}
            for key in sorted(table.series, key=_order)
        ),
        "failures": _lines(
            _entry(key) | {"reason": table.failures[key]} for key in sorted(table.failures, key=_order)
        ),
        "timed": _lines(_entry(key) for key in sorted(table.timed, key=_order)),
        **{name: _lines(entries) for name, entries in more.items()},
    }
    return "{\n" + ",\n".join(f' "{name}": {text}' for name, text in parts.items()) + "\n}\n"
