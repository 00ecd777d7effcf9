import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from mlpfuse.autotune.block_shapes import gated
from mlpfuse.backends.device import INTERPRETER
from mlpfuse.backends.triton import launch
from mlpfuse.backends.triton.backend import BACKEND as TRITON
from mlpfuse.backends.triton.backend import builds_of
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Workload
from tests.hazards.twins import python
from tests.kernels.compile_for import SHARED_MEMORY, workloads_for

WITHOUT_MATMULS = ("pack", "split", "last", "reduce", "weight_sums", "column_sums")


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_kernels_compile_and_fit_each_gpus_shared_memory(arch, tmp_path):
    hidden = ("TRITON_INTERPRET", "TRITON_STORE_BINARY_ONLY")
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for", arch],
        env={name: value for name, value in os.environ.items() if name not in hidden}
        | {"TRITON_DISABLE_LINE_INFO": "1", "DISABLE_PTXAS_OPT": "1"}
        | {"TRITON_CACHE_DIR": str(tmp_path)},  # A shared one may lack PTX.
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    results = json.loads(done.stdout)
    assert set(results) == set(workloads_for(arch))
    for name, kernels in results.items():
        assert kernels, f"no config of {name} fits"
        for role, (shared, on_tensor_cores) in kernels.items():
            assert shared <= SHARED_MEMORY[arch]
            assert on_tensor_cores == (role.split()[0] not in WITHOUT_MATMULS)


def test_cache_keys_do_not_depend_on_which_kernel_comes_first():
    source = """
        import sys
        from mlpfuse.backends.triton import launch
        from mlpfuse.backends.triton.chain import builds
        from mlpfuse.backends.triton.graph import builds as block_builds

        found = sorted({**vars(builds), **vars(block_builds)}.items())[:: int(sys.argv[1])]
        print(sorted(launch.steady_key(one, set()) for name, one in found if name.endswith("_kernel")))
    """
    forward, backward = (python(source, step, TRITON_INTERPRET="0") for step in (1, -1))
    assert forward == backward and forward.count(",") > 5


@pytest.mark.parametrize("training", [False, True])
def test_off_hopper_wide_fp32_chains_get_only_small_tiles(training):
    workload = Workload.of(Chain.of([64, 128, 128, 16]), "fp32", training=training)
    ampere = replace(INTERPRETER, capability=(8, 0), shared_memory=SHARED_MEMORY["80"])
    assert {name.partition("+")[0] for name in TRITON.configs(workload, ampere)} <= {"streamed-64", "layered"}
    assert "streamed" in {name.partition("+")[0] for name in TRITON.configs(workload, INTERPRETER)}


@pytest.mark.parametrize(
    ("arch", "graph", "configs"),
    [
        ("80", gated(128, 344), ("block-64",)),
        ("80", Chain.of([64, 256, 256, 16]), ("layered",)),
        ("86", Chain.of([64, 256, 256, 16]), ("layered",)),
        ("120", gated(256, 256), ()),
        ("100", gated(128, 344), ()),
        ("100", Chain.of([128, 512, 128]), ()),
    ],
)
def test_what_would_not_fit_in_fp32_is_never_compiled(arch, graph, configs):
    gpu = replace(INTERPRETER, capability=divmod(int(arch), 10), shared_memory=SHARED_MEMORY[arch])
    workload = Workload.of(graph, "fp32", training=True)
    assert TRITON.configs(workload, gpu) == configs
    assert TRITON.refusal(workload, gpu) is None if configs else "TF32" in TRITON.refusal(workload, gpu)


@pytest.mark.parametrize(
    ("widths", "mode", "config"),
    [([128, 512, 128], "bf16", "pair"), ([64, 256, 256, 16], "tf32", "streamed+")],
)
def test_what_needs_hoppers_shared_memory_is_not_offered_on_an_a100(widths, mode, config):
    workload = Workload.of(Chain.of(widths), mode, training=True)
    ampere = replace(INTERPRETER, capability=(8, 0), shared_memory=SHARED_MEMORY["80"])
    here, there = (" ".join(TRITON.configs(workload, gpu)) for gpu in (INTERPRETER, ampere))
    assert config in here and config not in there and there


@pytest.mark.parametrize(
    ("graph", "config"), [(Chain.of([32, 64, 3]), "resident+recompute"), (gated(16, 32), "block-recompute")]
)
def test_with_tensor_memory_recomputing_is_not_pipelined(graph, config):
    """Triton 3.6 would print a failed assertion and the whole kernel."""
    workload, blackwell = Workload.of(graph, "bf16", training=True), replace(INTERPRETER, capability=(10, 0))
    there, here = (builds_of(workload, gpu, config) for gpu in (blackwell, INTERPRETER))
    role = "both" if workload.is_chain else "backward"
    assert there[role].stages == 1 < here[role].stages


def test_a_kernel_that_needs_too_much_tensor_memory_does_not_fit(monkeypatch):
    monkeypatch.setattr(launch, "steady_key", Mock())
    monkeypatch.setattr(launch, "ASTSource", Mock())
    monkeypatch.setattr(launch.triton, "compile", lambda *_: Mock(metadata=Mock(shared=0, tmem_size=736)))
    (build,) = builds_of(Workload.of(Chain.of([64, 256, 256, 16])), INTERPRETER, "resident").values()
    with pytest.raises(launch.DoesNotFit, match="736 columns"):
        build.compile(replace(INTERPRETER, capability=(10, 0)))
