"""The grid's kernel beside autograd on the torch ops in float64: in the interpreter without a GPU."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlpfuse.ir.grid import COEFFICIENTS, ENTRIES, FEATURES, interpolate
from mlpfuse.tcnn import kernels
from mlpfuse.tcnn.lookup import launch
from tests.chains import ON_GPU, assert_within_contract, error
from tests.hazards.twins import python
from tests.tcnn.test_encodings import GRID, filled

ROWS = 10_001 if ON_GPU else 70
SMOOTH = GRID | {"n_levels": 2, "interpolation": "Smoothstep"}


def points(module, device, rows=ROWS):
    """Clear of the cells' borders, where a derivative jumps."""
    x = 1.2 * torch.rand(rows, module.n_input_dims, device=device) - 0.1
    within = torch.stack([(x.double() * level.scale + 0.5) % 1 for level in module._encoder.table.levels])
    return x[((within - 0.5).abs() < 0.499).all(2).all(0)]


def derivatives(lookup, x, params, orders):
    """The result, and each order's gradients of a function of the order before."""
    x, params = x.detach().requires_grad_(), params.detach().requires_grad_()
    found = last = [lookup(x, params)]
    for _ in range(orders):
        total = sum((one / (1 + one.detach().abs().max())).add(0.3).sin().sum() for one in last)
        last = torch.autograd.grad(total, [x, params], create_graph=True)
        found = [*found, *last]
    return found


def assert_right(module, x, orders):
    grid, params = module._encoder, module.params
    ours = derivatives(grid, x, params, orders)
    plain, exact = (
        derivatives(lambda *given: interpolate(grid.table, *given), x.to(dtype), params.to(dtype), orders)
        for dtype in (torch.float32, torch.float64)
    )
    for found in zip(ours, plain, exact, strict=True):
        assert_within_contract(*found) if found[-1].any() else torch.testing.assert_close(found[0], found[1])


@settings(max_examples=4)
@given(
    n_in=st.integers(2, 4),
    features=st.sampled_from([2, 1, 8]),
    kind=st.sampled_from(["Hash", "Dense", "Tiled"]),
    interpolation=st.sampled_from(["Linear", "Smoothstep", "Nearest"]),
)
def test_any_grid_meets_the_contract_at_two_orders(device, n_in, features, kind, interpolation):
    config = {"type": kind, "interpolation": interpolation, "n_features_per_level": features, "n_levels": 2}
    module = filled(n_in, GRID | config)
    assert_right(module, points(module, device), 2)
    assert (module._encoder.table, 1, ENTRIES, torch.float32, module.params.device) in launch.kernels.made


@pytest.mark.parametrize(("interpolation", "orders"), [("Smoothstep", 4), ("Linear", 3), ("Nearest", 2)])
def test_higher_orders_and_those_that_vanish(device, launches, interpolation, orders):
    module = filled(2, GRID | {"n_levels": 1, "interpolation": interpolation})
    assert_right(module, points(module, device, 30), orders)
    assert (orders, COEFFICIENTS) in launches


def test_only_the_gradients_asked_for_are_computed(device, launches):
    module, x = filled(2, SMOOTH), torch.rand(9, 2, device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
    assert launches == [(0, FEATURES), (1, COEFFICIENTS)]
    torch.autograd.grad(slope.square().sum(), module.params)
    assert launches[2:] == [(1, ENTRIES)]


def test_in_deterministic_mode_pytorch_adds_to_the_table(device, launches, deterministic):
    module = filled(2, SMOOTH)
    assert_right(module, points(module, device), 2)
    assert {by for _, by in launches} == {FEATURES, COEFFICIENTS}


def test_batched_gradients(device):
    module, x = filled(2, SMOOTH), torch.rand(3, 2, device=device)

    def call(x, params):
        return torch.func.functional_call(module, {"params": params}, x)

    found = (torch.autograd.functional.jacobian(call, (x, module.params), vectorize=flag) for flag in (1, 0))
    torch.testing.assert_close(*found)


def test_strided_tensors_and_hooks_that_compress(device, launches):
    module, x = filled(2, SMOOTH, torch.float16), torch.randint(64, (2, 9), device=device).T / 64

    def gradient(x):
        return torch.autograd.grad(module(x).T.cumsum(1)[:, -1].sum(), module.params)[0]

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, lambda one: one):
        found = gradient(x)
    assert error(found, gradient(x.contiguous())) < 1e-6 and launches.count((0, ENTRIES)) == 2


def test_wild_coordinates_add_only_to_entries_that_the_torch_ops_do(device, launches):
    module, x = filled(2, SMOOTH), torch.rand(8, 2, device=device)
    x[:6, 0] = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -3e9, 7e8])
    results = module(x), interpolate(module._encoder.table, x, module.params)
    found = [(y, *torch.autograd.grad(y.sum(), module.params)) for y in results]
    torch.testing.assert_close(*found, equal_nan=True)
    assert len(launches) == 2


def test_points_from_inference_mode_can_train_the_table(device):
    module = filled(2, SMOOTH)
    with torch.inference_mode():
        x = torch.rand(9, 2, device=device)
    torch.testing.assert_close(
        *(torch.autograd.grad(module(one).sum(), module.params) for one in (x, x.clone()))
    )


def test_a_table_of_another_size_is_never_launched_on(device, launches):
    module = filled(2, SMOOTH)
    module.params.data = torch.zeros(len(module.params) + 2, device=device)
    assert not module(torch.rand(9, 2, device=device)).any() and not launches


def test_a_kernel_with_wrong_numbers_gives_way_to_the_torch_ops(device, monkeypatch):
    module, x, warnings = filled(2, SMOOTH), torch.rand(9, 2, device=device), []
    call = launch.Kernel.__call__
    monkeypatch.setattr(launch.Kernel, "__call__", lambda *args: call(*args) * 1.001)
    monkeypatch.setattr(kernels, "warn_once", lambda topic, message: warnings.append(message))
    monkeypatch.setattr(launch.kernels, "made", {})
    assert error(module(x), interpolate(module._encoder.table, x, module.params)) < 1e-6
    assert len(warnings) == 1 and "results differ" in warnings[0]


def test_it_compiles_with_one_access_for_each_entry():
    source = """
        import re, torch
        from mlpfuse.backends.device import INTERPRETER
        from mlpfuse.tcnn import composite, config
        from mlpfuse.tcnn.lookup.launch import build

        table = composite.read(config.Config("", {"otype": "HashGrid"}), 3).table
        for order, by in (0, 1), (0, 0), (1, 2):
            own = build(table, order, by, torch.float16, 25 * 2**20)
            ptx = own.compile(INTERPRETER).asm["ptx"]
            print(len(re.findall(r"(ld|atom|red)\\.global\\S*\\.v2\\.[bf]32", ptx)) / own.constant.group)
    """
    assert python(source, TRITON_INTERPRET="0", TRITON_STORE_BINARY_ONLY="0").split() == ["4.0"] * 3


def test_a_level_whose_corners_share_one_entry_passes_the_check(device, launches):
    module = filled(3, {"otype": "TiledGrid", "n_levels": 2, "per_level_scale": 2.0**15})
    x = torch.rand(9, 3, device=device, requires_grad=True)
    assert torch.autograd.grad(module(x).sum(), x)[0].isfinite().all() and (1, COEFFICIENTS) in launches
