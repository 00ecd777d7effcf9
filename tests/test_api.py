import copy
import functools
import gc
import inspect
import io
import json
import os
import pickle
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import mlpfuse
from mlpfuse import backends, collector
from mlpfuse.capture import codegen, private, variant
from mlpfuse.capture.install import state_of
from tests.capture.helpers import Net, agree, fused_calls, mlp, reasons, reference_dispatchers, traces, twins
from tests.zoo import CASES


@pytest.fixture
def reference():
    with reference_dispatchers():
        yield


def test_optimize_and_restore_keep_the_model(device):
    model = mlp().to(device)
    plain, params, before = copy.deepcopy(model), list(model.parameters()), set(vars(model))
    assert mlpfuse.optimize(model, force=True, backends=["triton"]) is model
    x = torch.randn(5, 8, device=device)
    agree(model, plain, x)
    (entry,) = mlpfuse.activity(model).chains
    assert (entry.layers, entry.widths, entry.calls) == (("0", "2", "4"), (8, 16, 16, 4), {"triton": 1})
    assert entry.backend == "triton" and entry.setting
    assert isinstance(model, nn.Sequential) and repr(model) == repr(plain)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
    assert mlpfuse.restore(model) is model
    assert type(vars(model)) is dict and set(vars(model)) == before
    assert torch.equal(model(x), plain(x)) and not mlpfuse.activity(model).chains


def test_a_declined_call_is_the_original_to_the_bit_and_raises_its_errors():
    model, plain = twins(mlp().double())
    x = torch.randn(5, 8, dtype=torch.float64)
    assert torch.equal(model(x), plain(x))
    (entry,) = mlpfuse.activity(model).chains
    assert entry.calls == {"torch": 1} and entry.backend == "torch"
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(x[:, :7])


def test_a_module_too_wide_to_gain_gets_its_own_method_back():
    model, plain = twins(mlp(768, 3072, 768), force=False)
    x = torch.randn(2, 768)
    for _ in range(2):
        assert torch.equal(model(x), plain(x))
    assert "forward" not in vars(model)
    (entry,) = mlpfuse.activity(model).chains
    assert "too wide" in entry.reason and entry.calls == {}
    assert b"mlpfuse" not in pickle.dumps(model)
    assert state_of(mlpfuse.restore(model)) is None


def test_a_method_with_nothing_to_fuse_is_given_back(reference):
    model, plain = twins(Net(lambda m, x: m.net(x).sum() * m.a(x), net=mlp(8, 8, 8), idle=mlp(8, 8, 8)))
    model.idle.insert(2, nn.AlphaDropout())
    x = torch.randn(2, 8)
    for _ in range(codegen.IDLE_CALLS):
        model(x), model.idle(x)
    assert "forward" not in vars(model)
    agree(model, plain, x)
    model.eval().idle(x)
    assert fused_calls(model) == {("net.0", "net.2"): codegen.IDLE_CALLS + 1, ("idle.0", "idle.3"): 1}


@pytest.mark.gpu
def test_a_model_first_called_on_the_cpu_is_traced_again_on_the_gpu(reference, device):
    model = mlpfuse.optimize(mlp())
    model(torch.randn(2, 8))
    model.to(device)(torch.randn(2, 8, device=device))
    assert mlpfuse.activity(model).chains[0].calls == {"torch": 1, "reference": 1}


def test_on_the_cpu_the_original_code_runs(monkeypatch):
    model = mlpfuse.optimize(mlp(8, 8, 8))
    x = torch.randn(2, 8)
    model(x)
    calls = []
    monkeypatch.setattr(nn.Linear, "__call__", lambda self, x: calls.append(self) or self.forward(x))
    model(x), model(x[:1])
    assert (len(calls), traces(model)) == (4, 1)
    (entry,) = mlpfuse.activity(model).chains
    assert "CUDA device" in entry.reason and entry.calls == {"torch": 3}


def test_skip_takes_patterns_and_covers_what_a_match_holds(reference):
    model = nn.Sequential()
    model.stem, model.body, model.head = mlp(8, 8, 8), nn.Sequential(mlp(8, 8, 8)), mlp(8, 8, 8, 8)
    model, plain = twins(model, skip=["bo*", "head.4"])
    agree(model, plain, torch.randn(3, 8))
    assert set(fused_calls(model)) == {("stem.0", "stem.2"), ("head.0", "head.2")}
    assert "head.4 matches a pattern in skip" in reasons(model)
    assert state_of(model.body[0]) is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "fp8"}, ValueError, "auto, tf32, bf16, fp16"),
        ({"backends": ["cutlass"]}, ValueError, "'cutlass'; choose from triton, cuda, tcnn"),
        ({"backends": []}, ValueError, "empty; choose from triton, cuda, tcnn"),
        ({"backends": 3}, TypeError, "triton, cuda, tcnn"),
        ({"force": "yes"}, TypeError, "force must be True or False"),
        ({"measure": None}, TypeError, "measure must be True or False"),
        ({"skip": [nn.ReLU()]}, TypeError, "glob patterns"),
        ({"profile": 100}, TypeError, "path or a GPU's name"),
        ({"profile": "no-such-card"}, ValueError, "no-such-card"),
    ],
)
def test_a_wrong_argument_names_the_choices_and_changes_nothing(options, error, message):
    model = mlp()
    with pytest.raises(error, match=message):
        mlpfuse.optimize(model, **options)
    with pytest.raises(error, match=message):
        mlpfuse.explain(model, torch.randn(1, 8), **options)
    assert state_of(model) is None


