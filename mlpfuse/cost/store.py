"""Where tables are kept: the search order, the user's cache, and safe writing."""

from __future__ import annotations

import contextlib
import functools
import importlib.resources
import os
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mlpfuse import backends
from mlpfuse.backends import machine
from mlpfuse.backends.device import Gpu
from mlpfuse.cost import gpus, schema
from mlpfuse.cost.fields import Fields
from mlpfuse.cost.search_space import SearchSpace
from mlpfuse.cost.table import Aside, Candidate, Table, TableError
from mlpfuse.warn import warn_once

LOCK_SECONDS = 30

_Wanted = Callable[[Gpu], bool]


def cache_folder() -> Path:
    if folder := os.environ.get("MLPFUSE_CACHE"):
        return Path(os.path.expanduser(folder))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "mlpfuse"


def cache_file(gpu: Gpu) -> Path:
    return cache_folder() / gpus.file_name(gpu)


def shipped_folder() -> Path:
    try:
        return Path(str(importlib.resources.files("mlpfuse.profiles")))
    except ModuleNotFoundError:  # A checkout that is on the path but not installed.
        return Path(__file__).parents[2] / "profiles"


def _tables_in(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.glob("*.json") if not path.name.startswith("."))
    except OSError:
        return []


def _named_files() -> list[Path]:
    """Those of ``MLPFUSE_PROFILES``: files and folders, separated as in ``PATH``."""
    files = []
    for entry in filter(None, os.environ.get("MLPFUSE_PROFILES", "").split(os.pathsep)):
        path = Path(os.path.expanduser(entry))
        if not os.path.exists(path):
            raise TableError(f"{path}: no such file or folder, named by MLPFUSE_PROFILES")
        files += _tables_in(path) if path.is_dir() else [path]
    return files


def read_document(path: Path) -> Fields:
    try:
        with path.open("rb") as file:
            return schema.document(file.read(schema.MAX_BYTES + 1), str(path))
    except OSError as error:
        raise schema.Unavailable(f"{path}: cannot be read: {error.strerror}") from None


def read(path: Path) -> Table:
    return schema.read_table(read_document(path))


def _read_if(path: Path, wanted: _Wanted) -> Table | None:
    fields = read_document(path)
    return schema.read_table(fields) if wanted(schema.read_gpu(fields)) else None


def _read_or_remove(path: Path, wanted: _Wanted) -> Table | None:
    """For a file of the cache. A damaged one is renamed, so that it is built again."""
    try:
        return _read_if(path, wanted) if os.path.exists(path) else None
    except schema.Unavailable:
        raise
    except TableError as error:
        renamed = path.with_name(f"{path.name}.damaged")
        with contextlib.suppress(OSError):
            os.replace(path, renamed)
        fate = "ignored" if os.path.exists(path) else f"set aside as {renamed.name}, and will be rebuilt"
        warn_once(path, f"a damaged cached table was {fate}: {error}")
        return None


def _read_cached(path: Path, wanted: _Wanted) -> Table | None:
    """Without what failed for the machine's sake, which may have been mended since."""
    try:
        table = _read_or_remove(path, wanted)
    except schema.Unavailable as error:
        warn_once(path, f"ignoring a cached table: {error}")
        return None
    if table:
        for key in [key for key, why in table.failures.items() if machine.remedy(why)]:
            del table.failures[key]
            table.timed = {one for one in table.timed if one.backend != key.backend}
    return table


def _is_offered(way: Candidate, gpu: Gpu) -> bool:
    space = SearchSpace(way.workload, gpu, {way.backend: backends.get(way.backend)})
    return any(one.config == way.config for one in space.candidates(0, space.depth))


def _vetted(table: Table) -> Table:
    """Sets aside each config that its backend offers for none of the workloads that it was timed on."""
    by_config: dict[tuple[str, str], list[Candidate]] = {}
    for key in (*table.series, *table.failures):
        if key.backend != "torch":
            by_config.setdefault((key.backend, key.config), []).append(key)
    unknown: dict[Candidate, str] = {}
    for (backend, config), keys in by_config.items():
        if not any(_is_offered(key, table.gpu) for key in keys):
            unknown |= dict.fromkeys(keys, f"unknown {backend} config {config[:40]!r}")
    if not unknown:
        return table
    # A chain that was timed with no other config is to be timed again.
    served = {key._replace(config="") for keys in by_config.values() for key in keys if key not in unknown}
    marks = {key._replace(config=""): why for key, why in unknown.items()}
    unknown |= {key: why for key, why in marks.items() if key not in served}
    for section, key, line in list(schema.lines_of(table, unknown)):
        table.aside.add(Aside(section, key.backend, table.revisions[key.backend], line, unknown[key]))
        table.series.pop(key, None)
        table.failures.pop(key, None)
        table.timed.discard(key)
    return table


