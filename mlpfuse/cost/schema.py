"""Tables as JSON text, one entry to a line. docs/table-format.md describes the format."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import pairwise
from typing import TypeVar

from mlpfuse import backends
from mlpfuse.backends.device import Gpu
from mlpfuse.cost import block_notation, notation
from mlpfuse.cost.fields import Fields, count, flag, items, number, text, whole
from mlpfuse.cost.table import Aside, Candidate, Series, Table, TableError
from mlpfuse.ir.workload import Workload
from mlpfuse.options import FUSED_BACKENDS

VERSION = 1
MAX_BYTES = 16 * 2**20

_SECTIONS = ("series", "failures", "timed")
_CANDIDATE = ("chain", "block", "mode", "training", "backend", "setting")
_SERIES = ("rows", "device_us", "host_us", "fixed_us", "spread", "error", "gradient_error", "own")

T = TypeVar("T")


class Unavailable(TableError):
    """The file cannot be used here, but may be sound, and so must be left as it is."""


class _Unknown(TableError):
    """An entry has a word that this release lacks."""

    why = ""


def document(data: bytes, source: str) -> Fields:
    """A file's JSON, with its size and its schema version checked."""
    if len(data) > MAX_BYTES:
        raise TableError(f"{source}: larger than the {MAX_BYTES >> 20} MiB that a table may have")
    fields = Fields.parse(data, source)
    if (version := fields.get("schema", count)) > VERSION:
        raise Unavailable(
            f"{source}: schema: {version} is newer than this release's {VERSION}; upgrade mlpfuse"
        )
    return fields


def _name(value: object) -> str:
    words = text(value).split()
    if not words or not "".join(words).isprintable():
        raise ValueError("expected a name")
    return text(value)


def _capability(value: object) -> tuple[int, int]:
    if len(pair := items(value)) != 2:
        raise ValueError("expected [major, minor]")
    return whole(pair[0]), whole(pair[1])


def _rows(value: object) -> tuple[int, ...]:
    rows = tuple(map(count, items(value)))
    if not rows or any(a >= b for a, b in pairwise(rows)):
        raise ValueError("expected row counts in rising order")
    return rows


def _times(value: object) -> tuple[float, ...]:
    times = tuple(map(number, items(value)))
    if any(time < 1e-3 for time in times):
        raise ValueError("expected times of 0.001 microseconds or more")
    return times


def read_gpu(fields: Fields) -> Gpu:
    gpu = fields.child("card")
    return Gpu(
        gpu.get("name", _name),
        gpu.get("capability", _capability),
        gpu.get("sm_count", count),
        gpu.get("memory", whole),
        gpu.get("shared_memory", whole),
    )


def _parsed(entry: Fields, name: str, parse: Callable[[str], T]) -> T:
    """Text that does not parse is taken for another release's notation, unless it holds no word at all."""
    found = entry.get(name, text)
    try:
        return parse(found)
    except ValueError as problem:
        error = entry.error(name, f"{problem}; found {found[:60]!r}")
        if not re.search("[^-+0-9b ]", found):
            raise error from None
        unknown, cause = _Unknown(error), str(problem).partition(";")[0]
        unknown.why = cause[:60] if cause.startswith("unknown") else f"unknown {name} {found[:40]!r}"
        raise unknown from None


def read_workload(entry: Fields) -> Workload:
    chain = _parsed(entry, "chain", notation.parse_chain)
    training = entry.get("training", flag, False)
    return _parsed(entry, "mode", lambda mode: notation.parse_workload(chain, mode, training))


def _read_block(entry: Fields) -> Workload:
    block = _parsed(entry, "block", block_notation.parse_block)
    training = entry.get("training", flag, False)
    return _parsed(entry, "mode", lambda mode: block_notation.parse_workload(block, mode, training))


def _read_candidate(entry: Fields, backend: str) -> Candidate | str:
    """The candidate, or why this release cannot read it."""
    config = entry.get("setting", text, "")
    if not {"chain", "block"} & entry.values.keys() and entry.besides(*_CANDIDATE, *_SERIES, "reason"):
        return "unknown kind of workload"
    try:
        workload = _read_block(entry) if "block" in entry.values else read_workload(entry)
    except _Unknown as unknown:
        return unknown.why
    return Candidate(workload, backend, config)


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
        entry.optional("error", number),
        entry.optional("gradient_error", number),
        entry.get("own", flag, False),
        entry.besides(*_CANDIDATE, *_SERIES),
    )


def _entries(fields: Fields, revisions: Mapping[str, int]) -> Iterator[tuple[str, Fields, int | None]]:
    """Each with the list that it belongs in, and the revision of its backend."""
    for section in _SECTIONS:
        for entry in fields.children(section, required=section == "series"):
            backend = entry.get("backend", _name)
            if backend.lower() in ("torch", *FUSED_BACKENDS) and backend not in ("torch", *revisions):
                raise entry.error("backend", f"{backend!r} is neither torch nor listed under revisions")
            yield section, entry, revisions.get(backend)
    for other in fields.children("other_revisions", required=False):
        yield other.get("list", text), other.child("entry"), other.optional("revision", whole)


