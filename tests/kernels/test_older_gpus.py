"""The code for Ampere and Ada gives the right numbers. A newer GPU runs its PTX through the driver's JIT."""

from dataclasses import replace

import pytest

from mlpfuse.autotune.block_shapes import encoder_layer, gated
from mlpfuse.backends import check
from mlpfuse.backends.device import gpu_of
from mlpfuse.backends.triton import backend, launch
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Workload
from tests.kernels.compile_for import SHARED_MEMORY

CASES = [
    ("80", Chain.of([32, 64, 64, 3]), "fp16-autocast", "resident+recompute"),
    ("80", Chain.of([63, 128, 128, 5], "elu"), "tf32", "streamed+saved"),
    ("80", Chain.of([24, 80, 72, 7], "tanh"), "fp32", "streamed-64+saved"),
    ("80", Chain.of([39, 256, 3], "sin"), "fp32", "layered"),
    ("80", encoder_layer(64, 256, rate=0.25), "bf16-autocast", "block"),
    ("86", Chain.of([64, 256, 64], "gelu"), "bf16", "streamed+pair"),
    ("89", gated(64, 344), "fp16", "block-64"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("arch", "graph", "mode", "config"), CASES)
def test_a_step_meets_the_contract(arch, graph, mode, config, device, monkeypatch, tmp_path):
    older = replace(gpu_of(device), capability=divmod(int(arch), 10), shared_memory=SHARED_MEMORY[arch])
    if gpu_of(device).capability < older.capability:
        pytest.skip("the GPU is older than the code")
    compile_for, loaded = launch.Build.compile, []

    def as_ptx(build, gpu):
        binary = compile_for(build, gpu)
        binary.kernel = binary.asm["ptx"].encode() + b"\0"
        loaded.append(binary.asm["ptx"])
        return binary

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))  # A shared one may lack PTX.
    monkeypatch.delenv("TRITON_STORE_BINARY_ONLY", raising=False)
    monkeypatch.setattr(launch.Build, "compile", as_ptx)
    for module in (backend, launch):
        monkeypatch.setattr(module, "gpu_of", lambda device: older)
    workload = Workload.of(graph, mode, training=True)
    runner = backend.BACKEND.prepare(workload, device, config)
    check.enforce(backend.BACKEND, workload, check.errors(runner, device, 20_001))
    assert all(f".target sm_{arch}" in ptx for ptx in loaded) and any("mma.sync" in ptx for ptx in loaded)
