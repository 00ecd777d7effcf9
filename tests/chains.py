"""Hypothesis strategies for chains, and small helpers that the kernel and dispatcher tests share."""

from itertools import pairwise

import pytest
import torch
from hypothesis import strategies as st

from mlpfuse.backends.autograd import Fused
from mlpfuse.backends.check import sample
from mlpfuse.ir import reference
from mlpfuse.ir.activations import ACTIVATIONS, Activation, activate
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.workload import MODES, Workload

ON_GPU = torch.cuda.is_available()

#: The interpreter has no bf16 arithmetic.
ALL_MODES = [pytest.param(mode, marks=[pytest.mark.gpu] * mode.startswith("bf16")) for mode in MODES]
HALF_MODES = [mode for mode in MODES if "16" in mode]

needs_hopper = pytest.mark.skipif(
    ON_GPU and torch.cuda.get_device_capability() != (9, 0), reason="the CUDA kernels need a Hopper card"
)

_OTHER_PARAMS = {"leaky_relu": 0.2, "softplus": 100.0, "sin": 30.0, "cos": 30.0}
#: The default, and another value where the kind has a parameter.
PARAMS = {
    kind: [one.default, _OTHER_PARAMS.get(kind, one.default / 2)] if one.default else [0.0]
    for kind, one in ACTIVATIONS.items()
}


@st.composite
def activations(draw, kinds=tuple(ACTIVATIONS)):
    kind = draw(st.sampled_from(kinds))
    gain, shift = draw(st.sampled_from([(1.0, 0.0), (1.0, 0.0), (1.0, 0.0), (1.5, 0.0), (1.0, -0.5)]))
    return Activation(kind, draw(st.sampled_from(PARAMS[kind])), gain=gain, shift=shift)


@st.composite
def chains(draw, max_layers=12):
    """Any chain that one kernel takes: narrow widths, and wide ones that are not neighbours."""
    depth = draw(st.sampled_from([n for n in (3, 2, 2, 3, 4, 5, 12) if n <= max_layers]))
    narrow = st.sampled_from([24, 64, 1, 3, 16, 33, 48] + [100, 128, 256] * (depth <= 4))
    widths = []
    for _ in range(depth + 1):
        wide = depth <= 4 and (not widths or widths[-1] <= 256) and draw(st.integers(0, 5)) == 5
        widths.append(draw(st.sampled_from([257, 320]) if wide else narrow))
    layers = []
    for n_in, n_out in pairwise(widths):
        # A second exponential would overflow fp16.
        has_exp = any(layer.activation.kind == "exp" for layer in layers)
        kinds = [kind for kind in reversed(ACTIVATIONS) if kind != "exp" or not (has_exp or n_in < 16)]
        layers.append(Layer(n_in, n_out, draw(st.booleans()), draw(activations(kinds))))
    return Chain(tuple(layers))


def run_chain(chain, x, params):
    """In the tensors' own dtype, under whatever autocast is active."""
    flat = iter(params)
    for layer in chain.layers:
        x = activate(
            torch.nn.functional.linear(x, next(flat), next(flat) if layer.bias else None), layer.activation
        )
    return x


def run_workload(workload, x, params):
    return reference.run(workload, [x, *params])[0]


def output(runner, x, params):
    return runner.forward([x, *params])[0][0]


def gradients(runner, grad, x, params):
    tensors = [x, *params]
    return Fused(runner).backward([grad], [tensors[at] for at in runner.reads], runner.forward(tensors)[1])


def error(found, exact):
    return ((found.double() - exact.double()).norm() / exact.double().norm()).item()


def assert_within_contract(found, plain, exact):
    assert found.dtype == plain.dtype
    assert found.shape == plain.shape
    assert error(found, exact) <= 2 * error(plain, exact) + 1e-6


def assert_right_in_every_band(runner, activation, identities):
    """Each band of inputs is held to the bound alone, so that large values cannot hide small ones."""
    bands = [(-1e-3, 0), (0, 1e-3), (-0.05, 0.05), (-1, 1), (-3, -1), (1, 3), (3, 8)]
    like = identities[0]
    x = torch.cat([torch.empty(16, 16, device=like.device).uniform_(*band) for band in bands]).to(like.dtype)
    ones = torch.ones_like(x)

    def by_torch(z):
        z = z.clone().requires_grad_()
        y = activate(z, activation)
        return y.detach(), torch.autograd.grad(y, z, ones.to(z.dtype))[0]

    ours = output(runner, x, identities), gradients(runner, ones, x, identities)[0]
    for found, plain, exact in zip(ours, by_torch(x), by_torch(x.double()), strict=True):
        for parts in zip(found.split(16), plain.split(16), exact.split(16), strict=True):
            if parts[2].any():
                assert_within_contract(*parts)
            else:
                assert not parts[0].any()


#: A last activation that autocast widens, a value before it, and the output's gradient.
WIDE_TAILS = [("softplus", -12, 1.6e5), ("softplus", -18, 1e4), ("exp", 10, 1e-8), ("exp", 11.5, 1e-3)]


def assert_right_in_a_wide_tail(prepare, device, kind, z, scale):
    """The gradient or the slope is beyond fp16's range, and their product is within it."""
    activation = Activation.of(kind)
    chain = Chain((Layer(16, 16, True, Activation("relu")), Layer(16, 1, True, activation)))
    workload = Workload.of(chain, "fp16-autocast", training=True).on(chain, output_dtype="fp32")
    runner, (x, *params) = prepare(workload), sample(workload, 1, device)
    params[2].zero_(), params[3].fill_(z)
    grad = torch.full((1, 1), scale, device=device)
    found = gradients(runner, grad, x, params)[-1]
    exact = torch.tensor(float(z), dtype=torch.float64, requires_grad=True)
    (scale * activate(exact, activation)).backward()
    assert found.item() == pytest.approx(exact.grad.item(), rel=2**-10)


def assert_right_over_very_many_rows(runner, device):
    """All terms of the last weight's gradient have one sign, so any bias in rounding their sum adds up."""
    x, *params = sample(runner.workload, 2**20, device)
    grad = (torch.rand(len(x), runner.workload.chain.widths[-1], device=device) / 2**10).half()

    def last_weight(x, grad):
        return gradients(runner, grad, x, params)[-2]

    assert error(last_weight(x.repeat(32, 1), grad.repeat(32, 1)), 32 * last_weight(x, grad)) < 2**-13


def exact_output(chain, x, params):
    return run_chain(chain, x.double(), [param.double() for param in params])
