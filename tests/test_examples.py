"""Each example runs to its end on the CPU, on tiny sizes, and its figures make sense."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.shortcuts import interpreting

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, out, *arguments, **environment):
    path = os.pathsep.join([str(EXAMPLES.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": path,
        **environment,
    }
    launcher = ["-m", "tests.shortcuts"] if interpreting() else []
    command = [sys.executable, *launcher, EXAMPLES / f"{name}.py", "--out", out, *arguments]
    done = subprocess.run(command, cwd=out, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((out / f"{name}.json").read_text()), done.stdout


def test_quickstart(tmp_path):
    figures, text = run("quickstart", tmp_path)
    assert "Predicted" in text and figures["predicted"]["chains"][0]["speedup"] > 1
    assert figures["backend"] == "triton"
    assert figures["errors"]["mlpfuse"] <= 2 * figures["errors"]["torch"]


def test_transformer_offline(tmp_path):
    pytest.importorskip("transformers")
    figures, _ = run("transformer", tmp_path, "--batch", "4", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    bert, (wide,) = figures["bert"], figures["gpt2"]["plan"]["chains"]
    assert "random weights" in bert["weights"] and bert["ran"].count("triton") == 2
    assert bert["errors"]["mlpfuse"] <= 2 * bert["errors"]["eager"]
    assert wide["backend"] == "torch" and wide["reason"]


def test_transformer_in_training(tmp_path):
    pytest.importorskip("transformers")
    figures, _ = run("transformer", tmp_path, "--train", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert figures["training"]["ran"].count("triton") == 2 and figures["training"]["difference"] < 1e-5


def test_fit_image(tmp_path):
    figures, _ = run("fit_image", tmp_path, "--size", "8", "--steps", "3")
    eager, fused = figures["results"]["eager"], figures["results"]["mlpfuse"]
    assert fused["backend"] == "triton" and fused["mean_psnr"] > fused["curves"][0][0][1]
    assert fused["mean_psnr"] == pytest.approx(eager["mean_psnr"], abs=0.2)
    assert figures["reloaded_psnr"] == pytest.approx(fused["psnr"][-1], abs=0.05)
    assert all((tmp_path / f"fit_image{part}.png").stat().st_size for part in ("", "_eager", "_mlpfuse"))


def test_fit_image_with_a_hash_grid(tmp_path):
    figures, _ = run("fit_image", tmp_path, "--hash-grid", "--steps", "40")
    (ours,) = figures["results"].values()
    assert ours["mean_psnr"] > 20 and figures["reloaded_psnr"] == ours["psnr"][-1]


def test_tcnn_speed(tmp_path):
    figures, text = run("tcnn_speed", tmp_path)
    assert len(figures["lines"]) == 8 and all(line["us"]["mlpfuse"] > 0 for line in figures["lines"])
    assert "Leaving out tinycudann" in text


def test_siren(tmp_path):
    figures, text = run("siren", tmp_path, "--steps", "3")
    assert figures["results"]["mlpfuse"]["ran"] == ["triton"] and not figures["results"]["eager"]["ran"]
    assert abs(figures["gap"]) < 1e-3 and "is within 0.1 dB" in text


def test_pinn(tmp_path):
    """Without a GPU both run the original layers, so this tests the script and the equation."""
    figures, _ = run("pinn", tmp_path)
    eager, optimized = figures["results"].values()
    assert figures["backend"] == "torch" and optimized["errors"] == eager["errors"]
    assert eager["mean_error"] < 0.5 * eager["curves"][0][0][1]
    assert (tmp_path / "pinn.png").stat().st_size


def test_near_minimum(tmp_path):
    (line,) = run("near_minimum", tmp_path)[0]["lines"]
    assert line["ran"] == ["triton"] and 0 < line["errors"]["mlpfuse"][0] <= 2 * line["errors"]["eager"][0]


def test_crossover(tmp_path):
    figures, _ = run("crossover", tmp_path)
    assert [point["ran"] for point in figures["points"] if point["name"] == "mlpfuse"] == [["triton"]] * 4
    assert (tmp_path / "crossover.png").stat().st_size


def test_blocks(tmp_path):
    (line,) = run("blocks", tmp_path)[0]["lines"]
    assert line["ran"] == "triton block + concat + LayerNorm + residual"
    assert line["errors"]["mlpfuse"] <= 2 * line["errors"]["eager"]


def test_distributed(tmp_path):
    # What torchrun sets for a single rank. Two ranks are tested with the hazards.
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    figures, _ = run("distributed", tmp_path, GLOO_SOCKET_IFNAME="lo", **rank)
    for result in (figures["ddp"], figures["fsdp"]):
        assert result["backend"] == "triton"
        assert result["mlpfuse"]["loss"] == pytest.approx(result["eager"]["loss"], rel=1e-4)
