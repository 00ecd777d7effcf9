import json
import sys

import pytest
import torch
from typer.testing import CliRunner

from mlpfuse.autotune import timer
from mlpfuse.cli import build_app
from mlpfuse.cli.bench.cases import CASES, MODULES, ChainJob, ChainTrial
from mlpfuse.cli.bench.steps import StepTrial
from tests.chains import run_chain


def bench(line):
    return CliRunner().invoke(build_app(), ["bench", *line.split()])


STEPS = """
import os

import torch
from torch import nn

from mlpfuse.autotune.timer import Timer
from mlpfuse.cli.bench.workloads import Workload, derivative, mlp


def fit(shrink):
    x = torch.randn(48 // shrink, 8)
    return mlp([8, 16, 4], nn.Tanh), lambda model: nn.functional.dropout(model(x)).float().square().mean()


def eikonal(shrink):
    x = torch.randn(48 // shrink, 8, requires_grad=True)
    return mlp([8, 16, 4], nn.Tanh), lambda model: derivative(model(x), x).square().mean()


def tuning(shrink):
    model, loss = fit(shrink)

    def timed_loss(model):  # As mlpfuse does where it times kernels.
        Timer(torch.device("cpu")).wait()
        open(os.path.join(os.environ["MLPFUSE_CACHE"], str(os.getpid())), "w").close()
        return loss(model)

    return model, timed_loss


WORKLOADS = {
    "fit": Workload(fit, "fp16"),
    "eikonal": Workload(eikonal, "fp32", holds_derivatives=True),
    "tuning": Workload(tuning, "fp32"),
    "crash": Workload(lambda shrink: os._exit(1), "fp32"),
}
"""


@pytest.fixture
def quick(device, monkeypatch, tmp_path):
    monkeypatch.setattr(timer, "_LEAST_ROUNDS", 2)
    monkeypatch.setattr(ChainTrial, "least_calls", 1)
    monkeypatch.setattr(StepTrial, "least_calls", 1)
    return f"--seconds 0 --force --backends triton --device {device} --json {tmp_path}/out.json"


@pytest.fixture
def small(quick):
    return f"--widths 8-16-4 --rows 24 {quick}"


@pytest.fixture
def own_steps(quick, monkeypatch, tmp_path):
    (tmp_path / "own_steps.py").write_text(STEPS)
    monkeypatch.syspath_prepend(tmp_path)
    yield f"--steps-from own_steps --shrink 2 {quick}"
    sys.modules.pop("own_steps", None)


@pytest.fixture
def modes(monkeypatch):
    """Those that ``torch.compile`` is asked for. Inductor is left out, as it takes long on a CPU."""
    asked, real = [], torch.compile

    def compile(call, *, mode, **options):
        asked.append(mode)
        return real(call, backend="aot_eager", **options)

    monkeypatch.setattr(torch, "compile", compile)
    return asked


def lines_in(folder):
    return json.loads((folder / "out.json").read_text())["lines"]


def test_every_figure_is_reported(small, tmp_path):
    result = bench(f"{small} --activation tanh --mode fp16,train --peers eager --workers 1")
    assert result.exit_code == 0, result.output
    assert "fp16, 24 rows" in result.stdout and "triton" in result.stdout
    lines = lines_in(tmp_path)
    assert [line["mode"] for line in lines] == ["fp16", "train"]
    for line in lines:
        own, eager = line["results"]["mlpfuse"], line["results"]["eager"]
        assert own["chains"][0]["backend"] == "triton"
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
    lines = lines_in(tmp_path)
    assert [line["results"]["mlpfuse"]["chains"][0]["backend"] for line in lines] == ["triton", "triton"]


def test_max_autotune_shows_the_better_of_two_modes(small, modes, tmp_path):
    result = bench(f"{small} --mode fp32 --peers max-autotune")
    assert result.exit_code == 0 and modes == ["max-autotune-no-cudagraphs", "max-autotune"]
    (line,) = lines_in(tmp_path)
    best, own = min(line["results"][mode]["us"] for mode in modes), line["results"]["mlpfuse"]["us"]
    assert line["speedup_best_peer"] == best / own and f" {best:.0f} " in result.stdout