@pytest.mark.parametrize("function", [mlpfuse.optimize, mlpfuse.restore, mlpfuse.activity])
def test_only_a_module_will_do(function):
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, not function"):
        function(lambda x: x)


def test_a_named_backend_must_be_installed(monkeypatch):
    monkeypatch.setattr(type(backends.get("tcnn")), "missing", lambda self: "it is not installed")
    with pytest.raises(RuntimeError, match=r"'tcnn'.*not installed"):
        mlpfuse.optimize(mlp(), backends="tcnn")


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({}, False),
        ({"precision": "bf16"}, False),
        ({"precision": "fp16", "backends": ["triton"]}, False),
        ({"precision": "fp16"}, True),
        ({"backends": ["tcnn"]}, True),
    ],
)
@pytest.mark.parametrize("force", [False, True])
def test_tinycudann_takes_part_only_where_it_is_asked_for(monkeypatch, options, allowed, force):
    monkeypatch.setattr(type(backends.get("tcnn")), "missing", lambda self: None)
    for name in ("triton", "cuda"):
        monkeypatch.setattr(type(backends.get(name)), "refusal", lambda *_: "refused")
    x = torch.empty(2**20, 32, dtype=torch.float16, device="meta")
    with torch.no_grad():
        model = mlp(32, 64, 64, 3).half().to("meta")
        (chain,) = mlpfuse.explain(model, x, gpu="h100", force=force, **options).chains
    assert chain.backend == ("tcnn" if allowed else "torch"), chain.reason


@pytest.mark.parametrize("widths", [(32, 64, 3), (768, 3072, 768), (256, 256, 256)])
def test_a_default_report_does_not_speak_of_tinycudann(monkeypatch, widths):
    monkeypatch.setattr(type(backends.get("tcnn")), "missing", lambda self: "install tinycudann")
    (chain,) = mlpfuse.explain(mlp(*widths), torch.randn(9, widths[0]), gpu="h100").chains
    assert "tinycudann" not in chain.reason and "tcnn" not in chain.reason


def test_the_switch_turns_everything_off(monkeypatch):
    monkeypatch.setenv("MLPFUSE_DISABLE", "1")
    assert state_of(mlpfuse.optimize(mlp(), force=True)) is None
    assert "MLPFUSE_DISABLE" in str(mlpfuse.explain(mlp(), torch.randn(1, 8)))


def test_without_a_private_call_the_model_is_left_as_it_is(monkeypatch):
    monkeypatch.setattr(private, "jit_tracing", None)
    with pytest.warns(UserWarning, match="tracing state"):
        assert state_of(mlpfuse.optimize(mlp(), force=True)) is None


def test_a_fault_in_rewriting_gives_the_original_and_one_warning(monkeypatch):
    monkeypatch.setattr(variant, "isolate", lambda *_: 1 / 0)
    model, plain = twins(mlp())
    with pytest.warns(UserWarning, match="could not rewrite") as caught:
        for _ in range(2):
            agree(model, plain, torch.randn(3, 8))
    assert len(caught) == 1


