"""tinycudann's encodings in the generated kernels: emulated without a GPU."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlpfuse.backends import check
from mlpfuse.backends.autograd import Fused
from mlpfuse.backends.derivatives import check as derivative_check
from mlpfuse.backends.derivatives.derivative import Derivative, Part
from mlpfuse.ir import reference
from mlpfuse.ir.workload import Workload
from tests.backends.test_cuda_graph import CUDA, meets_the_contract, prepare
from tests.backends.test_cuda_indexing import assert_right, results
from tests.blocks import SMALL_GRID, field
from tests.chains import ON_GPU, needs_hopper

pytestmark = [needs_hopper, pytest.mark.usefixtures("cuda_kernels")]

SMOOTH = SMALL_GRID | {"otype": "HashGrid", "interpolation": "Smoothstep"}
PARAMETER_FREE = {
    "otype": "Composite",
    "nested": [
        {"otype": "Frequency", "n_dims_to_encode": 3, "n_frequencies": 12},
        {"otype": "TriangleWave", "n_dims_to_encode": 2, "n_frequencies": 5},
        {"otype": "OneBlob", "n_dims_to_encode": 2, "n_bins": 4},
        {"otype": "SphericalHarmonics", "degree": 3},
    ],
}


def trained(graph, mode="fp32"):
    workload = Workload.of(graph, mode, training=True)
    return replace(workload, input_dtypes=("fp32",) * graph.input_count)


GRID = trained(field(SMOOTH))


@pytest.mark.parametrize("mode", ["fp32", "tf32", "fp16-autocast", "bf16-autocast"][: 4 if ON_GPU else 1])
@pytest.mark.parametrize(
    ("config", "n_in"),
    [
        ({"otype": "Frequency", "n_frequencies": 20}, 2),
        ({"otype": "TriangleWave"}, 3),
        ({"otype": "OneBlob", "n_bins": 32}, 3),
        ({"otype": "SphericalHarmonics", "degree": 8}, 3),
    ],
)
def test_an_encoding_meets_the_contract(device, config, n_in, mode):
    meets_the_contract(trained(field(config, n_in), mode), device)


@settings(max_examples=12 if ON_GPU else 3)
@given(
    n_in=st.sampled_from([4, 2, 3]),
    features=st.sampled_from([8, 1, 4, 2]),
    levels=st.sampled_from([9, 2]),
    kind=st.sampled_from(["Hash", "Tiled"]),
    interpolation=st.sampled_from(["Linear", "Smoothstep", "Nearest"]),
    mode=st.sampled_from(["fp16-autocast", "fp32"]),
)
def test_any_grid_meets_the_contract(device, n_in, features, levels, kind, interpolation, mode):
    config = {
        "type": kind,
        "interpolation": interpolation,
        "n_features_per_level": features,
        "n_levels": levels,
    }
    meets_the_contract(trained(field(SMOOTH | config, n_in), mode), device)


@pytest.mark.parametrize(("config", "n_in"), [(SMOOTH, 2), (PARAMETER_FREE, 10)])
def test_a_second_derivative_by_coordinates_tables_and_weights(device, config, n_in):
    graph = field(config, n_in)
    function = Derivative(trained(graph), CUDA, device)
    for count in (graph.input_count, len(function.dtypes)):
        slots, present = tuple(range(len(function.dtypes))), (True,) * len(function.output_dtypes)
        function = function.gradient((Part(function, slots, present),), tuple(range(count)))
    assert function.order == 2 and function.refusal is None
    derivative_check.verify(function, function.compile())


def test_a_table_too_large_for_copies_of_its_gradient(device):
    workload = trained(field({"otype": "HashGrid", "n_levels": 3, "log2_hashmap_size": 14}, constant=True))
    assert [op.grid.copies for op in workload.graph.ops if op.grid] == [1]
    meets_the_contract(workload, device)


def test_rows_in_pieces_and_rows_that_are_computed_again_are_added_once(device):
    runner = prepare(GRID, device)
    with runner.crowded():
        assert_right(runner, check.sample(GRID, 300, device))


def test_wild_coordinates_touch_only_the_entries_that_the_torch_ops_do(device):
    runner, tensors = prepare(GRID, device), check.sample(GRID, 9, device)
    for wild in ([1e30, -3e9, 7e8, -0.7, 1.5], [math.nan, math.inf, -math.inf]):
        tensors[0][: len(wild), 1] = torch.tensor(wild)
        found = (
            results(run, [one.detach() for one in tensors], GRID.graph.trainable, torch.float32)
            for run in (Fused(runner), lambda given: reference.run(GRID, given))
        )
        torch.testing.assert_close(*found, equal_nan=True)
