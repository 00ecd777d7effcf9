"""Beside the real tinycudann, with its checkpoints."""

import pytest
import torch

from mlpfuse import tcnn
from mlpfuse.tcnn.composite import Composite
from tests.chains import error
from tests.tcnn.recorded import SIZES, VALUES
from tests.tcnn.test_networks import FORMULAS, NETWORK, step

pytestmark = pytest.mark.tcnn


def readers(encoder):
    """How many encodings take each dimension."""
    if not isinstance(encoder, Composite):
        return torch.ones(encoder.n_in)
    counts = torch.zeros(encoder.n_in)
    for part in encoder.parts:
        counts[part.first : part.first + part.encoder.n_in] += readers(part.encoder)
    return counts


def agree(name, n_in, *arguments):
    import tinycudann

    real, ours = (getattr(package, name)(n_in, *arguments) for package in (tinycudann, tcnn))
    with torch.no_grad():
        real.params.uniform_(-0.15, 0.15)
    ours.load_state_dict(real.state_dict())
    x = torch.rand(512, n_in, device="cuda")
    y, dx, dparams = step(ours, x, scale=2**-6)
    real_y, real_dx, real_dparams = step(real, x, scale=2**-6)
    assert y.dtype == real_y.dtype and error(y, real_y) < 5e-3
    # Each of tinycudann's encodings overwrites its columns of an uninitialised input gradient.
    columns = (readers(ours._encoder) == 1).nonzero().flatten().tolist()
    pairs = {f"input columns {columns}": (dx[:, columns], real_dx[:, columns])}
    pairs["params"] = dparams, real_dparams
    norms = {what: ((a - b).norm().item(), b.norm().item()) for what, (a, b) in pairs.items()}
    report = [f"the gradient of {what} is off by {off:.3g} of {of:.3g}" for what, (off, of) in norms.items()]
    # Both round in fp16, and so put some units on different sides of a kink.
    assert all(off <= 5e-2 * of + 1e-6 for off, of in norms.values()), "; ".join(report)


@pytest.mark.parametrize("case", [*VALUES, *SIZES])
def test_each_encoding(case):
    agree("NetworkWithInputEncoding", case["n_in"], 3, case["config"], NETWORK)


@pytest.mark.parametrize("config", [{"base_resolution": 25, "per_level_scale": 1.2}, {}])
def test_a_grid_whose_layout_depends_on_the_last_bit(config):
    agree("NetworkWithInputEncoding", 2, 3, {"otype": "DenseGrid", "n_levels": 12} | config, NETWORK)


@pytest.mark.parametrize("activation", FORMULAS)
def test_each_activation(activation):
    agree("Network", 5, 3, NETWORK | {"otype": "CutlassMLP", "activation": activation})
