import json
import sys

import pytest
import torch
from typer.testing import CliRunner

from mlpfuse.cli import build_app
from mlpfuse.cli.factory import load_example, parse_input

MODELS = """
import torch
from torch import nn

def field():
    print("building")
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))

def with_args():
    return field(), (torch.randn(5, 32),)

def tokens():
    return nn.Sequential(nn.Embedding(10, 32), field())

def marked_up():
    model = nn.Sequential()
    model.add_module("[/red]", field())
    return model

def needs_arguments(width): ...
def number(): return 3
"""


@pytest.fixture(autouse=True)
def _models(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_models", raising=False)


def explain(line):
    return CliRunner().invoke(build_app(), ["explain", *line.split()])


def chains(line):
    result = explain(f"{line} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["chains"]


@pytest.mark.parametrize(
    "line", ["field --input 4096x32", "with_args", "tokens --input 8x16:int64", "field --input 4x32 --train"]
)
def test_json_lists_the_chain(line):
    (chain,) = chains(f"my_models:{line} --gpu h100 --force")
    assert (list(chain["widths"]), chain["backend"]) == ([32, 64, 64, 3], "triton")


def test_the_shipped_table_predicts_a_gain():
    (chain,) = chains("my_models:field --input 1048576x32 --dtype fp16 --gpu H100")
    assert chain["backend"] in ("triton", "cuda") and chain["speedup"] > 1


def test_autocast_applies_and_is_undone():
    line = "my_models:field --input 4x32:fp16 --gpu h100 --force"  # The weights are fp32.
    assert explain(line).exit_code == 1
    assert chains(f"{line} --autocast fp16")[0]["backend"] == "triton"
    assert not torch.is_autocast_enabled("cuda")


@pytest.mark.parametrize(("option", "words"), [("--dtype fp64", "float64"), ("--skip 2", "skip")])
def test_a_chain_left_alone_has_a_reason(option, words):
    found = chains(f"my_models:field --input 4x32 --gpu h100 --force {option}")
    assert found and all(chain["backend"] == "torch" and words in chain["reason"] for chain in found)


def test_names_stay_text_in_the_table():
    result = explain("my_models:marked_up --input 4x32 --gpu h100 --force")
    assert result.exit_code == 0 and "[/red]" in result.stdout and "triton" in result.stdout


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("my_models --input 4x32", "package.module:factory"),
        ("no_such_module:field --input 4x32", "cannot import 'no_such_module'"),
        ("my_models:absent --input 4x32", "has no 'absent'"),
        ("my_models:needs_arguments --input 4x32", "with no arguments failed"),
        ("my_models:number --input 4x32", "not a torch.nn.Module"),
        ("my_models:field", "give --input"),
        ("my_models:field --input 4by32", "such as 4096x32"),
        ("my_models:field --input 4x32:half", "choose from fp16"),
        ("my_models:field --input 99999999999x32", "at most 2^32"),
        ("my_models:field --input 4x31 --gpu h100 --force", "on this input: RuntimeError"),
        ("my_models:field --input 4x32 --gpu gtx9", "no cost table"),
        ("my_models:field --input 4x32 --dtype int64", "choose from fp16"),
        ("my_models:field --input 4x32 --autocast fp32", "choose from fp16, bf16"),
        ("my_models:field --input 4x32 --backends cutlass", "triton"),
    ],
)
def test_bad_arguments_get_one_line(line, words):
    result = explain(line)
    (message,) = [one for one in result.stderr.splitlines() if one != "building"]
    assert result.exit_code == 1 and words in message and not result.stdout


def test_an_input_that_would_not_fit_in_memory_is_answered():
    result = explain("my_models:field --input 130000000x32 --gpu h100 --json")
    assert "130,000,000 rows" in json.loads(result.stdout)["chains"][0]["reason"]


def test_inputs_follow_the_model():
    _, (x, ids) = load_example("my_models:field", ["2x3x32", "7:int32"], dtype="fp16")
    assert (x.shape, x.dtype, ids.shape, ids.dtype) == ((2, 3, 32), torch.half, (7,), torch.int32)
    assert load_example("my_models:with_args", dtype="bf16")[1][0].dtype == torch.bfloat16
    assert parse_input("2x2:bool").all()
