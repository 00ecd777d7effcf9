import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hazards.twins import python
from tests.kernels.compile_for import SHARED_MEMORY, workloads_for

WITHOUT_MATMULS = ("pack", "split", "last", "reduce", "weight_sums", "column_sums")


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_kernels_compile_and_fit_each_gpus_shared_memory(arch, tmp_path):
    hidden = ("TRITON_INTERPRET", "TRITON_STORE_BINARY_ONLY")
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for", arch],
        env={name: value for name, value in os.environ.items() if name not in hidden}
        | {"TRITON_DISABLE_LINE_INFO": "1", "TRITON_CACHE_DIR": str(tmp_path)},  # A shared one may lack PTX.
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
