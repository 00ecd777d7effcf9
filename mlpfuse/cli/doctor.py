"""``mlpfuse doctor``: the state of this machine, with a remedy for each fault."""

from __future__ import annotations

import os
import platform
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
import typer

from mlpfuse import __version__, backends, private
from mlpfuse.autotune.benchmarker import summary
from mlpfuse.backends import machine
from mlpfuse.backends.check import verify
from mlpfuse.backends.device import Gpu, gpu_of, interpreting
from mlpfuse.capture import state
from mlpfuse.cli import terminal
from mlpfuse.cli.show import contents
from mlpfuse.cost import gpus, store
from mlpfuse.cost.table import TableError
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Workload
from mlpfuse.options import FUSED_BACKENDS

_PROBE = Workload.of(Chain.of((16, 32, 16), bias=False))

#: A topic, what was found, and whether that is a fault.
Finding = tuple[str, str, bool]


def _versions() -> str:
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    return f"mlpfuse {__version__}, Python {platform.python_version()}, torch {torch.__version__} ({cuda})"


def _why_no_gpu() -> str:
    if not torch.version.cuda:
        return "this build of PyTorch has no CUDA; install one that has, from https://pytorch.org"
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return (
            f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}; unset it, or check the driver"
        )
    return "check that `nvidia-smi` lists a GPU, with a driver new enough for this PyTorch"


def _backend(name: str, device: torch.device | None) -> Finding:
    """With a GPU, a small chain is compiled, run and checked."""
    backend = backends.get(name)
    if why := backend.missing():
        return name, f"unavailable: {why}", name == "triton" and device is not None
    if device is None:
        return name, f"{backend.version()}, installed; not tried, for lack of a GPU", False
    gpu = gpu_of(device)
    if why := backend.refusal(_PROBE, gpu):
        return name, f"{backend.version()}, unavailable: {why}", False
    try:
        with torch.cuda.device(device):
            errors = verify(
                backend, backend.prepare(_PROBE, device, backend.configs(_PROBE, gpu)[-1]), device
            )
    except Exception as error:
        remedy = machine.remedy(summary(error)) or "reinstall it for this PyTorch and GPU"
        return name, f"{backend.version()}, fails on a small chain ({summary(error)}); {remedy}", True
    return name, f"{backend.version()}, works (error {errors.output:.1e} on a small fp16 chain)", False


def _tables(attached: Collection[Gpu]) -> Iterator[Finding]:
    """The tables of the attached GPUs, and any other that has entries set aside."""
    tables = store.all_tables()
    for gpu in attached:
        if not any(gpus.same_gpu(table.gpu, gpu) for table in tables):
            advice = "each chain is timed at first use; or run `mlpfuse profile`"
            yield "Table", f"none for {gpu.name}, so {advice}", False
    for table in tables:
        if table.note:
            remedy = "`mlpfuse profile` measures today's kernels"
            yield "Table", f"{table.source} ({contents(table)}); {table.note}; {remedy}", False
        elif any(gpus.same_gpu(table.gpu, gpu) for gpu in attached):
            yield "Table", f"{table.source} ({contents(table)})", False
    yield "Known GPUs", ", ".join(dict.fromkeys(table.gpu.name for table in tables)) or "none", False


def _cache() -> Finding:
    folder = store.cache_folder()
    nearest = next((path for path in (folder, *folder.parents) if os.path.exists(path)), Path("."))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return "Cache", str(folder), False
    return "Cache", f"{folder} cannot be written; set MLPFUSE_CACHE to a folder that can", True


def findings() -> Iterator[Finding]:
    yield "Versions", _versions(), False
    if state.disabled():
        yield "Switch", "MLPFUSE_DISABLE is set, so nothing is fused; unset it", True
    if private.MISSING:
        yield "PyTorch", f"{private.MISSING}; upgrade mlpfuse, or use an earlier PyTorch", True
    devices = [
        torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())
    ]
    if not devices:
        yield "GPU", f"none, so models run unchanged: {_why_no_gpu()}", False
    elif interpreting():
        yield "Switch", "TRITON_INTERPRET is set, so kernels are interpreted, very slowly; unset it", True
    kinds = {gpu_of(device): device for device in reversed(devices)}
    for gpu, device in reversed(kinds.items()):
        places = ", ".join(str(one) for one in devices if gpu_of(one) == gpu)
        facts = "sm_{}{}".format(*gpu.capability) + f", {gpu.sm_count} SMs, {gpu.memory / 2**30:.0f} GiB"
        yield "GPU", f"{gpu.name} ({facts}) as {places}", False
        yield from (_backend(name, device) for name in FUSED_BACKENDS)
    if not devices:
        yield from (_backend(name, None) for name in FUSED_BACKENDS)
    try:
        yield from _tables(kinds)
    except TableError as error:
        yield "Table", f"{error}; mend the file, or remove it", True
    yield _cache()


def doctor() -> None:
    """Name the GPU, the versions, each backend's state and the table in use. Exits with 1 on a fault."""
    screen, faults = terminal.console(), 0
    for topic, text, fault in findings():
        screen.print(f"{topic:<11}{'FAULT: ' * fault}{text}")
        faults += fault
    if faults:
        raise typer.Exit(1)
