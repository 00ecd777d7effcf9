"""tinycudann's FullyFusedMLP, run on the model's own weights."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
from types import ModuleType
from typing import Any

import torch

from mlpfuse.backends.device import Gpu, gpu_of, on_device
from mlpfuse.backends.tcnn.packing import HIDDEN, Shape, chain_refusal, pad16
from mlpfuse.backends.tcnn.runner import GRANULARITY, LOCK, TcnnRunner
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import PLAIN, Layout, Workload

INSTALL = "https://github.com/NVlabs/tiny-cuda-nn#pytorch-extension"
MAX_OUTPUTS = 4096
MAX_JIT_ENDS = 128  # JIT keeps a whole row of input or output in each thread's registers.


@functools.cache
def _library() -> ModuleType | str:
    """tinycudann, or why it cannot be used."""
    try:
        library = importlib.import_module("tinycudann")
        library.Network  # noqa: B018 (a leftover folder imports as an empty package)
    except Exception as error:  # It raises OSError without a GPU, and a stale build can raise anything.
        if isinstance(error, ModuleNotFoundError) and error.name == "tinycudann":
            return f"tinycudann is not installed; see {INSTALL}"
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        return f"tinycudann fails to import ({cause}); rebuild it for this GPU and PyTorch, see {INSTALL}"
    return library


@functools.lru_cache(maxsize=256)
def _native(library: ModuleType, shape: Shape, device: torch.device, jit: bool) -> Any:
    """The native module alone: its Python wrapper owns parameters and a fixed loss scale."""
    config = {
        "otype": "FullyFusedMLP",
        "activation": HIDDEN[shape.activation][0],
        "output_activation": "None",
        "n_neurons": shape.width,
        "n_hidden_layers": shape.hidden_layers,
    }
    native = library.Network(shape.n_in, shape.n_out, config).native_tcnn_module
    built = native.hyperparams()["network"]["otype"]
    if built != "FullyFusedMLP":
        raise RuntimeError(
            f"this build of tinycudann has only {built}; rebuild it in fp16 for sm_75 or newer"
        )
    if jit:
        if not getattr(library, "supports_jit_fusion", bool)():
            raise RuntimeError("this build of tinycudann has no JIT")
        native.jit_fusion = True
    return native


class TcnnBackend:
    name = "tcnn"
    revision = 1
    runs_blocks = False
    runs_derivatives = False

    def missing(self) -> str | None:
        library = _library()
        return library if isinstance(library, str) else None

    def version(self) -> str | None:
        if self.missing():
            return None
        try:
            return importlib.metadata.version("tinycudann")
        except importlib.metadata.PackageNotFoundError:
            return "unknown"

    def refusal(self, workload: Workload, gpu: Gpu) -> str | None:
        if gpu.capability < (7, 5):
            return "tinycudann's FullyFusedMLP needs compute capability 7.5 or newer"
        if workload.precision != "fp16":
            return f'tinycudann computes in fp16, not {workload.precision}; precision="fp16" allows that'
        if reason := chain_refusal(workload.chain):
            return reason
        shape = Shape.of(workload.chain)
        if shape.shared_memory > gpu.shared_memory:
            return (
                f"tinycudann cannot hold a first layer of {workload.chain.widths[0]} inputs in shared memory"
            )
        if shape.n_out > MAX_OUTPUTS:
            return f"tinycudann is used for at most {MAX_OUTPUTS} outputs, not {shape.n_out}"
        return None

    def configs(self, workload: Workload, gpu: Gpu) -> tuple[str, ...]:
        shape = Shape.of(workload.chain)
        if max(pad16(shape.n_in), shape.n_out) > MAX_JIT_ENDS:
            return ("nojit",)
        if not workload.training:
            return ("jit", "nojit")
        # JIT takes a derivative at the activation's output, which is right only where the sign decides it.
        return ("nojit", "jit") if shape.activation in ("relu", "leaky_relu") else ("nojit",)

    def padded_widths(self, workload: Workload) -> tuple[int, ...]:
        return Shape.of(workload.chain).padded_widths

    def error_limit(self, workload: Workload, torch_error: float, *, gradient: bool) -> float:
        """Wider than the other backends' limit, since its sums are fp16 too."""
        return 4 * torch_error + (2e-2 if gradient else 2e-3)

    def precompile(self, workload: Workload, gpu: Gpu, config: str, layout: Layout = PLAIN) -> None:
        """Nothing can be done ahead: JIT compiles at the first launch, on the GPU."""

    def prepare(
        self, workload: Workload, device: torch.device, config: str, layout: Layout = PLAIN
    ) -> TcnnRunner:
        library, gpu = _library(), gpu_of(device)
        if isinstance(library, str):
            raise RuntimeError(library)
        if reason := self.refusal(workload, gpu):
            raise ValueError(reason)
        if config not in (configs := self.configs(workload, gpu)):
            raise ValueError(f"tinycudann runs this chain with {' or '.join(configs)}, not {config!r}")
        shape, jit = Shape.of(workload.chain), config == "jit"
        with LOCK, on_device(device):
            device = torch.empty(0, device=device).device  # With its index, as JIT loads code for one GPU.
            native, plain = _native(library, shape, device, jit), _native(library, shape, device, False)
            runner = TcnnRunner(workload, device, layout, native, plain)
            _launch_once(runner, device, layout)
            if jit and not native.jit_fusion:
                raise RuntimeError("tinycudann's JIT failed to compile this network")
        return runner


def _launch_once(runner: TcnnRunner, device: torch.device, layout: Layout) -> None:
    """Make JIT compile, and any failure show, before the user's call."""
    workload = runner.workload
    x = torch.zeros(GRANULARITY, workload.chain.widths[0], dtype=DTYPES[workload.input_dtype], device=device)
    params = [x.new_zeros(shape, dtype=DTYPES[workload.param_dtype]) for shape in workload.chain.param_shapes]
    outputs, saved = runner.forward([x, *params])
    if workload.training and any(layout.needs_grad or (True,)):
        runner.backward(outputs, [x], saved)


BACKEND = TcnnBackend()
