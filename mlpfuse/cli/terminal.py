"""What the commands that time things share: the choice of GPU, and a progress display."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterator

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from mlpfuse.autotune import workers
from mlpfuse.autotune.benchmarker import Benchmarker
from mlpfuse.autotune.planner import available
from mlpfuse.backends.device import gpu_of

_LOG_SECONDS = 15


def console() -> Console:
    """Names of GPUs and files are printed as they are, never read as markup."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def cuda_device(name: str) -> torch.device:
    match = re.fullmatch(r"cuda|(?:cuda:)?([0-9]{1,4})", name.strip().lower())
    if not match:
        raise ValueError(f"the device must be a CUDA GPU, such as cuda:0 or 0, not {name!r}")
    if not torch.cuda.is_available():
        raise ValueError("timing needs a CUDA GPU, and none is attached; `mlpfuse doctor` says more")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise ValueError(f"there is no GPU {index}: this machine has {count}, counted from 0")
    return torch.device("cuda", index)


def benchmarker_on(device: torch.device, names: tuple[str, ...]) -> Benchmarker:
    """With those of the backends that work here. The timing processes share half of the free memory."""
    usable, absent = available(names)
    for name, why in absent.items():
        console().print(f"Without {name}: {why}")
    if not usable:
        raise ValueError("no fused backend works here, so there is nothing to time")
    gpu = gpu_of(device)
    budget = torch.cuda.mem_get_info(device)[0] // (2 * workers.timer_count(gpu.memory))
    return Benchmarker(device, gpu, tuple(usable), budget)


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function to call for each item done. A log file gets a line now and then instead of a bar."""
    screen, started = console(), time.monotonic()
    columns = (
        MofNCompleteColumn(),
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task, done, logged = bar.add_task("starting", total=total), 0, started

        def advance(item: str) -> None:
            nonlocal done, logged
            done += 1
            bar.update(task, completed=min(done, total), description=item[:60])
            if not screen.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                screen.print(f"{min(done, total)}/{total} after {logged - started:.0f} s")

        yield advance
