import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlpfuse import tcnn
from tests.chains import error
from tests.tcnn.recorded import SIZES, VALUES, noise

GRID = {"otype": "Grid", "n_levels": 3, "base_resolution": 3, "per_level_scale": 1.7, "log2_hashmap_size": 5}


def filled(n_in, config, dtype=torch.float32):
    module = tcnn.Encoding(n_in, config, dtype=dtype)
    module.load_state_dict({"params": noise(len(module.params))})
    return module


def part(count, config):
    return {"n_dims_to_encode": count, **config}


@pytest.mark.parametrize("case", VALUES)
def test_outputs_and_input_gradients_are_tinycudanns(case, device, monkeypatch):
    # They were recorded on a CPU, with its exp2.
    monkeypatch.setattr("mlpfuse.tcnn.grid.gpu_exp2", lambda x: x.double().exp2().float())
    module = filled(case["n_in"], case["config"])
    assert len(module.params) == case["n_params"]
    x = (torch.tensor(case["x"], device=device).view(-1, case["n_in"]) / 4096).requires_grad_()
    y = module(x)
    (dx,) = torch.autograd.grad(y, x, noise(y.numel()).view_as(y).to(device))
    for found, key in ((y, "y"), (dx, "dx")):
        expected = torch.tensor(case[key]).view_as(found)
        assert ((found.cpu() - expected).norm(dim=1) <= 2e-5 * (1 + expected.norm(dim=1))).all()


@pytest.mark.parametrize("case", SIZES)
def test_sizes_are_tinycudanns(case, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda *_, **__: None)
    n_in, config = case["n_in"], case["config"]
    alone = tcnn.Encoding(n_in, config)
    whole = tcnn.NetworkWithInputEncoding(n_in, case["n_out"], config, case["network"])
    assert (alone.n_output_dims, len(alone.params)) == (case["width"], case["n_params"])
    assert len(whole.params) == case["n_params_with_network"]
    assert alone(torch.rand(2, n_in)).shape == (2, case["width"])


@settings(max_examples=12)
@given(
    n_in=st.integers(2, 4),
    kind=st.sampled_from(["Hash", "Dense", "Tiled"]),
    interpolation=st.sampled_from(["Smoothstep", "Linear", "Nearest"]),
)
def test_a_grid_has_second_derivatives_by_inputs_and_parameters(device, n_in, kind, interpolation):
    module = filled(n_in, GRID | {"type": kind, "interpolation": interpolation}, torch.float64).double()

    def call(x, params):
        return torch.func.functional_call(module, {"params": params}, x)

    operands = torch.rand(3, n_in, dtype=torch.float64, device=device).requires_grad_(), module.params
    assert torch.autograd.gradcheck(call, operands, fast_mode=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(call, operands, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("kind", ["Hash", "Dense", "Tiled"])
def test_a_wild_coordinate_stays_in_the_table_and_in_its_row(kind, device):
    module, x = filled(2, GRID | {"type": kind}), torch.rand(8, 2, device=device)
    before = module(x)
    x[:6, 0] = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -3e9, 7e8])
    y = module(x)
    assert y[:3].isnan().all() and (y[3:].abs() <= 1).all() and torch.equal(y[6:], before[6:])


def test_a_grid_trains_after_inference_mode_and_after_export(device, monkeypatch):
    module, x = filled(2, GRID | {"base_resolution": 7}), torch.rand(4, 2, device=device)
    monkeypatch.setenv("MLPFUSE_DISABLE", "1")
    unfused = filled(2, GRID | {"base_resolution": 7})
    exported = torch.export.export(module, (x,)).module()
    with torch.inference_mode():
        expected = module(x)
    (y := module(x.requires_grad_())).sum().backward()
    assert torch.equal(y, expected) and torch.equal(exported(x), unfused(x)) and x.grad.any()


def test_a_composite_pads_so_that_a_grid_starts_on_a_multiple_of_its_features(device):
    harmonics, grid = {"otype": "SphericalHarmonics", "degree": 3}, GRID | {"n_features_per_level": 4}
    nested = [part(3, harmonics), part(2, grid), {"otype": "Identity", "scale": 2, "offset": -1}]
    x = torch.rand(5, 7, device=device)
    pieces = torch.ones_like(x[:, :3]), filled(3, harmonics)(x[:, :3]), filled(2, grid)(x[:, 3:5])
    expected = torch.cat([*pieces, 2 * x[:, 5:] - 1], 1)
    assert torch.equal(filled(7, {"otype": "Composite", "nested": nested})(x), expected)


