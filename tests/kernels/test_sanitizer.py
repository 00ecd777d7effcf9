import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.odd_shapes import BLOCKS, CASES, FUSED_GRIDS, GRIDS, HOPPER_BLOCKS, HOPPER_CASES


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_no_bad_access_or_race_on_odd_shapes(tool):
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "5"]
    if tool == "memcheck":  # cuda-bindings probes the driver for calls that it may lack.
        sanitizer += ["--report-api-errors", "no"]
    ours = [
        "--kernel-name",
        "regex=^(chain|pack|reduce|recompute|pair_input|pair_weights|saved_weights|block|products)_kernel$",
        "--kernel-name",
        "regex=^(split|layer|layer_sums|last_vjp|grid)_kernel$",
        "--kernel-name",
        "regex=^hopper_",
    ]
    # Under racecheck, cuBLAS faults in the fp16 reference of a grid's layers, which memcheck finds clean.
    grid_dtype = "float16" if tool == "memcheck" else "float32"
    done = subprocess.run(
        [*sanitizer, *ours, sys.executable, "-m", "tests.kernels.odd_shapes", grid_dtype],
        # Torch's allocator would hide an overrun inside its own large blocks.
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-1000:]
    once = BLOCKS + HOPPER_BLOCKS + GRIDS + FUSED_GRIDS
    assert f"finite results: {2 * len(CASES + HOPPER_CASES) + len(once)}" in done.stdout
