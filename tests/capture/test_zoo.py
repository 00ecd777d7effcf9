"""Every way of writing an MLP gives the original's results, and docs/models.md says which are fused."""

import re
from pathlib import Path

import pytest
import torch

import mlpfuse
from tests.capture.helpers import agree, fused_calls, outcome
from tests.zoo import CASES

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def _twins(name, device="cpu"):
    model, plain = CASES[name].build().to(device), CASES[name].build().to(device)
    plain.load_state_dict(model.state_dict())
    return mlpfuse.optimize(model, force=True, backends=["triton"]), plain


def _published(name):
    """The layers that are fused, and those that could be, as the coverage table has them."""
    fused, fusable = re.search(rf"^\| `{name}` \|[^|]*\| (\d+) \| (\d+) \|", PAGE.read_text(), re.M).groups()
    return int(fused), int(fusable)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_in_both_modes(name):
    model, plain = _twins(name)
    for training in (True, False):
        for rows in (8, 12):
            agree(model.train(training), plain.train(training), *CASES[name].inputs(rows))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    if _published(name)[0]:
        assert fused_calls(model)


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_run_what_the_coverage_table_says(name, device):
    model, plain = (net.eval() for net in _twins(name, device))
    args = [arg.to(device) for arg in CASES[name].inputs(4)]
    with torch.no_grad():
        torch.testing.assert_close(outcome(model, args), outcome(plain, args), rtol=1e-4, atol=1e-4)
        predicted = mlpfuse.explain(plain, args, force=True, backends=["triton"]).chains
    layers = {layer for chain in fused_calls(model) for layer in chain}
    assert (len(layers), CASES[name].linears_fusable) == _published(name)
    assert layers == {layer for entry in predicted if entry.backend == "triton" for layer in entry.layers}


def test_a_second_entry_point_is_fused(reference):
    model, plain = _twins("grid_field")
    x = torch.randn(4, 32)
    torch.testing.assert_close(model.occupancy(x), plain.occupancy(x))
    assert fused_calls(model) == {("geometry.0", "geometry.1"): 1}


def test_the_encoder_layer_keeps_its_fast_path_unless_forced():
    layer = CASES["builtin_encoder_layer"].build().eval()
    with torch.no_grad():
        (entry,) = mlpfuse.explain(layer, CASES["builtin_encoder_layer"].inputs(4)).chains
    assert (entry.layers, entry.widths, entry.backend) == (("linear1", "linear2"), (64, 256, 64), "torch")
    assert "own fused encoder layer" in entry.reason


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_with_padding_still_works_when_forced(device):
    encoder = torch.nn.TransformerEncoder(CASES["builtin_encoder_layer"].build(), 2).eval().to(device)
    x = torch.randn(2, 3, 64, device=device)
    padding = torch.tensor([[False, False, True], [False, False, False]], device=device)
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        actual = mlpfuse.optimize(encoder, force=True)(x, src_key_padding_mask=padding)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