def test_whole_steps(own_steps, modes, tmp_path):
    result = bench(f"{own_steps} --steps fit,eikonal --workers 1")
    assert result.exit_code == 0, result.output
    assert modes == [None, "reduce-overhead", None, None, "reduce-overhead", None, None]
    fit, eikonal = lines_in(tmp_path)
    us = {name: one["us"] for name, one in fit["results"].items()}
    assert fit["speedup_best_peer"] == min(us["eager"], us["compile"], us["reduce-overhead"]) / us["mlpfuse"]
    assert fit["speedup_eager"] == us["eager"] / us["mlpfuse"]
    assert fit["speedup_compiled"] == us["compile"] / us["compile+mlpfuse"]
    own = fit["results"]["mlpfuse"]
    assert own["chains"][0]["backend"] == "triton" and own["first_step_s"] > 0 and own["spread"] >= 0
    assert own["error"] < 5e-3 and 0 < own["gradient_error"] < 5e-3
    assert fit["results"]["eager"]["error"] == fit["results"]["eager"]["gradient_error"] == 0
    assert "reduce-overhead is in doubt on fit, whole steps: CUDA graphs were skipped" in result.stdout
    assert "compile failed on eikonal" in result.stdout
    assert "double backward" in eikonal["results"]["compile"]["failure"]
    eager, rewritten, own = (eikonal["results"][name] for name in ("eager", "make_fx", "mlpfuse"))
    assert eikonal["speedup_best_peer"] == min(eager["us"], rewritten["us"]) / own["us"]
    assert rewritten["gradient_error"] < 1e-5 and "make_fx" not in us and "speedup_compiled" not in eikonal


def test_kernels_are_timed_alone_and_a_crash_costs_one_step(own_steps, tmp_path, monkeypatch):
    (cache := tmp_path / "cache").mkdir()
    monkeypatch.setenv("MLPFUSE_CACHE", str(cache))
    result = bench(f"{own_steps} --steps crash,tuning --peers eager --workers 2")
    crash, tuning = (line["results"]["mlpfuse"] for line in lines_in(tmp_path))
    assert result.exit_code == 1 and "BrokenProcessPool" in crash["failure"]
    assert "tuning: mlpfuse timing kernels" in result.stderr
    assert tuning["timed_kernels"] and tuning["us"] > 0 and "warning" not in tuning
    assert len(list(cache.iterdir())) == 1  # The rehearsal wrote elsewhere.


def test_tf32_is_set_as_inductor_reads_it(small, monkeypatch):
    seen = []
    monkeypatch.setattr(torch, "compile", lambda *_, **__: seen.append(torch.get_float32_matmul_precision()))
    bench(f"{small} --mode tf32,fp32 --peers compile --workers 1")
    assert seen == ["high", "highest"] and not torch.backends.cuda.matmul.allow_tf32


def test_each_step_takes_each_place_in_a_round(monkeypatch):
    monkeypatch.setattr(timer, "_LEAST_ROUNDS", 6)
    order = []
    monkeypatch.setattr(timer.Timer, "wall", lambda self, step, calls: order.append(step) or step)
    assert timer.Timer(torch.device("cpu")).rounds([1, 2, 3], 1, 0) == [[1] * 6, [2] * 6, [3] * 6]
    assert [sorted(order[3 + place :: 3]) for place in range(3)] == [[1, 1, 2, 2, 3, 3]] * 3


@pytest.mark.parametrize(("case", "floor"), [("field", 24.5), ("wide256", 398.3), ("ffn128", 344.5)])
def test_the_floor_is_the_larger_of_two_times(case, floor):
    job = ChainJob(case, *CASES[case], bias=True, mode="fp16", rows=1 << 20)
    assert job.floor_us({"bytes_per_s": 3e12, "fp16_flops": 798e12}) == pytest.approx(floor, abs=0.1)


@pytest.mark.parametrize("activation", MODULES)
def test_each_model_is_the_chain_that_it_names(activation):

    job = ChainJob("", (4, 8, 8, 2), activation, bias=True, mode="fp32", rows=5)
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
        ("--steps all --peers tcnn", "choose from eager, compile, reduce-overhead"),
        ("--steps nerf", "choose from radiance, radiance_amp"),
        ("--steps all --case field", "does not go with"),
        ("--steps-from no_such_module", "No module named 'no_such_module'"),
        ("--steps-from json", "no attribute 'WORKLOADS'"),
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
