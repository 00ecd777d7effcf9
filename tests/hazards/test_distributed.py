"""DDP and FSDP2, on two gloo ranks over loopback and on one NCCL rank."""

import os
import subprocess
import sys
import time

import pytest

from tests.hazards.twins import ROOT


@pytest.mark.parametrize(("size", "device"), [(2, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)])
def test_ddp_and_fsdp_match_the_twin_and_stay_fused(tmp_path, size, device):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    if device == "cpu":
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    logs, ranks = [tmp_path / f"rank{rank}.log" for rank in range(size)], []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", "tests.hazards.ranks", rank, size, tmp_path / "store", device]
            with log.open("w") as out:
                ranks.append(
                    subprocess.Popen(map(str, command), cwd=ROOT, env=environment, stdout=out, stderr=out)
                )
        deadline = time.monotonic() + 240
        # A rank that fails would leave the other waiting for it.
        while {rank.poll() for rank in ranks} in ({None}, {None, 0}) and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
    output = "\n".join(log.read_text() for log in logs)
    assert [rank.wait() for rank in ranks] == [0] * size, output
    assert output.splitlines().count("done") == size
