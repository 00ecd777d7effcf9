"""``profile`` and ``bench --regret``, on the toy GPU."""

import json

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from mlpfuse.autotune import grid
from mlpfuse.cli import build_app, terminal
from mlpfuse.cli import regret as regret_command
from mlpfuse.cost import store
from mlpfuse.cost.table import Candidate
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Workload
from tests.cost import toy


def run(*args):
    return CliRunner().invoke(build_app(), [str(arg) for arg in args])


def small_model():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 3))


def wide_model():
    return nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))


@pytest.fixture
def toy_gpu(monkeypatch):
    monkeypatch.setattr(terminal, "cuda_device", lambda name: toy.CPU)
    monkeypatch.setattr(terminal, "gpu_of", lambda device: toy.GPU)
    monkeypatch.setattr(terminal, "benchmarker_on", lambda device, names: toy.benchmarker())
    toy.install(monkeypatch)


def test_without_a_gpu_it_says_so_in_one_line_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = run("profile", "--gpu", "a100", "--out", tmp_path / "a100.json")
    assert result.exit_code == 1
    assert result.output.count("\n") == 1 and "none is attached" in result.output
    assert not list(tmp_path.iterdir()) and not list(store.cache_folder().iterdir())


def test_another_gpu_is_refused(toy_gpu, tmp_path):
    result = run("profile", "--gpu", "a100", "--out", tmp_path / "a100.json")
    assert result.exit_code == 1
    assert result.output == "mlpfuse: --gpu names 'a100', but the attached GPU is Toy T100 SXM\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--device", "cpu"], "must be a CUDA GPU"),
        (["--input", "8x8"], "need --model"),
        (["--model", "a:b", "--mode", "fp8"], "choose from fp16, bf16"),
    ],
)
def test_bad_arguments(args, words):
    result = run("profile", *args)
    assert result.exit_code == 1 and words in result.output


def test_a_quick_sweep_is_resumed_by_the_full_one(toy_gpu):
    quick = grid.candidates(toy.GPU, toy.TOY, quick=True)
    assert run("profile", "--gpu", "T100", "--quick").exit_code == 0
    assert set(store.resolve("t100").series) == set(quick)
    result = run("profile")
    assert result.exit_code == 0 and f"{len(set(quick))} already in" in result.output
    assert store.resolve("t100").series == toy.full_table().series


@pytest.mark.parametrize("content", ["my notes", None])
def test_a_file_that_is_not_this_gpus_table_is_not_overwritten(toy_gpu, tmp_path, content):
    path = toy.write(tmp_path / "mine.json", toy.small_table(toy.Gpu("Other", (8, 0), 1, 1, 1)))
    path.write_text(content or path.read_text())
    before = path.read_text()
    result = run("profile", "--out", path)
    assert result.exit_code == 1 and "mine.json" in result.output
    assert path.read_text() == before


def test_a_model_is_profiled_alone(toy_gpu):
    result = run("profile", "--model", f"{__name__}:small_model", "--input", "8x32", "--mode", "bf16")
    assert result.exit_code == 0, result.output
    table = store.resolve("t100")
    wanted = {Workload.of(Chain.of((32, 64, 3)), "bf16", training=training) for training in (False, True)}
    assert {key.workload for key in table.series} == wanted
    assert table.timed == {Candidate(workload, "triton") for workload in wanted}
    assert all(toy.planner(table).decide(workload, 2**20).backend == "triton" for workload in wanted)


def test_a_model_with_nothing_to_fuse(toy_gpu):
    result = run("profile", "--model", f"{__name__}:wide_model", "--input", "8x512")
    assert result.exit_code == 1 and "no chain that a backend can fuse" in result.output


def test_regret_saves_its_timings_and_resumes(toy_gpu, tmp_path, monkeypatch, capsys):
    planner, out = toy.planner(toy.full_table(), measure=False), tmp_path / "regret.json"
    monkeypatch.setattr(regret_command, "planner_for", lambda *_: planner)
    regret_command.regret(5, 1, "cuda", out)
    first = json.loads(out.read_text())["cases"]
    regret_command.regret(9, 1, "cuda", out)
    cases = json.loads(out.read_text())["cases"]
    assert len(first) == 5 and len(cases) == 9 and cases[:5] == first
    printed = capsys.readouterr().out
    assert "9 of 9 workloads scored" in printed and "Regret: mean" in printed
    with pytest.raises(ValueError, match="another seed"):
        regret_command.regret(9, 2, "cuda", out)
    assert json.loads(out.read_text())["cases"] == cases


def test_regret_does_not_resume_a_run_on_other_kernels(toy_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(regret_command, "planner_for", lambda *_: toy.planner(toy.full_table()))
    regret_command.regret(2, 1, "cuda", tmp_path / "regret.json")
    monkeypatch.setitem(toy.REVISIONS, "triton", toy.REVISIONS["triton"] + 1)
    with pytest.raises(ValueError, match=r"triton revision.*name a new file"):
        regret_command.regret(2, 1, "cuda", tmp_path / "regret.json")


def test_profile_times_tinycudann_and_regret_leaves_it_out(toy_gpu, monkeypatch):
    asked = []
    monkeypatch.setattr(terminal, "benchmarker_on", lambda _, names: asked.append(names) or toy.benchmarker())
    monkeypatch.setattr(regret_command, "planner_for", lambda *_: toy.planner(toy.full_table()))
    assert run("profile", "--model", f"{__name__}:small_model", "--input", "8x32").exit_code == 0
    regret_command.regret(1, 1, "cuda", None)
    assert asked == [("triton", "cuda", "tcnn"), ("triton", "cuda")]


def test_a_profile_of_older_kernels_is_measured_again_and_kept(toy_gpu, tmp_path, monkeypatch):
    path = tmp_path / "mine.json"
    args = ("profile", "--model", f"{__name__}:small_model", "--input", "8x32", "--out", path)
    assert run(*args).exit_code == 0
    before = store.read(path)
    with monkeypatch.context() as later:
        later.setitem(toy.REVISIONS, "triton", toy.REVISIONS["triton"] + 1)
        assert store.read(path).note
        assert "4 candidates to time, 2 already in" in run(*args).output
        assert store.read(path).series == before.series and not store.read(path).note
    assert (store.read(path).series, store.read(path).timed) == (before.series, before.timed)


def test_regret_needs_a_table(toy_gpu, monkeypatch):
    monkeypatch.setattr(regret_command, "planner_for", lambda *_: toy.planner(toy.table_of([])))
    with pytest.raises(ValueError, match="run `mlpfuse profile` first"):
        regret_command.regret(5, 1, "cuda", None)