def test_a_deep_copy_is_optimized_and_a_pickle_is_plain(reference):
    model, plain = twins(CASES["actor_critic"].build())
    x = torch.randn(3, 17)
    model(x)
    replica = copy.deepcopy(model)
    agree(replica, plain, x)
    assert fused_calls(replica) == fused_calls(model) != {}
    assert not set(map(id, replica.parameters())) & set(map(id, model.parameters()))
    data = pickle.dumps(model)
    assert b"mlpfuse" not in data
    assert type(pickle.loads(data)) is type(plain)
    agree(pickle.loads(data), plain, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.parametrize(
    "convert", [lambda model, x: torch.jit.script(model), lambda model, x: torch.jit.trace(model, x)]
)
def test_torchscript_takes_the_original_and_leaves_the_model_optimized(convert, reference):
    model, plain = twins(nn.Sequential(mlp(), nn.LayerNorm(4)))
    x, file = torch.randn(3, 8), io.BytesIO()
    torch.jit.save(convert(model, x), file)
    assert torch.equal(torch.jit.load(io.BytesIO(file.getvalue()))(x), plain(x))
    agree(model, plain, x)
    assert fused_calls(model)


def test_a_registry_of_subclasses_hears_of_none(reference):
    class Registered(nn.Module):
        names = []  # noqa: RUF012

        def __init_subclass__(cls):
            cls.names.append(cls.__name__)

    class Model(Registered, Net):
        pass

    model = mlpfuse.optimize(Model(lambda m, x: m.b(m.a(x))), force=True)
    model(torch.randn(1, 8))
    assert Registered.names == ["Model"] and fused_calls(model)


def test_a_wrapper_that_a_library_puts_on_each_subclass_stays_outermost(reference):
    class Wrapping(nn.Module):
        def __init_subclass__(cls):
            inner = cls.forward

            @functools.wraps(inner)
            def wrapper(self, x):
                self.outermost.append(type(self).forward is wrapper)
                return inner(self, x)

            cls.forward = wrapper

    class Model(Wrapping, Net):
        pass

    model = mlpfuse.optimize(Model(lambda m, x: m.net(x), net=mlp(), outermost=[]), force=True)
    model(torch.randn(1, 8))
    assert sum(model.outermost) == 1 and fused_calls(model)


def _restless(m, x):
    m.seen.append(random.random())
    m.a.weight.data.mul_(2)
    return m.net(m.norm(x.relu_()) + torch.rand(8))


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("rows", [4, 2**14])
def test_explain_changes_nothing(optimized, rows):
    model = Net(_restless, seen=[], norm=nn.BatchNorm1d(8), net=mlp())
    if optimized:
        mlpfuse.optimize(model)
    x = torch.randn(rows, 8)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    python_state, kind = random.getstate(), type(model)
    report = mlpfuse.explain(model, (x,), force=True, gpu="h100")
    assert [(entry.layers, entry.backend) for entry in report.chains] == [
        (("net.0", "net.2", "net.4"), "triton")
    ]
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert (model.seen, random.getstate(), type(model)) == ([], python_state, kind)
    assert not mlpfuse.activity(model).chains


def test_explain_takes_lazy_and_meta_models():
    lazy = nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.LazyLinear(4))
    (entry,) = mlpfuse.explain(lazy, torch.randn(2, 6), force=True, gpu="h100").chains
    assert (entry.widths, entry.backend) == ((6, 8, 4), "triton")
    assert lazy[0].has_uninitialized_params()
    meta = mlpfuse.explain(mlp().to("meta"), torch.empty(2**24, 8, device="meta"), force=True, gpu="h100")
    assert meta.chains[0].backend == "triton"


def test_the_version_is_the_changelogs_newest():
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
    assert re.search(r"^## (.*)", changelog, re.M)[1] == mlpfuse.__version__


def test_a_report_prints_and_serialises():
    report = mlpfuse.explain(
        nn.Sequential(mlp()).double(), torch.randn(2, 8).double(), force=True, gpu="h100"
    )
    (entry,) = json.loads(json.dumps(report.to_dict()))["chains"]
    assert (entry["layers"], entry["widths"], entry["backend"]) == (
        ["0.0", "0.2", "0.4"],
        [8, 16, 16, 4],
        "torch",
    )
    assert all(text in str(report) for text in ("0.{0, 2, 4}", "8-16-16-4", "float64"))
    assert "No chain" in str(mlpfuse.explain(nn.Linear(2, 2), torch.randn(2)))


def test_importing_and_tracing_load_nothing_heavy():
    script = (
        "import sys, torch; before = set(sys.modules); import mlpfuse\n"
        "assert not {'mlpfuse.capture', 'triton', 'rich'} & (set(sys.modules) - before)\n"
        "from torch.nn import *; mlpfuse.optimize(Sequential(Linear(2, 2), Linear(2, 2)))(torch.ones(2))\n"
        "assert not {'torch._dynamo', 'sympy', 'triton'} & (set(sys.modules) - before)\n"
        "assert not torch.cuda.is_initialized()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("running", [True, False])
def test_the_cycle_collector_is_left_as_it_was(running):
    model, x = (
        nn.Sequential(nn.Linear(8, 23 + running), nn.ReLU(), nn.Linear(23 + running, 8)),
        torch.zeros(9, 8),
    )
    try:
        gc.enable() if running else gc.disable()
        assert mlpfuse.explain(mlpfuse.optimize(model), x, gpu="h100").chains and gc.isenabled() == running
        with pytest.raises(ValueError, match="no cost table"):
            mlpfuse.explain(model, x, gpu="abacus")
        assert gc.isenabled() == running
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:This process")
def test_a_process_that_is_forked_during_a_pause_collects():
    with collector.paused():
        if not (child := os.fork()):
            os._exit(gc.isenabled())
        assert not gc.isenabled()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1 and gc.isenabled()
