"""A chain's packed weights: its parameters as the tensor cores read them. Offsets count lines of 16 bytes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from mlpfuse.ir.activations import IDENTITY, Activation
from mlpfuse.ir.workload import Layout, Workload
from mlpfuse.schedule.program import ABSENT
from mlpfuse.schedule.tiling import MAX_WHOLE_WIDTH, round_up

#: The packed weights start with one core of the constant 0.5.
CONSTANT_LINES = 8


@dataclass(frozen=True)
class Edge:
    """The values before the first layer, between two layers, or after the last."""

    width: int
    padded: int
    run: int  # How many neighbouring features one thread holds.
    sliced: bool  # The forward never holds these values whole.
    linear: bool
    plain_relu: bool
    gates: bool

    @property
    def unit(self) -> int:
        """Columns can be cut at multiples of this."""
        return max(16, 4 * self.run)


@dataclass(frozen=True)
class Layer:
    """Where a layer lies. The strides lead from a core of 8 x 8 weights to the next."""

    weight: int
    bias: int
    out_stride: int
    in_stride: int

    def moved(self, lines: int) -> Layer:
        return replace(
            self, weight=self.weight + lines, bias=ABSENT if self.bias == ABSENT else self.bias + lines
        )


@dataclass(frozen=True)
class Source:
    """Which of the call's parameters a layer is read from, and their strides in elements."""

    weight: int
    bias: int
    out_stride: int
    in_stride: int
    bias_stride: int
    vector: bool  # Eight weights can be loaded at once.


def _edge(width: int, padded: int, run: int, sliced: bool, activation: Activation) -> Edge:
    linear, gates = activation == IDENTITY, activation.definition.gates
    return Edge(width, padded, run, sliced, linear, activation.plain_relu, gates)


def _end(width: int, activation: Activation) -> Edge:
    padded = round_up(width, 16)
    run = next((run for run in (8, 4) if width % run == padded % (4 * run) == 0), 2)
    return _edge(width, padded, run, False, activation)


def edges_of(workload: Workload) -> tuple[Edge, ...]:
    *inner, last = workload.chain.layers
    widest_whole = 64 if len(inner) == 1 else MAX_WHOLE_WIDTH
    edges = [_end(workload.chain.widths[0], IDENTITY)]
    for layer in inner:
        sliced = layer.n_out > widest_whole
        # The backward takes a wide edge in slices of 128.
        unit = 128 if workload.training and layer.n_out > MAX_WHOLE_WIDTH else 64 if sliced else 16
        edges.append(_edge(layer.n_out, round_up(layer.n_out, unit), 2, sliced, layer.activation))
    return (*edges, _end(last.n_out, last.activation))


def weight_lines(edges: tuple[Edge, ...], layer: int) -> int:
    return edges[layer].padded * edges[layer + 1].padded // 8


@dataclass(frozen=True)
class PackedWeights:
    workload: Workload
    edges: tuple[Edge, ...]
    layers: tuple[Layer, ...]
    lines: int

    @classmethod
    def of(cls, workload: Workload, streamed: tuple[int, ...] = ()) -> PackedWeights:
        """Streamed layers come last, so that the rest is copied to shared memory in one piece."""
        chain, edges = workload.chain, edges_of(workload)
        depth, line = len(chain.layers), CONSTANT_LINES
        biases, weights = [ABSENT] * depth, [0] * depth
        for at, layer in enumerate(chain.layers):
            if layer.bias:
                biases[at], line = line, line + edges[at + 1].padded
        for at in sorted(range(depth), key=streamed.__contains__):
            weights[at], line = line, line + weight_lines(edges, at)
        # A slice of the inputs is contiguous after a sliced edge. Elsewhere a slice of the outputs is.
        strides = [
            (8, edges[at + 1].padded) if edges[at].sliced else (edges[at].padded, 8) for at in range(depth)
        ]
        layers = tuple(Layer(weights[at], biases[at], *strides[at]) for at in range(depth))
        return cls(workload, edges, layers, line)

    def constants(self) -> dict[str, Any]:
        """Those that every kernel of the chain has."""
        workload = self.workload
        return {
            "BFLOAT": workload.precision == "bf16",
            "WIDE_INPUT": workload.input_dtype == "fp32",
            "WIDE_OUTPUT": workload.output_dtype == "fp32",
            "WIDE_PARAMETERS": workload.param_dtype == "fp32",
            "EDGES": self.edges,
        }

    def gathering(self, layout: Layout) -> dict[str, Any]:
        """The constants of a kernel that packs the weights."""
        chain, sources = self.workload.chain, []
        strides = layout.param_strides or [(*shape[1:], 1) for shape in chain.param_shapes]
        for at, layer in enumerate(chain.layers):
            index = chain.param_index(at)
            out_stride, in_stride = strides[index]
            bias, bias_stride = (index + 1, strides[index + 1][0]) if layer.bias else (ABSENT, 0)
            vector = layout.params_aligned and in_stride == 1 and out_stride % 8 == layer.n_in % 8 == 0
            sources.append(Source(index, bias, out_stride, in_stride, bias_stride, vector))
        return self.constants() | {
            "LAYERS": self.layers,
            "SOURCES": tuple(sources),
            "PARAMETER_COUNT": len(chain.param_shapes),
            "WIDEST": max(edge.padded for edge in self.edges[1:]),
        }