@pytest.mark.parametrize(("reduction", "combine"), [("Sum", torch.add), ("Product", torch.mul)])
def test_a_composite_reduces_grids_over_shared_dimensions(reduction, combine, device):
    nested = [part(2, GRID | {"dims_to_encode_begin": first}) for first in (0, 1)]
    module, x = filled(3, {"otype": "Composite", "nested": nested, "reduction": reduction}), torch.rand(5, 3)
    planes = [tcnn.Encoding(2, GRID, dtype=torch.float32) for _ in nested]
    for plane, table in zip(planes, module.params.chunk(2), strict=True):
        plane.load_state_dict({"params": table})
    assert torch.equal(module(x), combine(planes[0](x[:, :2]), planes[1](x[:, 1:])))


def test_the_gradient_of_a_shared_dimension_is_a_sum_and_that_of_an_unused_one_is_zero(device):
    nested = [part(2, {"otype": "Identity", "scale": 2 + at, "dims_to_encode_begin": at}) for at in (0, 1)]
    x = torch.rand(5, 4, device=device, requires_grad=True)
    filled(4, composite(*nested))(x).sum().backward()
    assert x.grad.tolist() == [[2, 5, 3, 0]] * 5


@pytest.mark.parametrize("case", VALUES[2::2])
def test_any_leading_dimensions_and_none_of_autocast(case, device):
    module, x = filled(case["n_in"], case["config"], None), torch.rand(6, case["n_in"], device=device)
    y = module(x)
    assert y.dtype == torch.float16 and error(y, filled(case["n_in"], case["config"])(x)) < 5e-4
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(module(x.view(2, 3, -1)), y.view(2, 3, -1)) and torch.equal(module(x[0]), y[0])
    (empty := module(x[:0].requires_grad_())).sum().backward()
    assert empty.shape == (0, module.n_output_dims)
    assert module.params.grad is not None  # DDP waits for it, even where it is empty.


def composite(*nested, **others):
    return {"otype": "Composite", "nested": list(nested), **others}


def endless():
    config = composite()
    config["nested"].append(config)
    return config


@pytest.mark.parametrize(
    ("n_in", "config", "words"),
    [
        (3, {"otype": "Hash"}, "encoding_config['otype'] must be one of Grid, HashGrid,"),
        (3, '{"otype": "Grid"}', "encoding_config must be a dict, not str"),
        (0, {}, "['n_input_dims'] must be a whole number from 1"),
        (5, GRID, "takes 2 to 4 dimensions, not 5"),
        (3, GRID | {"interpolation": "Cubic"}, "one of Nearest, Linear, Smoothstep, not 'Cubic'"),
        (3, GRID | {"n_levels": "16"}, "['n_levels'] must be a whole number from 1 to 128, not '16'"),
        (3, GRID | {"n_levels": 2.5}, "not 2.5"),
        (3, GRID | {"n_features_per_level": 3}, "one of 1, 2, 4, 8"),
        (3, GRID | {"n_features": 8}, "['n_levels'] must be left out"),
        (3, {"otype": "Grid", "n_features": 7}, "a multiple of the 2 features"),
        (3, GRID | {"per_level_scale": 0}, "['per_level_scale'] must be positive"),
        (3, GRID | {"per_level_scale": math.nan}, "a finite number"),
        (3, {"otype": "Grid", "n_levels": 100}, "within 2^31 cells"),
        (3, GRID | {"hash": "Rng"}, "one of CoherentPrime"),
        (3, {"otype": "Grid", "n_levels": 24, "log2_hashmap_size": 31, "n_features_per_level": 8}, "GiB"),
        (2, {"otype": "SphericalHarmonics"}, "takes 3 dimensions, not 2"),
        (2, {"n_bins": 12}, "a power of two"),
        (2, {"otype": "Composite"}, "a list of encodings, and is missing"),
        (4, composite(part(3, {}), part(2, {})), "['nested'][1]['n_dims_to_encode'] must be at most 1"),
        (4, composite({}, {}), "unless it alone takes the rest"),
        (4, composite(part(1, {}), {}, reduction="Sum"), "of the widths [16, 48]"),
        (4, endless(), "over 8 deep"),
    ],
)
def test_an_error_names_the_key_and_the_choices(n_in, config, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        tcnn.Encoding(n_in, config)
