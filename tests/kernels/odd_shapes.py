"""Launches every kernel on odd shapes. Run as a program, under compute-sanitizer."""

import sys
from dataclasses import replace

import torch

from mlpfuse import backends, tcnn
from mlpfuse.autotune.block_shapes import encoder_layer, normalised, radiance
from mlpfuse.backends import check
from mlpfuse.backends.check import sample
from mlpfuse.backends.device import gpu_of
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.workload import Layout, Workload
from tests.backends import test_blocks
from tests.blocks import edge_update, points
from tests.chains import gradients, output
from tests.tcnn.test_block import NETWORK, forced

CASES = [
    ([3, 33, 5], "fp16", "resident+recompute", Layout()),
    ([24, 64, 64, 7], "fp16", "resident+recompute", Layout(needs_grad=(False,) + (True,) * 6)),
    ([17, 300, 9], "fp16-autocast", "streamed+pair", Layout()),
    ([259, 40, 300, 20, 261], "bf16", "streamed+saved", Layout()),
    ([259, 100, 1], "tf32", "streamed-64", Layout("strided")),
    ([7, 130, 31], "fp32", "resident", Layout()),
    ([67, 131, 5], "fp16-autocast", "packed", Layout()),
    ([3, 257, 100, 5], "fp32", "layered", Layout()),
]
HOPPER_CASES = [
    ([3, 33, 48, 5], "fp16"),
    ([16, 256, 128, 80, 5], "bf16-autocast"),
    ([121, 500, 124], "fp16-autocast"),
    ([3, 33, 5], "fp32"),
    ([67, 270, 261, 1], "tf32"),
    ([259, 264, 7], "bf16"),
] * (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0))
BLOCKS = [
    (encoder_layer(21, 300, rate=0.25), (777,), "block"),
    (radiance(7, 33, "silu", 1, 1), (1,), "block-64"),
    (
        replace(normalised([3, 140, 20], "tanh", "batch_norm", channels_first=True), ragged=True),
        (3, 131),
        "block",
    ),
]
HOPPER_BLOCKS = [
    (edge_update(10, 24, summed=True), "bf16", "graph"),
    (edge_update(10, 24), "fp32", "projected"),
    (points([3, 70, 21]), "fp32", "graph"),
    (points([5, 21], "amax"), "tf32", "graph"),
    (replace(Graph.of(Chain.of([7, 133, 3], "silu")), members=3), "tf32", "graph"),
    (encoder_layer(21, 70, rate=0.25), "fp16-autocast", "graph"),
] * bool(HOPPER_CASES)

#: Dimensions and configs.
GRIDS = [
    (3, {"otype": "HashGrid", "n_levels": 6, "log2_hashmap_size": 9, "interpolation": "Smoothstep"}),
    (2, {"otype": "DenseGrid", "n_levels": 3, "n_features_per_level": 8}),
]
FUSED_GRIDS = GRIDS * bool(HOPPER_CASES)


def wild(n_in):
    x = torch.rand(777, n_in, device="cuda")
    x[:6, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -3e9, -0.7])
    return x


def is_finite_beside_wild_coordinates(module):
    x = wild(module.n_input_dims)
    (slope,) = torch.autograd.grad((y := module(x.requires_grad_())).sum(), x, create_graph=True)
    (y.sum() + slope.sum()).backward()
    return bool(y[6:].isfinite().all() and x.grad[6:].isfinite().all())


def is_finite_when_fused(n_in, config, dtype):
    """A step of the first order, and enough of the second for those to be fused as well."""
    model = forced(tcnn.NetworkWithInputEncoding(n_in, 2, config, NETWORK, dtype=dtype))
    model(wild(n_in).requires_grad_()).sum().backward()
    finite = [is_finite_beside_wild_coordinates(model) for _ in range(4)]
    return all(finite) and "order 2" in str(model)


def launch_all(grid_dtype):
    device, triton, launched = torch.device("cuda"), backends.get("triton"), 0
    for widths, mode, config, layout in CASES:
        workload = Workload.of(Chain.of(widths, "silu"), mode, training="+" in config or config == "layered")
        runner = triton.prepare(workload, device, config, layout)
        for kernel in runner._kernels.values():
            kernel.capacity = 2  # So that each program loops over several tiles.
        for rows in (1, 777):
            x, *params = sample(workload, rows, device)
            with runner.crowded():
                y = output(runner, x.T.contiguous().T if layout.input == "strided" else x, params)
                results = [y, *gradients(runner, y, x, params)] if workload.training else [y]
            launched += all(one.isfinite().all() for one in results if one is not None)
    for widths, mode in HOPPER_CASES:
        workload, cuda = Workload.of(Chain.of(widths, "silu"), mode, training=True), backends.get("cuda")
        runner = cuda.prepare(workload, device, *cuda.configs(workload, gpu_of(device)))
        for rows in (1, 777):
            x, *params = sample(workload, rows, device)
            with runner.crowded():
                y = output(runner, x, params)
                launched += all(one.isfinite().all() for one in (y, *gradients(runner, y, x, params)))
    for block, leading, config in BLOCKS:
        workload = Workload.of(block, "fp16-autocast", training=True)
        runner = triton.prepare(workload, device, config)
        results = test_blocks.step(runner, test_blocks.sample(workload, device, *leading))
        launched += all(one.isfinite().all() for one in results)
    for block, mode, config in HOPPER_BLOCKS:
        cuda, workload = backends.get("cuda"), Workload.of(block, mode, training=True)
        check.verify(cuda, cuda.prepare(workload, device, config), device)
        launched += 1
    launched += sum(is_finite_beside_wild_coordinates(tcnn.Encoding(*grid)) for grid in GRIDS)
    return launched + sum(is_finite_when_fused(*grid, grid_dtype) for grid in FUSED_GRIDS)


if __name__ == "__main__":
    print(f"finite results: {launch_all(getattr(torch, sys.argv[1]))}")
