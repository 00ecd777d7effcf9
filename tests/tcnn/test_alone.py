"""Encodings without parameters as kernels of their own: emulated without a GPU."""

import copy

import pytest
import torch

from mlpfuse import tcnn
from mlpfuse.backends.cuda.graph.runner import Program
from mlpfuse.tcnn import alone, kernels
from tests.chains import assert_within_contract, needs_hopper
from tests.hazards.twins import cotangent
from tests.tcnn.test_encodings import composite, part

pytestmark = [needs_hopper, pytest.mark.usefixtures("cuda_kernels")]

HARMONICS = {"otype": "SphericalHarmonics"}
OTHERS = composite(
    part(1, {"otype": "Frequency", "n_frequencies": 5}),
    part(1, {"otype": "TriangleWave", "n_frequencies": 3}),
    part(1, {"otype": "OneBlob", "n_bins": 4}),
)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The rows of each, but for those of the checks."""
    found, real = [], Program.__call__

    def spy(self, tensors):
        rows = tensors[0].shape[:-1].numel()
        found.extend([rows] * (rows != alone._CHECKED_ROWS))
        return real(self, tensors)

    monkeypatch.setattr(Program, "__call__", spy)
    monkeypatch.setattr(alone, "serves", lambda device: True)
    return found


def assert_right(monkeypatch, config, run):
    found = run(copy.deepcopy(tcnn.Encoding(3, config, dtype=torch.float32)))
    monkeypatch.setenv("MLPFUSE_DISABLE", "1")
    twins = (run(tcnn.Encoding(3, config, dtype=dtype)) for dtype in (torch.float32, torch.float64))
    for parts in zip(found, *twins, strict=True):
        assert_within_contract(*parts)


@pytest.mark.parametrize(("config", "count"), [(HARMONICS, 1), (OTHERS, 3)])
def test_a_step_takes_one_kernel_each_way(device, monkeypatch, launches, config, count):
    x = torch.rand(3, 35, 2, device=device).permute(2, 1, 0).requires_grad_()

    def step(model):
        y = model(x).mul_(2)
        return y, *torch.autograd.grad(y, x, cotangent(y.float()).to(y.dtype))

    assert_right(monkeypatch, config, step)
    assert launches == [70] * 2 * count


def test_higher_and_batched_derivatives_are_torch_ops(device, monkeypatch, launches):
    x, seeds = torch.rand(70, 3, device=device, requires_grad=True), torch.rand(2, 70, 16, device=device)

    def step(model):
        y = model(x)
        batched = torch.autograd.grad(y, x, seeds.to(y.dtype), retain_graph=True, is_grads_batched=True)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return slope, *batched, *torch.autograd.grad(slope.square().sum(), x)

    assert_right(monkeypatch, HARMONICS, step)
    assert launches == [70, 70]


def test_wild_coordinates_spoil_only_their_own_rows(device, launches):
    model, x = tcnn.Encoding(3, HARMONICS), torch.rand(70, 3, device=device)
    expected = model(x)
    x[0, 0], x[1, 2] = torch.nan, torch.inf
    with torch.inference_mode():
        y = model(x.clone())
    assert torch.equal(y[2:], expected[2:]) and not y[:2].isfinite().all(1).any() and launches == [70, 70]


@pytest.mark.parametrize("grad", [False, True])
def test_points_from_inference_mode(device, launches, grad):
    model, x = tcnn.Encoding(3, HARMONICS), torch.rand(70, 3, device=device)
    with torch.inference_mode():
        points = x.clone()
    with torch.set_grad_enabled(grad):
        assert torch.equal(model(points), model(x)) and launches == [70, 70]


@pytest.mark.parametrize(
    "config", [{"otype": "Frequency", "n_frequencies": 21}, {"n_bins": 1}, {"n_bins": 512}]
)
def test_what_the_kernels_do_not_serve_is_torch_ops(device, launches, config):
    model = tcnn.Encoding(3, config)
    assert model(torch.rand(5, 3, device=device)).shape == (5, model.n_output_dims) and not launches


def test_a_kernel_that_is_wrong_gives_way(device, monkeypatch):
    said, real = [], Program.__call__
    monkeypatch.setattr(alone._kernels, "made", {})
    monkeypatch.setattr(kernels, "warn_once", lambda topic, message: said.append(message))
    monkeypatch.setattr(Program, "__call__", lambda *args: [real(*args)[0] * 1.001])
    x = torch.rand(70, 3, device=device)
    assert_right(monkeypatch, HARMONICS, lambda model: [model(x)])
    assert len(said) == 1 and "differ" in said[0]