def _search(wanted: _Wanted, cached: list[Path]) -> list[Table]:
    found = [_read_if(path, wanted) for path in _named_files()]
    found += [_read_cached(path, wanted) for path in cached]
    found += [_read_if(path, wanted) for path in _tables_in(shipped_folder())]
    return [_vetted(table) for table in found if table]


def all_tables(wanted: _Wanted = lambda _: True) -> list[Table]:
    """Those of every GPU that is wanted, in search order."""
    return _search(wanted, _tables_in(cache_folder()))


def tables_for(gpu: Gpu) -> list[Table]:
    """Every table of exactly this GPU, in search order."""
    return _search(functools.partial(gpus.same_gpu, gpu), [cache_file(gpu)])


def _as_profiled(table: Table) -> Table:
    """Without what runs of models have added to the cache."""
    if Path(table.source).parent != cache_folder():
        return table
    series = {key: one for key, one in table.series.items() if not one.own}
    return replace(table, series=series, failures={}, timed=set())


def cached_table(gpu: Gpu) -> Table | None:
    table = _read_cached(cache_file(gpu), functools.partial(gpus.same_gpu, gpu))
    return table and _vetted(table)


def combine(gpu: Gpu, tables: list[Table], *, steady: bool = False) -> Table:
    """One table, in which earlier tables win. A ``steady`` one is the same whatever has run before."""
    combined = Table(gpu, source=", ".join(table.source for table in tables))
    for table in reversed(tables):
        combined.update(_as_profiled(table) if steady else table)
    return combined


def is_path(profile: str) -> bool:
    return profile.lower().endswith(".json") or os.sep in profile or os.path.isfile(profile)


def resolve(profile: str, *, steady: bool = False) -> Table:
    """The table at a path, or all that is known of one GPU that has this name."""
    if is_path(profile):
        return _vetted(read(Path(os.path.expanduser(profile))))
    tables = all_tables(lambda gpu: gpus.is_named(gpu.name, profile))
    if not tables:
        seen = ", ".join(dict.fromkeys(table.gpu.name for table in all_tables()))
        known = f"there are tables for {seen}" if seen else "none was found at all"
        raise TableError(f"no cost table for the GPU {profile!r}: {known}; `mlpfuse profile` measures one")
    # A sibling's table in the cache, such as an H100 PCIe's, must not take the name from a shipped one.
    gpu = min(tables, key=lambda table: Path(table.source).parent == cache_folder()).gpu
    return combine(gpu, [table for table in tables if gpus.same_gpu(table.gpu, gpu)], steady=steady)


def write_text(path: Path, text: str) -> None:
    """Readers see the old file or the new one, also after a kill."""
    if len(text) > schema.MAX_BYTES:
        raise TableError(
            f"{path}: would be larger than the {schema.MAX_BYTES >> 20} MiB that a table may have"
        )
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def existing(path: Path, gpu: Gpu) -> Table:
    """What ``path`` holds already. Outside the cache, anything but this GPU's table is an error."""
    if path == cache_file(gpu):
        return _read_or_remove(path, functools.partial(gpus.same_gpu, gpu)) or Table(gpu)
    if not os.path.exists(path):
        return Table(gpu)
    table = read(path)
    require_gpu(table, gpu)
    return table


def require_gpu(table: Table, gpu: Gpu) -> None:
    if not gpus.same_gpu(table.gpu, gpu):
        a, b = (f"{one.name} ({one.sm_count} SMs, {one.memory / 2**30:.0f} GiB)" for one in (table.gpu, gpu))
        raise TableError(f"{table.source}: GPU: measured on {a}, and this GPU is {b}")


def add(path: Path, news: Table) -> None:
    """Merge entries into a file, under a lock, so that processes that write at once lose nothing."""
    from filelock import FileLock  # Slow to import, and most runs write nothing.

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock"), timeout=LOCK_SECONDS):
        table = existing(path, news.gpu)
        table.update(news)
        write_text(path, schema.dumps(table))


def remember(news: Table) -> None:
    """Add to the user's cache. Where that cannot be done the results last for this process only."""
    path = cache_file(news.gpu)
    try:
        add(path, news)
    except (OSError, TableError, NotImplementedError) as error:  # The last: a file system with no locks.
        warn_once(
            path, f"timings cannot be kept ({error}); set MLPFUSE_CACHE to a folder that can be written"
        )
