"""Common and random blocks, for the profiled grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from mlpfuse.autotune import shapes
from mlpfuse.ir.activations import Activation
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import KINDS, Op


class Sketch:
    """Writes a block op by op. Its inputs are the values 0, 1 and so on."""

    def __init__(self, *input_widths: int) -> None:
        self.ops = [Op("input", width=width) for width in input_widths]

    def op(self, kind: str, *args: int, **fields: Any) -> int:
        self.ops.append(Op(kind, args, **fields))
        return len(self.ops) - 1

    def activate(self, x: int, kind: str) -> int:
        gives = "wide" if Activation(kind).definition.widens else ""
        return x if kind == "none" else self.op("activate", x, activation=Activation.of(kind), gives=gives)

    def layer(self, x: int, width: int, activation: str = "none", *, bias: bool = True) -> int:
        return self.activate(
            self.op("linear", x, width=width, params=("weight", "bias")[: 1 + bias]), activation
        )

    def layers(self, x: int, widths: Sequence[int], activation: str) -> int:
        """The last has no activation."""
        for width in widths[:-1]:
            x = self.layer(x, width, activation)
        return self.layer(x, widths[-1])

    def norm(self, x: int, kind: str = "layer_norm", eps: float = 1e-5) -> int:
        gives = "wide" if kind == "layer_norm" else "first"
        return self.op(kind, x, params=KINDS[kind].roles, number=eps, gives=gives)

    def block(self, *, channels_first: bool = False) -> Graph:
        block = Graph(tuple(self.ops), (), channels_first)
        return replace(block, outputs=tuple(at for at, users in enumerate(block.users) if not users))


def encoder_layer(width: int, hidden: int, activation: str = "gelu", rate: float = 0.0) -> Graph:
    """What follows attention: a projection and a feed-forward block, each with its residual and LayerNorm."""
    sketch = Sketch(width, width)

    def finish(branch: int, shortcut: int) -> int:
        branch = sketch.op("dropout", branch, number=rate) if rate else branch
        return sketch.norm(sketch.op("add", branch, shortcut))

    x = finish(sketch.layer(0, width), 1)
    finish(sketch.layers(x, (hidden, width), activation), x)
    return sketch.block()


def gated(width: int, hidden: int, activation: str = "silu", *, wrapped: bool = False) -> Graph:
    """``wrapped`` adds an RMSNorm before and a residual after."""
    sketch = Sketch(width)
    x = sketch.norm(0, "rms_norm") if wrapped else 0
    value, gate = (sketch.layer(x, hidden, kind, bias=False) for kind in ("none", activation))
    y = sketch.layer(sketch.op("mul", value, gate), width, bias=False)
    if wrapped:
        sketch.op("add", 0, y)
    return sketch.block()


def message(width: int, hidden: int, activation: str = "relu", sources: int = 3) -> Graph:
    """A graph network's update: join, three layers, LayerNorm, residual."""
    sketch = Sketch(*[width] * sources)
    y = sketch.layers(sketch.op("concat", *range(sources)), (hidden, hidden, width), activation)
    sketch.op("add", 0, sketch.norm(y))
    return sketch.block()


def radiance(n_in: int, width: int, activation: str = "relu", before: int = 5, after: int = 3) -> Graph:
    """A field whose input rejoins half way, with a density head and a colour head."""
    sketch, x = Sketch(n_in, 27), 0
    for depth in range(before + after):
        x = sketch.layer(sketch.op("concat", 0, x) if depth == before else x, width, activation)
    sketch.layers(sketch.op("concat", sketch.layer(x, width), 1), (max(1, width // 2), 3), activation)
    sketch.layer(x, 1)
    return sketch.block()


def normalised(widths: Sequence[int], activation: str, kind: str, *, channels_first: bool = False) -> Graph:
    """A norm, or dropout, between each layer and its activation."""
    sketch, x = Sketch(widths[0]), 0
    for width in widths[1:-1]:
        x = sketch.layer(x, width)
        x = sketch.activate(
            sketch.op(kind, x, number=0.1) if kind == "dropout" else sketch.norm(x, kind), activation
        )
    sketch.layer(x, widths[-1])
    return sketch.block(channels_first=channels_first)


COMMON = (encoder_layer(128, 512), gated(128, 344), message(128, 128), radiance(63, 256))


def draw_block(random: Random, style: int) -> Graph:
    share, activation = random.choice((0.3, 0.9, 0.9)), shapes.draw_activation(random)
    width, other = (shapes.draw_width(random, 24, 256, share) for _ in range(2))
    hidden = width * random.choice((2, 3, 4))
    widths = [shapes.draw_width(random, 3, 256, share), *[width] * random.choice((1, 2, 3)), other]
    styles: list[Callable[[], Graph]] = [
        lambda: encoder_layer(width, hidden, activation, random.choice((0.0, 0.1))),
        lambda: gated(width, hidden, activation, wrapped=random.random() < 0.5),
        lambda: normalised(widths, activation, "layer_norm"),
        lambda: normalised(widths, activation, "batch_norm", channels_first=True),
        lambda: message(width, other, activation, random.choice((2, 3))),
        lambda: normalised(widths, activation, random.choice(("dropout", "batch_norm"))),
        lambda: radiance(widths[0], width, activation, 2, 1),
    ]
    return styles[style % len(styles)]()
