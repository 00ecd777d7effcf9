"""What a report tells a newcomer, and the comparison of a whole step."""

import copy
import inspect
import json
import logging
import random
import re

import pytest
import torch
from torch import nn

import mlpfuse
from mlpfuse.autotune import planner
from mlpfuse.cost import reasons as words
from mlpfuse.cost.decision import Span
from tests.capture.conftest import reference  # noqa: F401 (a fixture)
from tests.capture.helpers import Net, mlp

FORCED = {"force": True, "gpu": "h100"}


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"(test_reports.py:{first + next(at for at, line in enumerate(lines) if text in line)})"


def _unsupported(m, x):
    h = m.a(x)
    h = h.clamp(min=0)
    return m.b(h)


def _branches(m, x):
    h = m.b(m.a(x).relu())
    if h.sum() > 0:
        h = -h
    return h


def _tries(m, x):
    h = m.b(m.a(x).relu())
    try:
        return h
    except KeyError:
        m.failed = True


def _used_twice(m, x):
    h = m.a(x).relu()
    order = h.argsort()
    return m.b(h), order


@pytest.mark.parametrize(
    ("body", "text"),
    [(_unsupported, "clamp"), (_branches, "if h.sum"), (_tries, "except"), (_used_twice, "argsort")],
)
def test_a_reason_names_the_users_line(body, text):
    (entry,) = mlpfuse.explain(Net(body), torch.randn(4, 8), **FORCED).chains
    assert entry.backend == "torch" and re.findall(r"\(\w+\.py:\d+\)", entry.reason) == [line_of(body, text)]


def test_every_layer_appears_and_the_last_line_gives_the_shares():
    def body(m, x):
        x = m.attend(x, x, x)[0]
        return m.net(x), m.a(x[:1]), m.strided(x[..., None]), m.b(x)

    parts = {"attend": nn.MultiheadAttention(8, 1), "strided": nn.Conv1d(8, 2, 1, stride=2)}
    report = mlpfuse.explain(Net(body, net=mlp(), **parts), torch.randn(4, 8), skip=["b"], **FORCED)
    assert {one.layers[0]: one.reason for one in report.others} == {
        "a": "no layer next to it can share its kernel",
        "b": "matches a pattern in skip",
        "c": "this call does not run it",
        "attend.out_proj": "attention is not fused",
        "strided": "a convolution with a stride or groups is not fused",
    }
    fused, rest = 4 * (8 * 16 + 16 * 16 + 16 * 4), 64 + 4 * 64 + 4 * 4 * 64 + 4 * 16
    assert report.flop_share == pytest.approx(fused / (fused + rest)) and report.layer_counts == (3, 8)
    assert str(report).endswith("Fused: 3 of 8 layers, with 56% of their FLOPs.")
    assert "attend.out_proj" in str(report) and len(json.loads(json.dumps(report.to_dict()))["others"]) == 5


@pytest.mark.usefixtures("reference")
def test_activity_counts_the_layers_that_ran_fused():
    model = mlpfuse.optimize(Net(lambda m, x: m.b(m.a(x).relu())), force=True)
    assert mlpfuse.activity(model).layer_counts == (0, 3)
    model(torch.randn(2, 8))
    assert str(mlpfuse.activity(model)).endswith("Fused: 2 of 3 layers.")


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(), mlp()

    def act(self, x, *, scale):
        return self.actor(x) * scale


@pytest.mark.parametrize("optimized", [False, True])
def test_explain_takes_a_bound_method(optimized):
    agent = mlpfuse.optimize(Agent()) if optimized else Agent()
    report = mlpfuse.explain(agent.act, torch.randn(4, 8), {"scale": 2}, **FORCED)
    assert [one.layers[0] for one in report.chains] == ["actor.0"] and report.layer_counts == (3, 6)
    with pytest.raises(TypeError, match="or a method of one"):
        mlpfuse.explain([].append, 1)


def test_explain_takes_meta_inputs_to_a_real_model(device):
    x = torch.empty(2**33, 8, device="meta")
    with torch.no_grad():
        (entry,) = mlpfuse.explain(mlp().to(device), x, gpu="h100").chains
    assert entry.backend != "torch" and "8,589,934,592 rows" in entry.reason
    with pytest.raises(RuntimeError, match="needs values; give a real input"):
        mlpfuse.explain(Net(_branches).to(device), x, gpu="h100")


@pytest.mark.parametrize(("rows", "speaks"), [(2**20, True), (16, False)])
def test_explain_says_what_less_precision_would_gain(rows, speaks):
    x = torch.empty(rows, 64, device="meta")
    with torch.no_grad():
        (entry,) = mlpfuse.explain(mlp(64, 256, 256, 16), x, gpu="h100").chains
    assert ('precision="bf16" would take about' in entry.reason) == speaks


