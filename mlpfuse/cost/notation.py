"""The short text that stands for a workload in a table."""

from __future__ import annotations

import functools
import re
from typing import Any, get_args

from mlpfuse.ir.activations import IDENTITY, Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.workload import MODES, DType, Precision, Workload, storage

MAX_WIDTH = 2**31

_LAYER = re.compile(r"([0-9]{1,10})(b?)(?::([a-z_]+(?:\([^()]*\))?))?")
_MODE_NAMES = {
    (precision, precision, storage(precision), params, storage(precision)): mode
    for mode, (precision, params) in MODES.items()
}


def chain_text(chain: Chain) -> str:
    """For example ``32 64b:relu 3``: the input width, then each layer's width, bias and activation."""
    return " ".join([str(chain.widths[0]), *map(_layer_text, chain.layers)])


def _layer_text(layer: Layer) -> str:
    text = f"{layer.n_out}{'b' if layer.bias else ''}"
    return text if layer.activation == IDENTITY else f"{text}:{activation_text(layer.activation)}"


def activation_text(act: Activation) -> str:
    if act == Activation.of(act.kind):
        return act.kind
    numbers = ",".join(repr(float(value)) for value in (act.param, act.threshold, act.gain, act.shift))
    return f"{act.kind}({numbers})"


@functools.lru_cache(maxsize=4096)
def parse_chain(text: str) -> Chain:
    words = text.split()
    if len(words) < 2 or not re.fullmatch("[0-9]{1,10}", words[0]):
        raise ValueError("expected an input width and layers, as in '32 64b:relu 3'")
    layers, n_in = [], int(words[0])
    for word in words[1:]:
        match = _LAYER.fullmatch(word)
        if not match:
            raise ValueError(f"expected a layer such as '64b:relu', found {word[:40]!r}")
        width, bias, activation = match.groups()
        layers.append(Layer(n_in, int(width), bool(bias), parse_activation(activation or "none")))
        n_in = int(width)
    chain = Chain(tuple(layers))
    if max(chain.widths) > MAX_WIDTH:
        raise ValueError(f"widths go up to {MAX_WIDTH}")
    return chain


def parse_activation(text: str) -> Activation:
    kind, opens, numbers = text.removesuffix(")").partition("(")
    if not opens:
        return Activation.of(kind)
    values = [float(number) for number in numbers.split(",")]
    if len(values) != 4:
        raise ValueError(f"{kind} takes four numbers: parameter, threshold, gain and shift")
    return Activation(kind, *values)


def mode_text(workload: Workload) -> str:
    """One of ``MODES`` where that says it all, else the five formats joined by slashes."""
    w = workload
    formats = (w.precision, w.baseline, w.input_dtype, w.param_dtype, w.output_dtype)
    return _MODE_NAMES.get(formats) or "/".join(formats)


def parse_workload(chain: Chain, mode: str, training: bool) -> Workload:
    if mode in MODES:
        return Workload.of(chain, mode, training=training)
    formats: list[Any] = mode.split("/")
    allowed = [get_args(Precision)] * 2 + [get_args(DType)] * 3
    if len(formats) != 5 or any(one not in names for one, names in zip(formats, allowed, strict=True)):
        raise ValueError(f"expected one of {', '.join(MODES)}, or precision/baseline/input/parameters/output")
    precision, baseline, x, params, y = formats
    return Workload(Graph.of(chain), precision, baseline, (x,), params, training).on(chain, x, y)


def describe(workload: Workload) -> str:
    """For people: ``32-64-3 relu, fp16, training``."""
    graph, casts = workload.graph, workload.param_dtype != storage(workload.baseline)
    kinds = graph.extras or [graph.ops[at].activation.kind for at in graph.where("activate")]
    mode = mode_text(workload) if workload.is_chain else workload.precision + "-autocast" * casts
    shape = f"{'-'.join(map(str, graph.widths))} {'/'.join(dict.fromkeys(kinds))}".strip()
    return f"{shape}, {mode}, {'training' if workload.training else 'inference'}"
