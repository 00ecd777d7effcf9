"""Beside the real tinycudann, with its checkpoints."""

import pytest
import torch

from mlpfuse import tcnn
from tests.chains import error
from tests.tcnn.recorded import SIZES, VALUES
from tests.tcnn.test_networks import FORMULAS, NETWORK, step

pytestmark = pytest.mark.tcnn


def agree(name, n_in, *arguments):
    import tinycudann

    real, ours = (getattr(package, name)(n_in, *arguments) for package in (tinycudann, tcnn))
    with torch.no_grad():
        real.params.uniform_(-0.15, 0.15)
    ours.load_state_dict(real.state_dict())
    x = torch.rand(512, n_in, device="cuda")
    (y, *grads), (expected, *theirs) = step(ours, x, scale=2**-6), step(real, x, scale=2**-6)
    assert y.dtype == expected.dtype and error(y, expected) < 5e-3
    # Both round in fp16, and so put some units on different sides of a kink.
    assert all((a - b).norm() <= 5e-2 * b.norm() + 1e-6 for a, b in zip(grads, theirs, strict=True))


@pytest.mark.parametrize("case", [*VALUES, *SIZES])
def test_each_encoding(case):
    agree("NetworkWithInputEncoding", case["n_in"], 3, case["config"], NETWORK)


@pytest.mark.parametrize("activation", FORMULAS)
def test_each_activation(activation):
    agree("Network", 5, 3, NETWORK | {"otype": "CutlassMLP", "activation": activation})