def test_only_a_small_gain_is_too_close_to_call():
    found = [words.verdict(torch_us, 100) for torch_us in (90, 105, 143)]
    assert found == ["slower fused", "too close to call", "the gain is too uncertain to act on"]


def test_decisions_are_logged(device, caplog):
    model = mlpfuse.optimize(mlp().to(device), force=True, backends=["triton"])
    with caplog.at_level(logging.INFO, "mlpfuse"), torch.no_grad():
        for _ in range(3):
            model(torch.randn(5, 8, device=device))
    assert caplog.messages == ["8-16-16-4, fp32 inference on 5 rows: triton, forced"]


def _noisy_step(device):
    def step(model):
        loss = model(torch.randn(20, 8, device=device) * random.uniform(1, 2)).square().mean()
        loss.backward()
        return {"loss": loss}

    return step


def test_compare_times_a_step_and_leaves_no_mark(device):
    model = nn.Sequential(nn.BatchNorm1d(8), mlp(8, 16, 4)).to(device)
    _noisy_step(device)(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(given):
        found = _noisy_step(device)(given)
        optimizer.step()
        return found

    def state():
        grads = [param.grad for param in model.parameters()]
        return model.state_dict(), grads, torch.get_rng_state(), random.getstate()[1]

    before = copy.deepcopy(state())
    found = mlpfuse.compare(model, step, seconds=0, force=True, backends=["triton"])
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert found.output_difference < 1e-5 and 0 < found.gradient_difference < 1e-5
    assert min(found.us) > 0 and (found.peak_bytes is None) == (device.type == "cpu")
    assert set(found.activity.chains[0].calls) == {"triton"} and not mlpfuse.activity(model).chains
    assert all(text in str(found) for text in (f"{found.speedup:.2f}x", "Gradients", "Fused: 2 of 2"))


def test_compare_shows_a_difference(device):
    model, x = mlp().to(device), torch.randn(20, 8, device=device)
    with torch.no_grad():
        found = mlpfuse.compare(
            model, lambda m: m(x), seconds=0, precision="fp16", force=True, backends=["triton"]
        )
    assert 1e-5 < found.output_difference < 1e-2 and found.gradient_difference is None


def test_compare_refuses_a_step_on_the_original_and_undoes_it():
    model = nn.Sequential(nn.BatchNorm1d(8), mlp())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="used the original model"):
        mlpfuse.compare(model, lambda _: _noisy_step("cpu")(model))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(param.grad is None for param in model.parameters())


def test_tied_and_computed_weights_count_for_the_layers_that_run_them():
    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 16))
    model = Net(lambda m, x: (m.b(m.a(x).relu()), m.c(x.cumsum(0)), m.normed(x.flip(0))), normed=normed)
    model.c.weight = model.a.weight
    report = mlpfuse.explain(model, torch.randn(4, 8), **FORCED)
    assert report.flop_share == pytest.approx(2 / 5) and "does not run" not in str(report)


def test_a_lambda_in_the_model_reaches_only_the_copy():
    model = Net(lambda m, x: m.call(x), norm=nn.BatchNorm1d(8), net=mlp())
    model.call = lambda x: model.net(model.norm(x))
    assert mlpfuse.explain(model, torch.randn(4, 8), **FORCED).layer_counts == (3, 6)
    assert mlpfuse.compare(model, lambda m: m(torch.ones(4, 8)), seconds=0).output_difference == 0
    assert model.norm.num_batches_tracked == 0


def test_lazy_layers_need_a_real_input():
    with pytest.raises(ValueError, match="call it once first"):
        mlpfuse.explain(nn.Sequential(nn.LazyLinear(8), mlp()), torch.empty(4, 8, device="meta"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compare_takes_models_with_state_of_any_kind():
    def body(m, x):
        m.count += 1
        m.seen = x if m.seen is None else torch.cat([m.seen, x])
        y = m.scripted(m.a(m.links @ x)) * min(1, m.count / 100) + torch.rand(8, generator=m.generator)
        return y.masked_fill(x > 0, -torch.inf)

    model = Net(body, count=0, scripted=torch.jit.script(nn.Linear(8, 8)), generator=torch.Generator())
    model.register_buffer("seen", None), model.register_buffer("links", torch.eye(4).to_sparse())
    assert mlpfuse.compare(model, lambda m: m(torch.randn(4, 8)), seconds=0).output_difference == 0
    assert not any(module._forward_pre_hooks for module in model.modules()) and model.count == 0


def test_a_layer_that_a_split_leaves_to_pytorch_does_not_count_as_fused(monkeypatch):
    monkeypatch.setattr(planner, "forced_spans", lambda *_: (Span(0, 2, "cuda"), Span(2, 3, "torch")))
    report = mlpfuse.explain(mlp(8, 16, 8, 32), torch.zeros(4, 8), **FORCED)
    assert report.chains[0].unfused == ("4",) and report.layer_counts == (2, 3) and report.flop_share == 0.5
