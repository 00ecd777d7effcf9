"""The kernels of each layer of a chain, and what each is specialised on."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mlpfuse.backends.triton.launch import Build, Pointer
from mlpfuse.backends.triton.layers.halves import BACKWARD_PLANES, FORWARD_PLANES, split_kernel
from mlpfuse.backends.triton.layers.kernels import last_vjp_kernel, layer_kernel, layer_sums_kernel
from mlpfuse.backends.triton.pack import pack_kernel
from mlpfuse.backends.triton.sums import reduce_kernel
from mlpfuse.ir.activations import IDENTITY, Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.workload import Layout, Workload
from mlpfuse.schedule import tiling as cut
from mlpfuse.schedule.program import NO_BIAS, Edge, Matrix, Packing, Program, Step
from mlpfuse.schedule.tiling import Tiling

VALUES, HALVES = Pointer("fp32"), Pointer("fp16")

# The figures are microseconds for 2^18 rows on an H100.
#: Several small programs hide each other's waits (442 against 587 for the input gradient at width 256).
_MATMUL = Tiling(64, 4, 2, whole_width=128, slice=64)
#: With twice the planes, half the slice takes the same shared memory.
_FORWARD = replace(_MATMUL, slice=32)
_SUMS = Tiling(64, 8, 3, whole_width=128)
#: Also for rows that are not aligned (170 against 437 from 63 to 256).
_SMALL_SUMS = Tiling(64, 4, 3, whole_width=64)


@dataclass(frozen=True)
class LayerProgram(Program):
    """One layer, with its parameters at offsets from its weight."""

    #: What the backward knows of the last edge's activation: its "output", "sign" or "derivative".
    keeps: str = ""
    tops_given: int = 0  # For each row of the source, how many maxima of slices the kernel before has left.
    gives_tops: bool = False
    block: int = Packing.block

    @property
    def careful(self) -> LayerProgram:
        """For the tiles that are computed again. Thin slices keep that path from crowding the usual one."""
        return replace(self, edges=(replace(self.edges[0], tile=16), self.edges[1]))

    @property
    def exponents(self) -> Matrix:
        return Matrix(0, 0, 1, self.steps[0].weight.n_out, 0, 1)


@dataclass(frozen=True)
class Splitting:
    """The packed weights that are split into halves: each layer's, and in training their transposes."""

    matrices: tuple[Matrix, ...]
    layers: int
    size: int
    rows: int = 256
    columns: int = 16
    slice: int = _MATMUL.slice  # The products that are summed inside the tensor cores.

    @property
    def planes(self) -> int:
        return int(FORWARD_PLANES + BACKWARD_PLANES * (len(self.matrices) > self.layers))

    @property
    def strips(self) -> int:
        return max(matrix.n_out for matrix in self.matrices) // self.columns


def _kept(activation: Activation, *, last: bool) -> str:
    """No more than PyTorch saves. The chain's own output is the caller's to change."""
    if activation == IDENTITY:
        return ""
    if activation.saves_output and not last:
        return "output"
    return "sign" if activation.plain_relu else "derivative"


def _matmul(chain: Chain, index: int, step: Step, *, keeps: bool, backward: bool = False) -> Build:
    layer, last = chain.layers[index], index + 1 == len(chain.layers)
    tiling = _MATMUL if backward else _FORWARD
    edges = (
        Edge(layer.n_in, min(cut.padded(layer.n_in), tiling.slice), "fp32"),
        Edge(layer.n_out, min(cut.padded(layer.n_out), tiling.whole_width), "fp32", layer.activation),
    )
    program = LayerProgram(
        edges,
        (step,),
        "fp32",
        tiling.rows,
        backward=backward,
        unbiased=not backward,
        keeps=_kept(layer.activation, last=last) if keeps else "",
        tops_given=-(-layer.n_in // tiling.whole_width) if index else 0,
        gives_tops=not last,
    )
    kept = Pointer("i8") if program.keeps == "sign" else VALUES
    arguments = (VALUES, VALUES, kept, (VALUES, VALUES), VALUES, HALVES, "i32", "i32", "i64", "i32")
    return Build(layer_kernel, arguments, program, *tiling.launch)


def _reversed(chain: Chain) -> Chain:
    """The layers that a gradient passes, each with the activation whose derivative follows it."""
    before = (IDENTITY, *(layer.activation for layer in chain.layers))
    layers = [Layer(one.n_out, one.n_in, False, act) for one, act in zip(chain.layers, before, strict=False)]
    return Chain(tuple(reversed(layers)))


def _sums(workload: Workload, step: Step, needs: tuple[bool, ...]) -> tuple[Build, Build]:
    """For a single layer: the kernel of its partial sums, and the one that adds them up."""
    widths, reduction = workload.chain.widths, cut.reduction(workload, needs)
    misaligned = any(width > 16 and width % 4 for width in widths)
    tiling = _SMALL_SUMS if misaligned or max(widths) <= 64 else _SUMS
    edges = tuple(Edge(width, min(cut.padded(width), tiling.whole_width), "fp32") for width in widths)
    program = cut.with_sums(Program(edges, (step,), "fp32", tiling.rows), reduction, needs)
    return (
        Build(layer_sums_kernel, (VALUES, VALUES, VALUES, "i64"), program, *tiling.launch),
        Build(reduce_kernel, (VALUES, (VALUES,) * sum(needs), "i32"), reduction),
    )


def builds(workload: Workload, layout: Layout) -> dict[str, Build]:
    """Besides ``pack``, ``split`` and ``last``, a role is a word and the index of a layer."""
    chain, packing, training = workload.chain, cut.packing(workload, layout), workload.training
    needs, depth = layout.needed(workload), len(chain.layers)
    given = (Pointer("fp32", layout.params_aligned),) * len(chain.param_shapes)
    weights = [packing.targets[chain.param_index(index)] for index in range(depth)]
    weights += [weight.transposed for weight in weights if training]
    found = {
        "pack": Build(pack_kernel, (VALUES, given), packing),
        "split": Build(split_kernel, (VALUES, HALVES), Splitting(tuple(weights), depth, packing.size)),
    }
    for index in range(depth):
        start, stop = chain.param_index(index), chain.param_index(index + 1)
        own = packing.targets[start:stop]
        weight, *bias = (replace(one, offset=one.offset - own[0].offset) for one in own)
        step, back = Step(weight, bias[0] if bias else NO_BIAS), Step(weight.transposed)
        found[f"forward {index}"] = _matmul(chain, index, step, keeps=training)
        if training and any(needs[: 1 + start]):
            found[f"input {index}"] = _matmul(
                _reversed(chain), depth - 1 - index, back, keeps=True, backward=True
            )
        if training and any(wanted := needs[1 + start : 1 + stop]):
            found[f"sums {index}"], found[f"reduce {index}"] = _sums(
                workload.span(index, index + 1), step, wanted
            )
    if (last := found[f"forward {depth - 1}"]).constant.keeps:
        found["last"] = Build(last_vjp_kernel, (VALUES, last.arguments[2], VALUES, "i64"), last.constant)
    return found
