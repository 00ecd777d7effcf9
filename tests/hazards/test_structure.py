"""Models whose structure misleads a rewriter."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from tests.hazards.twins import (
    N_IN,
    N_OUT,
    WIDTH,
    Net,
    Twins,
    assert_same,
    fuse,
    infer,
    net,
    sequential,
    step,
    through,
)


def test_it_is_the_same_model(device):
    model = Net().to(device)
    params, keys, text, modules = (
        list(model.parameters()),
        list(model.state_dict()),
        repr(model),
        [*model.modules()],
    )
    assert fuse(model) is model
    step(model, torch.randn(3, N_IN, device=device))
    assert isinstance(model, Net) and repr(model) == text and list(model.state_dict()) == keys
    assert [*map(id, model.parameters())] == [*map(id, params)] and [*model.modules()] == modules


@pytest.mark.parametrize("second_user", ["before-activation", "after-activation"])
def test_an_intermediate_has_a_second_user(device, second_user):
    def forward(self, x):
        z = self.first(x)
        h = self.act(z)
        return (
            self.last(self.act(self.middle(h))) + (z if second_user == "before-activation" else h)[:, :N_OUT]
        )

    Twins(device, net(forward), fused=None).agree_always(fused=None)


def test_one_linear_is_called_twice(device):
    def forward(self, x):
        return self.middle(self.act(self.middle(x)))

    Twins(device, net(forward), x=torch.randn(5, WIDTH, device=device)).agree(infer)


def test_tied_weights(device):
    def build():
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        model[2].weight = model[0].weight
        return model

    twins = Twins(device, build, x=torch.randn(5, WIDTH, device=device))
    assert twins.model[2].weight is twins.model[0].weight


def test_one_activation_instance_is_shared(device):
    shared = nn.Tanh()
    Twins(device, lambda: sequential(lambda: shared)).agree(infer)


SEQUENTIAL_CHANGES = {
    "append": lambda model: model.append(nn.Softmax(-1)),
    "insert": lambda model: model.insert(2, nn.Softmax(-1)),
    "delete": lambda model: model.__delitem__(1),
    "pop": lambda model: model.pop(-1),
    "set": lambda model: model.__setitem__(3, nn.Softmax(-1)),
    "extend": lambda model: model.__iadd__(nn.Sequential(nn.Softmax(-1))),
}


@pytest.mark.parametrize("change", SEQUENTIAL_CHANGES)
def test_a_root_sequential_is_edited(device, change):
    twins = Twins(device, run=infer)
    twins.change(SEQUENTIAL_CHANGES[change])
    twins.agree(infer, fused=None)


@pytest.mark.parametrize(
    "derive", [lambda m: m[:], lambda m: m[:3], lambda m: m + nn.Sequential(nn.Flatten())]
)
def test_a_root_sequential_is_sliced_or_joined(device, derive):
    twins = Twins(device, run=infer)
    twins.agree(lambda model, x: infer(derive(model), x), fused=None)
    twins.agree(infer)


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x).roll(1, -1)


def test_a_linear_subclass_computes_something_else(device):
    def build():
        model = sequential()
        model[2] = Negated(WIDTH, WIDTH)
        return model

    Twins(device, build, fused=None).agree(infer, fused=None)


@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_hook_based_norms_leave_the_weight_stale(twins, norm):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        twins.change(lambda model: norm(model.middle))
    for _ in range(2):
        twins.change(lambda model: [param.data.add_(0.1) for param in model.middle.parameters()])
        twins.agree(fused=None)


def test_a_leading_in_place_activation_changes_the_callers_tensor(device):
    def run(model, x):
        x = x.clone()
        return infer(model, x), x

    twins = Twins(device, lambda: nn.Sequential(nn.ReLU(inplace=True), *sequential()), run=run)
    assert twins.agree(run)[1].min() == 0


def test_forward_assigns_and_appends(device):
    class Recording(Net):
        def __init__(self):
            super().__init__()
            self.count, self.history, self.body = 0, [], sequential()
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.count += 1
            self.seen += 1
            self.hidden = self.act(self.first(x))
            self.history.append(self.hidden.detach().sum())
            return self.last(self.act(self.middle(self.hidden))) * self.count + self.body(x)

    def run(model, x):
        return step(model, x), model.count, model.seen, model.hidden, model.history

    assert Twins(device, Recording, run=run).agree(run)[1] == 2


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: torch.randn_like(x),
        lambda x: torch.randn(N_IN).to(x.device),
        lambda x: torch.rand(()).item(),
        lambda x: random.random(),
        lambda x: np.random.rand(),
    ],
    ids=["like", "constant-shape", "item", "python", "numpy"],
)
def test_forward_draws_random_numbers(device, noise):
    def run(model, x):
        random.seed(0)
        np.random.seed(0)
        return [infer(model, x) for _ in range(3)], torch.rand(2), random.random(), np.random.rand()

    Twins(device, net(lambda self, x: self.chain(x + noise(x))), run=run, fused=None).agree(run, fused=None)


def test_numpy_scalars(device):
    Twins(device, net(lambda self, x: self.chain(x * np.float32(0.5)) / np.sqrt(2.0) + np.int64(1)))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.tanh(x)

    @staticmethod
    def backward(ctx, grad):
        return -7 * grad


def test_a_custom_function_keeps_its_backward(device):
    def between(self, x):
        return self.last(self.act(self.middle(Reversed.apply(self.first(x)))))

    Twins(device, net(between), fused=None)
    Twins(device, net(lambda self, x: Reversed.apply(self.chain(x))), fused=None)


@pytest.mark.parametrize("region", ["no_grad", "enable_grad", "autocast", "no-autocast"])
def test_an_inner_region(device, region):
    contexts = {
        "no_grad": torch.no_grad,
        "enable_grad": torch.enable_grad,
        "autocast": lambda: torch.autocast(device.type, torch.half),
        "no-autocast": lambda: torch.autocast(device.type, enabled=False),
    }

    def forward(self, x):
        with contexts[region]():
            h = self.act(self.first(x))
        return self.last(self.act(self.middle(h.float())))

    def under_autocast(model, x):
        with torch.autocast(device.type, torch.half):
            return model(x)

    twins = Twins(device, net(forward), fused=None, run=infer)
    twins.agree(fused=None, tolerance=4e-3 if region == "autocast" else None)
    twins.agree(through(under_autocast), fused=None, tolerance=4e-3)


def test_entry_by_another_method(device):
    class Field(Net):
        def forward(self, x):
            raise NotImplementedError

        def density(self, x):
            return self.chain(x).square()

    Twins(device, Field, run=through(lambda model, x: model.density(x)))


def test_lazy_layers(twins):
    def lazy(_):
        sizes = [nn.LazyLinear(WIDTH), nn.Tanh(), nn.LazyLinear(WIDTH), nn.Tanh(), nn.LazyLinear(N_OUT)]
        return nn.Sequential(*sizes).to(twins.device)

    twins.replace(lazy)
    fuse(twins.model)
    twins.agree(infer, fused=None)
    twins.agree_always()


def test_built_on_the_meta_device(twins):
    twins.model = fuse(copy.deepcopy(twins.plain).to("meta"))
    assert twins.model(twins.x.to("meta")).shape == (len(twins.x), N_OUT)
    twins.model.to_empty(device=twins.device).load_state_dict(twins.plain.state_dict())
    twins.agree_always()


def test_the_first_call_leaves_generators_gradients_and_statistics_alone(device):
    def build():
        return nn.Sequential(nn.BatchNorm1d(N_IN), nn.Dropout(0.5), *sequential())

    def run(model, x):
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        y = model(x)
        draws = torch.rand(3), torch.rand(3, device=device)
        return y, draws, [param.grad for param in model.parameters()], dict(model.named_buffers())

    twins = Twins(device, build, run=run)
    assert_same(twins.model[0].num_batches_tracked, torch.tensor(1, device=device))
