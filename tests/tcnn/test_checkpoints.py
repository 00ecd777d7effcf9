import copy

import pytest
import torch
from torch import nn

from mlpfuse import tcnn
from tests.hazards.twins import saved_and_loaded

pytestmark = pytest.mark.filterwarnings("ignore:level .* may have")

GRID = {"otype": "HashGrid", "n_levels": 2, "per_level_scale": 1.5}
NESTED = {"otype": "Composite", "nested": [{"otype": "Composite", "nested": [GRID]}]}
NETWORK = {"n_neurons": 16, "n_hidden_layers": 1}


@pytest.fixture(params=["alone", "nested"])
def make(request, monkeypatch):
    """Makes a model without a GPU, on a machine whose exp2 is off by a factor."""
    exp2 = torch.Tensor.exp2

    def made(seed, factor=1 - 2**-22):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(
                torch.Tensor, "exp2", lambda x: exp2(x) * (factor if x.dtype is torch.float32 else 1)
            )
            if request.param == "alone":
                return nn.Sequential(tcnn.Encoding(2, GRID, seed, torch.float32))
            return nn.Sequential(tcnn.NetworkWithInputEncoding(2, 1, NESTED, NETWORK, seed, torch.float32))

    return made


def test_a_checkpoint_loads_where_the_levels_are_rounded_alike(make):
    source, target, x = make(1), copy.deepcopy(make(2)), torch.rand(8, 2)
    state = saved_and_loaded(source.state_dict(), weights_only=True)
    target.load_state_dict(state)
    assert list(state) == ["0.params"] and torch.equal(target(x), source(x))


def test_one_that_was_rounded_otherwise_is_refused_and_the_whole_module_carries_over(make):
    source, target, x = make(1, 1 + 2**-22), make(2), torch.rand(8, 2)
    before = target(x)
    with pytest.raises(RuntimeError, match=r"0\.params: it has grid levels of \[25\] .* to \[24\]"):
        target.load_state_dict(saved_and_loaded(source.state_dict(), weights_only=True))
    assert torch.equal(target(x), before)
    whole = saved_and_loaded(source)
    whole.load_state_dict(source.state_dict())
    assert torch.equal(whole(x), source(x))


def test_without_a_gpu_one_that_does_not_say_is_refused(make):
    target = make(2)
    with pytest.raises(RuntimeError, match="depends on a GPU's rounding"):
        target.load_state_dict(dict(make(1).state_dict()))
    assert target.load_state_dict({}, strict=False).missing_keys == ["0.params"]


def test_such_a_grid_is_exported(make):
    model, x = make(1), torch.rand(8, 2)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize("growth", [1.501, 2.0])
def test_other_grids_take_any_checkpoint(growth):
    source, target = (tcnn.Encoding(2, GRID | {"per_level_scale": growth}, seed) for seed in (1, 2))
    target.load_state_dict(dict(source.state_dict()))
    assert torch.equal(target.params, source.params)
