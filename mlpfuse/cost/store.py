"""Where tables are kept: the search order, the user's cache, and safe writing."""

from __future__ import annotations

import contextlib
import functools
import importlib.resources
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from mlpfuse import backends
from mlpfuse.backends.device import Gpu
from mlpfuse.cost import gpus, schema
from mlpfuse.cost.table import Table, TableError
from mlpfuse.options import FUSED_BACKENDS
from mlpfuse.warn import warn_once

LOCK_SECONDS = 30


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


def read_document(path: Path) -> schema.Fields:
    with path.open("rb") as file:
        return schema.document(file.read(schema.MAX_BYTES + 1), str(path))


def _read_if(path: Path, wanted: Callable[[Gpu], bool]) -> Table | None:
    fields = read_document(path)
    return schema.read_table(fields) if wanted(schema.read_gpu(fields)) else None


def _read_named(path: Path, wanted: Callable[[Gpu], bool]) -> Table | None:
    try:
        return _read_if(path, wanted)
    except OSError as error:
        raise TableError(f"{path}: cannot be read: {error.strerror}") from None


def read(path: Path) -> Table:
    """The table in a file, as it is."""
    table = _read_named(path, lambda _: True)
    assert table is not None
    return table


def _read_cached(path: Path, wanted: Callable[[Gpu], bool]) -> Table | None:
    """A damaged file is set aside, so that it is built again."""
    try:
        return _read_if(path, wanted)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (schema.NewerSchema, OSError) as error:
        warn_once(path, f"ignoring a cached table: {error}")
    except TableError as error:
        aside = path.with_name(f"{path.name}.damaged")
        with contextlib.suppress(OSError):
            os.replace(path, aside)
        fate = "ignored" if os.path.exists(path) else f"set aside as {aside.name}, and will be rebuilt"
        warn_once(path, f"a damaged cached table was {fate}: {error}")
    return None


def current_revisions(table: Table) -> dict[str, int]:
    return {name: backends.get(name).revision for name in table.revisions if name in FUSED_BACKENDS}


def require_fresh(table: Table) -> Table:
    revisions = current_revisions(table)
    for name in table.stale(revisions):
        raise TableError(
            f"{table.source}: revisions.{name}: measured on revision {table.revisions[name]} of the backend, "
            f"and this release has {revisions[name]}; run `mlpfuse profile` again"
        )
    return table


def _search(wanted: Callable[[Gpu], bool], cached: list[Path]) -> Iterator[Table]:
    for path in _named_files():
        if table := _read_named(path, wanted):
            yield require_fresh(table)
    for reader, paths in (_read_cached, cached), (_read_named, _tables_in(shipped_folder())):
        yield from filter(None, (reader(path, wanted) for path in paths))


def tables_for(gpu: Gpu) -> list[Table]:
    """Every table of exactly this GPU, in search order. Their entries may be stale."""
    return list(_search(functools.partial(gpus.same_gpu, gpu), [cache_file(gpu)]))


def known_gpus() -> list[Gpu]:
    """Those that have a table anywhere."""
    seen: list[Gpu] = []

    def note(gpu: Gpu) -> bool:
        seen.append(gpu)
        return False  # Only the header is needed.

    list(_search(note, _tables_in(cache_folder())))
    return seen


def cached_table(gpu: Gpu) -> Table | None:
    return _read_cached(cache_file(gpu), functools.partial(gpus.same_gpu, gpu))


def combine(gpu: Gpu, tables: list[Table]) -> Table:
    """One table without stale entries, in which earlier tables win."""
    combined = Table(gpu, source=", ".join(table.source for table in tables))
    for table in reversed(tables):
        table.drop(table.stale(current_revisions(table)))
        combined.update(table)
    return combined


def is_path(profile: str) -> bool:
    return profile.lower().endswith(".json") or os.sep in profile or os.path.isfile(profile)


def resolve(profile: str) -> Table:
    """The table at a path, or all that is known of the first GPU that has this name."""
    if is_path(profile):
        return require_fresh(read(Path(os.path.expanduser(profile))))
    tables = list(_search(lambda gpu: gpus.is_named(gpu.name, profile), _tables_in(cache_folder())))
    if not tables:
        seen = [gpu.name for gpu in known_gpus()]
        known = f"there are tables for {', '.join(dict.fromkeys(seen))}" if seen else "none was found at all"
        raise TableError(f"no cost table for the GPU {profile!r}: {known}; `mlpfuse profile` measures one")
    gpu = tables[0].gpu
    return combine(gpu, [table for table in tables if gpus.same_gpu(table.gpu, gpu)])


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
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            try:
                read_document(path)
            except schema.NewerSchema:
                raise
            except TableError:
                pass  # It is set aside next.
        return cached_table(gpu) or Table(gpu)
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
