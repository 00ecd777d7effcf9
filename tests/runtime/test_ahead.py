"""A first call compiles the kernels of all its graphs side by side, and each only once."""

import gc
import threading
import weakref
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from mlpfuse.backends import compilers
from mlpfuse.runtime import ahead, runners
from tests.capture.helpers import Net, agree, fused_calls, mlp, twins


@pytest.fixture
def events(monkeypatch):
    """What is compiled ahead and of what is loaded, in order. All seems slow to compile."""
    seen, prepare = [], runners._prepare

    def precompile(request):
        threading.Event().wait(0.05)
        seen.append(("ahead", request))

    runners.forget()
    monkeypatch.setattr(ahead, "_CACHED_SECONDS", 0)
    monkeypatch.setattr(ahead, "_precompile", precompile)
    monkeypatch.setattr(runners, "_prepare", lambda one: seen.append(("loaded", one)) or prepare(one))
    return seen


def _three_in_a_row(m, ids):
    return m.third(m.second(m.first(m.embed(ids) + torch.rand(8, device=ids.device)).cumsum(0)).cumsum(0))


def _three(device):
    parts = {"first": mlp(8, 9, 8), "second": mlp(8, 10, 8), "third": mlp(8, 11, 8)}
    return twins(Net(_three_in_a_row, embed=nn.Embedding(4, 8), **parts).to(device))


@pytest.mark.parametrize("training", [False, True])
def test_later_graphs_compile_beside_the_first(training, events, device):
    (model, plain), ids = _three(device), torch.arange(4, device=device)
    for one in (model, plain):
        one.first[0].bias.requires_grad_(False)
    with torch.set_grad_enabled(training):
        agree(model, plain, ids)
    first_load = [kind for kind, _ in events].index("loaded")
    early = {request for _, request in events[:first_load]}
    assert early == {request for kind, request in events if kind == "loaded"} and len(early) == 3
    assert sum(fused_calls(model).values()) == 3


def test_a_forecast_keeps_no_tensor_alive(events, device):
    (model, _), ids = _three(device), torch.arange(4, device=device)
    held = weakref.ref(ids)
    gc.disable()
    try:
        with torch.no_grad():
            model(ids)
        del ids
        assert held() is None and ahead._outlook() is None
    finally:
        gc.enable()


def test_a_forecast_runs_none_of_the_models_own_code(events, device):
    (model, _), hook = _three(device), Mock(return_value=None)
    model.embed.register_forward_hook(hook)
    model(torch.arange(4, device=device))
    assert hook.call_count == 1 and sum(fused_calls(model).values()) == 3


def test_a_kernel_is_compiled_once_unless_it_failed():
    good, bad = Mock(), Mock(side_effect=[OSError("No space left on device"), None])
    with pytest.raises(OSError, match="No space"):
        compilers.fill_cache({bad: bad, good: good})
    for _ in range(2):
        compilers.fill_cache({bad: bad, good: good})
    assert (good.call_count, bad.call_count) == (1, 2)
