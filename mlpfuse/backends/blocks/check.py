"""Checking a block runner's numbers against float64, beside PyTorch's own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mlpfuse.backends import check
from mlpfuse.backends.blocks.autograd import gradients
from mlpfuse.backends.blocks.reference import values
from mlpfuse.ir.graph import DROPOUTS
from mlpfuse.ir.reference import DTYPES, matmul_precision
from mlpfuse.ir.workload import PLAIN, BlockWorkload, Layout, storage

if TYPE_CHECKING:
    from mlpfuse.backends.triton.graph.runner import BlockRunner

PLANES = 2


def sample_params(workload: BlockWorkload, generator: torch.Generator) -> list[Tensor]:
    """Layers as ``nn.Linear`` starts them, and norms as training might leave them."""
    block, params = workload.chain, []
    for (at, role), shape in zip(block.param_names, block.param_shapes, strict=True):
        centre, bound = float(role in ("weight", "var")), 0.5
        if block.ops[at].kind == "linear":
            steepness = max(check.steepness(block.ops[user].activation) for user in (at, *block.users[at]))
            centre, bound = 0.0, 1 / math.sqrt(block.sizes[block.ops[at].args[0]]) / steepness
        param = torch.empty(shape, device=generator.device, dtype=DTYPES[workload.param_dtype])
        params.append(param.uniform_(centre - bound, centre + bound, generator=generator))
    return params


def _reference(
    workload: BlockWorkload, tensors: Sequence[Tensor], masks: Sequence[Tensor], precision: str
) -> tuple[list[Tensor], Tensor]:
    """The outputs in torch ops, and how near each row comes to a kink."""
    block = replace(workload.chain, channels_first=False)
    dtypes = [torch.float64 if precision == "fp64" else DTYPES[dtype] for dtype in workload.dtypes]
    for at in () if precision == "fp64" else block.where("linear"):
        dtypes[at] = DTYPES[storage(workload.precision)]
    found = values(block, tensors, masks, dtypes, check.linear_in(precision))
    nearest = torch.full(found[0].shape[:1], math.inf, device=found[0].device, dtype=torch.float64)
    for op in block.ops if precision == "fp64" else ():
        if check.has_kink(op.activation):
            nearest = torch.minimum(nearest, check.kink_distance(found[op.args[0]]))
    return [found[at] for at in block.outputs], nearest


def _squared_errors(
    runner: BlockRunner, device: torch.device, layout: Layout, rows: int, seed: int
) -> Tensor:
    """Rows: the outputs, then the gradients of each input and each op. Columns: as ``squares_of``."""
    workload, block = runner.workload, runner.workload.chain
    generator = torch.Generator(device).manual_seed(seed)

    def normal(at: int, mean: float = 0.0) -> Tensor:
        blank = torch.empty(rows, block.sizes[at], device=device, dtype=DTYPES[workload.dtypes[at]])
        return blank.normal_(mean, 1.0, generator=generator)

    def laid_out(matrices: Sequence[Tensor]) -> list[Tensor]:
        return [
            one.unflatten(0, (PLANES, -1)).mT.contiguous() if block.channels_first else one
            for one in matrices
        ]

    def add(row: int, ours: Tensor, theirs: Tensor, exact: Tensor) -> None:
        ours = ours.mT.flatten(0, 1) if ours.dim() == 3 else ours
        squares[row] += check.squares_of(ours, theirs, exact)

    inputs = [normal(at) for at in range(block.input_count)]
    params = check.with_strides(sample_params(workload, generator), layout)
    masks = [(normal(at) > -1).view(torch.uint8) for at in block.where(*DROPOUTS)]
    needs = [need and workload.training for need in runner.needs]
    leaves = [
        [
            cast(tensor.detach()).requires_grad_(need)
            for tensor, need in zip((*inputs, *params), needs, strict=True)
        ]
        for cast in (Tensor.double, Tensor.clone)
    ]
    squares = torch.zeros(1 + len(block.ops), 3, dtype=torch.float64, device=device)
    with torch.enable_grad(), matmul_precision("fp32" if workload.baseline == "fp32" else "fp16"):
        exact, nearest = _reference(workload, leaves[0], masks, "fp64")
        theirs, _ = _reference(workload, leaves[1], masks, workload.precision)
        tensors, masks = [*laid_out(inputs), *params], laid_out(masks)
        outputs, saved = runner.forward(tensors, masks)
        for parts in zip(outputs, theirs, exact, strict=True):
            add(0, *parts)
        if not workload.training:
            return squares
        grads = [check.off_kinks(normal(at, 0.25), nearest, workload.precision) for at in block.outputs]
        references = []
        for ends, own in zip((theirs, exact), leaves[::-1], strict=True):
            given = [grad.to(end.dtype) for grad, end in zip(grads, ends, strict=True)]
            references.append(torch.autograd.grad(ends, [leaf for leaf in own if leaf.requires_grad], given))
    ours = gradients(runner, laid_out(grads), tensors, masks, saved)
    owners = [*range(block.input_count), *(at for at, _ in block.param_names)]
    found = [(1 + owner, one) for owner, one in zip(owners, ours, strict=True) if one is not None]
    for (row, one), *others in zip(found, *references, strict=True):
        add(row, one, *others)
    return squares


def errors(
    runner: BlockRunner, device: torch.device, layout: Layout = PLAIN, rows: int | None = None
) -> check.Errors:
    """The runner's errors on random data. With planes, the rows are a multiple of 16."""
    block = runner.workload.chain
    rows = rows or (1008 if device.type == "cuda" else 48)
    # The error of a handful of numbers is a matter of luck, so the smallest get several draws.
    vectors = [block.sizes[at] for at, op in enumerate(block.ops) if op.params and op.kind != "linear"]
    smallest = min([*vectors, *(layer.n_in * layer.n_out for layer in block.layers)])
    with torch.autocast(device.type, enabled=False), torch.autograd.set_multithreading_enabled(False):
        draws = [
            _squared_errors(runner, device, layout, rows, seed) for seed in range(8 if smallest < 16 else 1)
        ]
    return check.relative(torch.stack(draws).sum(0), runner.workload.training)
