"""The CUDA backend behind ``optimize``, under autocast, beside the rest of PyTorch."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mlpfuse
from mlpfuse import dynamo
from mlpfuse.runtime import ops
from tests.chains import needs_hopper
from tests.hazards.test_cuda import replayed_training
from tests.hazards.twins import (
    TOLERANCE,
    Twins,
    assert_same,
    cotangent,
    gradients,
    infer,
    sequential,
    through,
)

pytestmark = [pytest.mark.gpu, needs_hopper]

HALF = TOLERANCE[torch.float16]


def streamed():
    return nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))


def generated():
    return nn.Sequential(nn.Linear(40, 272), nn.GELU(), nn.Linear(272, 272), nn.Tanh(), nn.Linear(272, 5))


def cast(model, x):
    with torch.autocast("cuda", torch.float16, cache_enabled=False):
        return model(x).float()


@pytest.fixture(params=[sequential, streamed, generated])
def twins(request, device):
    x = torch.randn(3, 700, request.param()[0].in_features, device=device)
    return Twins(device, request.param, run=through(cast), x=x, tolerance=HALF, backends=["cuda"])


def test_inputs_of_any_layout(twins):
    width = twins.x.shape[-1]
    wide = torch.randn(900, 3 * width + 8, device=twins.device)
    for x in (
        wide[:, :width],
        wide[:, 1 : width + 1],
        wide[:, : 3 * width : 3],
        twins.x.transpose(0, 1),
        wide[0, :width],
    ):
        twins.agree(lambda model, x: infer(lambda x: cast(model, x), x), x, tolerance=HALF)
    assert set(mlpfuse.activity(twins.model).chains[0].calls) == {"cuda"}


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(twins, reentrant):
    twins.agree(through(lambda model, x: checkpoint(cast, model, x, use_reentrant=reentrant)), tolerance=HALF)


def test_a_change_of_weights_before_the_backward(twins):
    def run(model, x):
        model.zero_grad()
        y = cast(model, x)
        with torch.no_grad():
            model[-1].weight.mul_(2)
        y.backward(cotangent(y))
        return gradients(model)

    twins.agree(run, tolerance=HALF)
    twins.agree(through(cast), tolerance=HALF)


def test_frozen_layers(twins):
    twins.change(lambda model: model[0].requires_grad_(False))
    twins.agree(through(cast), tolerance=HALF)


def test_a_captured_training_step(twins):
    class Cast(nn.Sequential):
        def forward(self, x):
            return cast(self[0], x)

    (ours, launched), (theirs, _) = (
        replayed_training(Cast(one), twins.x) for one in (twins.model, twins.plain)
    )
    assert_same(ours, theirs, HALF)
    assert launched >= 3


def test_a_thread_that_has_made_no_cuda_call(twins):
    twins.change(nn.Module.half)
    x, found = twins.x.half(), []
    expected = twins.agree(infer, x)
    infer(twins.model, x)  # Leaves its buffers in the allocator's cache.
    thread = threading.Thread(target=lambda: found.append(infer(twins.model, x)))
    thread.start()
    thread.join()
    assert torch.equal(found[0], expected)


def test_under_torch_compile(twins):
    torch.compiler.reset()
    ops.calls.clear()
    options = {"force": True, "backends": ["cuda"]}
    twins.model = torch.compile(copy.deepcopy(twins.plain), backend=dynamo.backend, options=options)
    twins.agree(lambda model, x: list(through(cast)(model, x).values()), tolerance=HALF)
    assert ops.calls == {"cuda": 1, "cuda backward": 1}


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_celu_trains_fused(device, backend):
    def build():
        return nn.Sequential(
            nn.Linear(32, 64), nn.CELU(0.1), nn.Linear(64, 48), nn.CELU(2.0, inplace=True), nn.Linear(48, 3)
        )

    x = torch.randn(700, 32, device=device)
    twins = Twins(device, build, run=through(cast), x=x, tolerance=HALF, backends=[backend])
    assert set(mlpfuse.activity(twins.model).chains[0].calls) == {backend}