def _outdated(backend: str, revision: int | None) -> str:
    """Why timings of this backend and revision say nothing of today's kernels. Empty if they do."""
    if backend == "torch":
        return ""
    if backend not in FUSED_BACKENDS:
        return f"unknown backend {backend[:40]!r}"
    today = backends.get(backend).revision
    return "" if revision == today else f"{backend} revision {revision} where this release has {today}"


def read_table(fields: Fields) -> Table:
    """Entries that this release cannot read, or that are of other kernels, go to ``aside``."""
    table = Table(read_gpu(fields), source=fields.source)
    table.extra = fields.besides("schema", "card", "versions", "revisions", *_SECTIONS, "other_revisions")
    versions, listed = fields.child("versions", required=False), fields.child("revisions")
    table.versions = {name: versions.get(name, str, "") for name in versions.values}
    revisions = {name: listed.get(name, whole) for name in listed.values}
    table.revisions = {name: one for name, one in revisions.items() if not _outdated(name, one)}
    unused: list[tuple[Candidate | str, Aside]] = []
    for section, entry, revision in _entries(fields, revisions):
        backend = entry.get("backend", _name)
        key = _read_candidate(entry, backend) if section in _SECTIONS else f"unknown list {section[:40]!r}"
        why = _outdated(backend, revision)
        if why or isinstance(key, str):
            unused.append((key, Aside(section, backend, revision, _line(entry.values), why or str(key))))
            continue
        if revision is not None:
            table.revisions[backend] = revision
        if section == "series":
            series = _read_series(entry)
            if table.series.setdefault(key, series) != series:
                raise entry.error("chain", "an earlier series gives other times for the same candidate")
        elif section == "failures":
            table.failures[key] = entry.get("reason", text)
        else:
            table.timed.add(key)
    renewed = {*table.series, *table.failures, *table.timed} if unused else set()
    table.aside = {entry._replace(why="") if key in renewed else entry for key, entry in unused}
    return table


def workload_fields(workload: Workload) -> dict[str, object]:
    if workload.is_chain:
        fields: dict[str, object] = {
            "chain": notation.chain_text(workload.chain),
            "mode": notation.mode_text(workload),
        }
    else:
        fields = {
            "block": block_notation.block_text(workload.graph),
            "mode": block_notation.mode_text(workload),
        }
    return {**fields, "training": True} if workload.training else fields


def _order(candidate: Candidate) -> tuple[object, ...]:
    workload, chain = candidate.workload, candidate.workload.graph
    texts = tuple(workload_fields(workload).values())[:2]
    return (
        not workload.is_chain,
        len(chain.layers) == 1,
        chain.widths,
        texts,
        workload.training,
        candidate[1:],
    )


def _line(entry: Mapping[str, object]) -> str:
    return json.dumps(entry, separators=(",", ":"))


def lines_of(table: Table, keys: Iterable[Candidate]) -> Iterator[tuple[str, Candidate, str]]:
    """The entries that these candidates have, each after the name of its list and its candidate."""
    for key in sorted(keys, key=_order):
        entry = workload_fields(key.workload) | {"backend": key.backend}
        if key.config:
            entry["setting"] = key.config
        if series := table.series.get(key):
            values = {
                name: value for name in _SERIES if (value := getattr(series, name)) or name == "host_us"
            }
            json.dumps(values, allow_nan=False)  # A NaN would spoil the whole file.
            yield "series", key, _line({**entry, **values, **series.extra})
        if key in table.failures:
            yield "failures", key, _line(entry | {"reason": table.failures[key]})
        if key in table.timed:
            yield "timed", key, _line(entry)


def dumps(table: Table, **more: list[dict[str, object]]) -> str:
    """Sorted, so that two runs on one GPU can be compared line by line. ``more`` adds further lists."""
    lists: dict[str, list[str]] = {section: [] for section in _SECTIONS}
    for section, _, line in lines_of(table, {*table.series, *table.failures, *table.timed}):
        lists[section].append(line)
    aside = sorted(table.aside, key=lambda entry: (entry.revision or 0, entry.section, entry.line))
    revisions = {one.backend: one.revision for one in aside if one.revision is not None} | table.revisions
    for one in aside:
        # Every release takes an entry of the three lists to be of the revision that the header gives.
        if one.section in _SECTIONS and one.revision == revisions.get(one.backend):
            lists[one.section].append(one.line)
        else:
            other = {"list": one.section, "revision": one.revision, "entry": json.loads(one.line)}
            lists.setdefault("other_revisions", []).append(_line(other))
    lists |= {name: list(map(_line, entries)) for name, entries in more.items()}
    parts = {
        "schema": json.dumps(VERSION),
        "card": json.dumps(asdict(table.gpu)),
        "versions": json.dumps(table.versions, sort_keys=True),
        "revisions": json.dumps(revisions, sort_keys=True),
        **{name: json.dumps(value) for name, value in table.extra.items()},
        **{name: "[\n  " + ",\n  ".join(lines) + "\n ]" if lines else "[]" for name, lines in lists.items()},
    }
    return "{\n" + ",\n".join(f" {json.dumps(name)}: {value}" for name, value in parts.items()) + "\n}\n"
