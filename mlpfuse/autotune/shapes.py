"""Random chains, for the profiled grid and for the benchmark that tests the choices made off it."""

from __future__ import annotations

import math
from dataclasses import replace
from random import Random

from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import INDEX, Workload

NARROWEST, WIDEST = 3, 4096

_ROUND = (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
#: Fixed, since one more would change every later draw of the grid. Other kinds are priced by their effort.
_KINDS = (
    "relu",
    "leaky_relu",
    "elu",
    "tanh",
    "sigmoid",
    "silu",
    "gelu",
    "gelu_tanh",
    "softplus",
    "mish",
    "sin",
)


def log_uniform(random: Random, low: float, high: float) -> int:
    return round(math.exp(random.uniform(math.log(low), math.log(high))))


def draw_width(random: Random, low: int, high: int, round_share: float = 0.5) -> int:
    """Some widths are round numbers, as most are in real models. The rest are anything."""
    width = log_uniform(random, low, high)
    if width >= _ROUND[0] and random.random() < round_share:
        return min(_ROUND, key=lambda near: abs(math.log(near / width)))
    return width


def draw_activation(random: Random) -> str:
    return "relu" if random.random() < 0.35 else random.choice(_KINDS)


def draw_chain(random: Random, depth: int, widest_hidden: int = WIDEST) -> Chain:
    """Equal hidden widths, unequal ones, or feed-forward blocks that widen and narrow again."""
    style, share = random.random(), random.choice((0.1, 0.9, 0.9))
    ends = [draw_width(random, NARROWEST, random.choice((128, 256, WIDEST)), share) for _ in range(2)]
    if style < 0.45:
        widths = [ends[0], *[draw_width(random, 12, widest_hidden, share)] * (depth - 1), ends[1]]
    elif style < 0.8:
        hidden = [draw_width(random, 8, widest_hidden, share) for _ in range(depth - 1)]
        widths = [ends[0], *hidden, ends[1]]
    else:
        narrow = draw_width(random, 16, min(widest_hidden, WIDEST // 4), share)
        widths = ([narrow, narrow * random.choice((2, 4, 4))] * depth)[: depth + 1]
    return Chain.of(widths, draw_activation(random), bias=random.random() < 0.8)


def draw_workload(random: Random, chain: Chain, mode: str, training: bool) -> Workload:
    """Under autocast, a model's first chain gets fp32 and later ones get halves."""
    workload = Workload.of(chain, mode, training=training)
    return with_fp32_input(workload) if "autocast" in mode and random.random() < 0.4 else workload


def with_fp32_input(workload: Workload) -> Workload:
    """A chain in training casts its input before any kernel sees it, so there the workload stays the same."""
    if workload.is_chain and workload.training:
        return workload
    dtypes = (one if one == INDEX else workload.param_dtype for one in workload.input_dtypes)
    return replace(workload, input_dtypes=tuple(dtypes))
