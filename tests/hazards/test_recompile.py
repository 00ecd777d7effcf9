"""What makes Dynamo compile the plain model again must do so for the optimized one."""

import sys

import pytest
import torch
from torch import nn

from tests.hazards.twins import N_IN, Twins, infer

HERE = sys.modules[__name__]


def scaled_relu(gain):
    return lambda z: z.relu() * gain


FUNCTION, CLOSURE, KIND = torch.relu, scaled_relu(2.0), nn.ReLU


def model_class():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(N_IN, N_IN), nn.Tanh(), nn.Linear(N_IN, N_IN))
            self.first, self.second = nn.Linear(N_IN, N_IN), nn.Linear(N_IN, N_IN)
            self.gains, self.closure = {"first": 2.0}, scaled_relu(2.0)

        shift = property(lambda self: 1.0)

        def method(self, z):
            return z.tanh()

        def forward(self, x):
            first, second = self.first, self.second
            for activation in (FUNCTION, CLOSURE, KIND(), self.closure, self.method):
                x = x + second(activation(first(x)))
            for gain in self.gains.values():
                x = x * gain
            return self.layers(x + self.shift)

    return Model


CHANGES = {
    "an appended layer": lambda m, patch: m.layers.append(nn.Sigmoid()),
    "a reordered Sequential": lambda m, patch: m.layers._modules.update({"1": m.layers._modules.pop("1")}),
    "a new key": lambda m, patch: m.gains.update(second=3.0),
    "a method on the instance": lambda m, patch: setattr(m, "method", torch.sin),
    "a property": lambda m, patch: patch(type(m), "shift", property(lambda self: 3.0)),
    "a closure of the same code": lambda m, patch: setattr(m, "closure", scaled_relu(5.0)),
    "a global function": lambda m, patch: patch(HERE, "FUNCTION", torch.tanh),
    "a global closure": lambda m, patch: patch(HERE, "CLOSURE", scaled_relu(5.0)),
    "a global class": lambda m, patch: patch(HERE, "KIND", nn.Tanh),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_a_compiled_call_takes_effect(device, monkeypatch, name):
    torch.compiler.reset()
    twins = Twins(device, model_class(), run=infer)
    compiled = torch.compile(twins.model, backend="eager", fullgraph=True)

    def run(model, x):
        return infer(compiled if model is twins.model else model, x)

    before = twins.agree(run)
    twins.change(lambda model: CHANGES[name](model, monkeypatch.setattr))
    assert not torch.allclose(twins.agree(run), before)
