"""``show`` and ``doctor``."""

import sys
from dataclasses import replace

import pytest
import torch

from mlpfuse import backends
from mlpfuse.autotune import grid
from mlpfuse.cli import doctor
from mlpfuse.cost import store
from mlpfuse.cost.table import Candidate, Series
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Workload
from tests.cli.test_profile import run
from tests.cost import toy


@pytest.fixture(scope="module")
def table_file(tmp_path_factory):
    gpu = replace(toy.GPU, name="Toy [bold]$T_100$ :smile:")
    table = toy.table_of(grid.candidates(gpu, {"triton": backends.get("triton")}, quick=True), gpu)
    return toy.write(tmp_path_factory.mktemp("tables") / "toy.json", table)


def test_show_prints_and_draws_the_winners(table_file, tmp_path):
    result = run("show", "--gpu", table_file, "--plot", tmp_path / "map.svg")
    assert result.exit_code == 0, result.output
    assert result.output.startswith("Toy [bold]$T_100$ :smile: ".strip())
    inference, training = (line.split() for line in result.output.splitlines() if line.split()[:1] == ["256"])
    assert inference[1:3] == ["triton", "2.9x"] and training[1:3] == ["triton", "1.9x"]
    assert inference[-1] == training[-1] == "torch"
    assert "width 64" in (tmp_path / "map.svg").read_text()


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--mode", "fp8"], "choose from fp16"),
        (["--activation", "swish"], "choose from none, relu"),
        (["--backend", "cutlass"], "choose from triton, cuda, tcnn"),
        (["--gpu", "z9000"], "no cost table for the GPU 'z9000'"),
    ],
)
def test_show_refuses_bad_arguments(args, words):
    result = run("show", *args)
    assert result.exit_code == 1 and words in result.output and result.output.count("\n") == 1


def test_show_counts_tinycudann_only_where_it_is_named(tmp_path, monkeypatch):
    toy.install(monkeypatch)
    workload = Workload.of(Chain.of([64] * 5))
    table, fastest = toy.small_table(workload=workload), Candidate(workload, "tcnn", "wide")
    table.series[fastest], table.revisions["tcnn"] = Series((8, 2**22), (1, 2), 1), toy.REVISIONS["tcnn"]
    path = toy.write(tmp_path / "toy.json", table)
    listed, _, default = run("show", "--gpu", path).output.partition("Predicted")
    assert "1 tcnn" in listed and "triton" in default and "tcnn" not in default
    assert "tcnn" in run("show", "--gpu", path, "--backend", "tcnn").output.partition("Predicted")[2]


def test_show_and_doctor_say_what_is_set_aside(table_file, monkeypatch):
    count = sum(key.backend == "triton" for key in store.read(table_file).series)
    toy.set_revisions(monkeypatch, triton=99)
    monkeypatch.setenv("MLPFUSE_PROFILES", str(table_file))
    for result in (run("show", "--gpu", table_file), run("doctor")):
        assert result.exit_code == 0, result.output
        assert f"set aside {count} of the table's entries: triton revision" in result.output


def test_a_plot_without_matplotlib_gives_the_remedy(table_file, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    result = run("show", "--gpu", table_file, "--plot", tmp_path / "map.png")
    assert result.exit_code == 1 and "pip install matplotlib" in result.output


def test_doctor_describes_this_machine(device):
    result = run("doctor")
    lines = dict(line.split(maxsplit=1) for line in result.output.splitlines())
    assert result.exit_code == 0, result.output
    assert torch.__version__ in lines["Versions"] and lines["Cache"] == str(store.cache_folder())
    assert ("works" if device.type == "cuda" else "lack of a GPU") in lines["triton"]
    assert "tcnn" in lines and "GPU" in lines


def test_doctor_finds_faults(tmp_path, monkeypatch):
    (tmp_path / "bad.json").write_text("{")
    monkeypatch.setenv("MLPFUSE_PROFILES", str(tmp_path / "bad.json"))
    monkeypatch.setenv("MLPFUSE_CACHE", str(tmp_path / "bad.json" / "cache"))
    monkeypatch.setenv("MLPFUSE_DISABLE", "1")
    result = run("doctor")
    assert result.exit_code == 1
    assert [line.split()[0] for line in result.output.splitlines() if "FAULT" in line] == [
        "Switch",
        "Table",
        "Cache",
    ]


def test_doctor_tries_the_backends_and_names_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "shipped_folder", lambda: tmp_path)
    store.remember(toy.small_table())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    monkeypatch.setattr(doctor, "gpu_of", lambda device: toy.GPU)
    monkeypatch.setattr(
        backends,
        "get",
        lambda name: toy.ToyBackend(name, ("wrong",) if name == "tcnn" else ("narrow", "wide")),
    )
    probe = doctor._backend
    monkeypatch.setattr(doctor, "_backend", lambda name, device: probe(name, toy.CPU))
    found = {topic: (text, fault) for topic, text, fault in doctor.findings()}
    assert found["GPU"] == ("Toy T100 SXM (sm_90, 100 SMs, 8 GiB) as cuda:0, cuda:1", False)
    assert "works" in found["triton"][0] and "WrongNumbers" in found["tcnn"][0] and found["tcnn"][1]
    assert f"{store.cache_file(toy.GPU)} (1 torch, 2 triton series" in found["Table"][0]
