import json

import pytest
import torch
from typer.testing import CliRunner

from mlpfuse.cli import build_app
from mlpfuse.cli.bench import measure
from mlpfuse.cli.bench.cases import CASES, MODULES, Job


def bench(line):
    return CliRunner().invoke(build_app(), ["bench", *line.split()])


@pytest.fixture
def small(device, monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "ROUNDS", 1)
    monkeypatch.setattr(measure, "LEAST_STEPS", 1)
    return f"--widths 8-16-4 --rows 24 --force --backends triton --device {device} --json {tmp_path}/out.json"


def test_every_figure_is_reported(small, tmp_path):
    result = bench(f"{small} --activation tanh --mode fp16,train --peers eager --workers 1")
    assert result.exit_code == 0, result.output
    assert "fp16, 24 rows" in result.stdout and "triton" in result.stdout
    lines = json.loads((tmp_path / "out.json").read_text())["lines"]
    assert [line["mode"] for line in lines] == ["fp16", "train"]
    for line in lines:
        own, eager = line["results"]["mlpfuse"], line["results"]["eager"]
        assert line["chains"][0]["backend"] == "triton"
        assert line["speedup_eager"] == line["speedup_best_peer"] == eager["us"] / own["us"]
        assert line["over_floor"] == own["us"] / line["floor_us"] > 1
        assert 0 < own["error"] <= 2 * eager["error"] < 5e-3
    assert 0 < own["gradient_error"] < 5e-3
    assert line["speedup_eager_one_thread"] == eager["us_one_thread"] / own["us_one_thread"]
    assert result.stdout.count("one thread") == 1


def test_a_failing_peer_does_not_stop_the_rest(small, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: 1 / 0)
    result = bench(f"{small} --mode fp32")
    assert (
        result.exit_code == 0
        and "compile failed on 8-16-4, fp32, 24 rows: ZeroDivisionError" in result.stdout
    )


def test_worker_processes(small, tmp_path):
    result = bench(f"{small} --mode fp16,fp32 --peers eager --workers 2")
    assert result.exit_code == 0, result.output
    lines = json.loads((tmp_path / "out.json").read_text())["lines"]
    assert [line["chains"][0]["backend"] for line in lines] == ["triton", "triton"]


@pytest.mark.parametrize(("case", "floor"), [("field", 24.5), ("wide256", 398.3), ("ffn128", 344.5)])
def test_the_floor_is_the_larger_of_two_times(case, floor):
    job = Job(case, *CASES[case], bias=True, mode="fp16", rows=1 << 20)
    assert job.floor_us({"bytes_per_s": 3e12, "fp16_flops": 798e12}) == pytest.approx(floor, abs=0.1)


@pytest.mark.parametrize("activation", MODULES)
def test_each_model_is_the_chain_that_it_names(activation):
    from mlpfuse.ir.reference import run_chain

    job = Job("", (4, 8, 8, 2), activation, bias=True, mode="fp32", rows=5)
    model, x = job.model(), torch.randn(5, 4)
    assert torch.equal(model(x), run_chain(job.workload.chain, x, list(model.parameters())))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--case fields", "choose from field, deep64"),
        ("--widths 8-8", "3 to 65 widths"),
        ("--widths 8-0-8", "from 1 to 65536"),
        ("--widths 8-8-8 --activation step", "choose from relu"),
        ("--mode half", "choose from fp16"),
        ("--rows 0", "from 1 to"),
        ("--rows 1e6", "from 1 to"),
        ("--peers jax", "choose from eager, compile, tcnn"),
        ("--backends cutlass", "choose from triton, cuda, tcnn"),
        ("--device cpu --json /no/such/folder/out.json", "cannot write"),
    ],
)
def test_bad_arguments_get_one_line(line, words):
    result = bench(line)
    assert result.exit_code == 1 and words in result.stderr and result.stderr.count("\n") == 1


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = bench("")
    assert result.exit_code == 1 and "needs a CUDA GPU" in result.stderr
