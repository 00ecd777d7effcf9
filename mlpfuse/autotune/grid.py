"""What ``mlpfuse profile`` times, the most useful first, so that a sweep cut short still serves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from random import Random

from mlpfuse.autotune import block_shapes, shapes
from mlpfuse.backends.device import Gpu
from mlpfuse.backends.protocol import Backend
from mlpfuse.cost.search_space import SearchSpace
from mlpfuse.cost.table import Candidate
from mlpfuse.ir.activations import Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.workload import Workload

#: Shapes that many models have: neural fields, policies and narrow feed-forward blocks.
NAMED = {
    "field": Chain.of((32, 64, 64, 3)),
    "deep64": Chain.of((64, 64, 64, 64, 64, 64, 3)),
    "wide128": Chain.of((64, 128, 128, 128, 16)),
    "wide256": Chain.of((64, 256, 256, 256, 16)),
    "policy": Chain.of((48, 256, 128, 64, 12), "elu"),
    "ffn64": Chain.of((64, 256, 64), "gelu"),
    "ffn128": Chain.of((128, 512, 128), "gelu"),
}
COMMON = tuple(NAMED.values())

#: tinycudann has no biases, and is at its best on chains without them.
_BIAS_FREE = tuple(
    Chain.of(widths, bias=False)
    for widths in ((32, 64, 64, 3), (128, 128, 128), (16, 32, 32, 32, 32, 16), (64, 128, 128, 128, 16))
)

#: Two layers whose gradients do not fit on the chip at once. Random draws have few of them.
_WIDE_MIDDLES = (
    Chain.of((96, 384, 96), "silu"),
    Chain.of((64, 512, 64)),
    Chain.of((32, 1024, 16), "tanh"),
    Chain.of((128, 256, 128)),
)

#: So small that even in fp32 or TF32 the backward may recompute them. Random draws have few of these too.
_TINY = (
    Chain.of((2, 20, 20, 20, 20, 1), "tanh"),
    Chain.of([16] * 8),
    Chain.of((8, 32, 32, 4), "silu"),
    Chain.of((32, 64, 16)),
)

#: Layers with both sides over 256, and single layers in strict fp32, as (widths, activation, mode, training).
_WIDE = (
    ((64, 512, 512, 512, 16), "relu", "fp32", True),
    ((32, 384, 384, 8), "silu", "fp32", False),
    ((256, 1024, 1024, 64), "gelu", "fp32", True),
    ((40, 512, 512, 256, 10), "elu", "tf32", True),
    ((128, 768, 768, 32), "relu", "tf32", False),
    ((384, 384, 384, 384), "tanh", "fp16-autocast", True),
    ((512, 1024, 512), "gelu", "bf16-autocast", True),
    ((64, 512, 512, 512, 16), "relu", "fp16", False),
    ((256, 256), "none", "fp32", True),
    ((192, 2), "none", "fp32", True),
    ((640, 512), "none", "fp32", True),
    ((256, 256), "none", "fp32", False),
    ((640, 512), "none", "fp32", False),
)

#: Chains on which tinycudann is timed: its JIT takes seconds for each, and cannot run ahead.
_TCNN_CHAINS = {False: 14, True: 6}

_HALF_MODES = {
    False: ("fp16", "fp16", "bf16", "fp16-autocast", "bf16-autocast"),
    True: ("fp16-autocast", "fp16-autocast", "bf16-autocast", "fp16", "bf16"),
}

#: In each round: (modes, training, random chains, single layers for PyTorch).
_ROUND = (
    (_HALF_MODES[False], False, 5, 10),
    (_HALF_MODES[True], True, 6, 10),
    (("fp32",), False, 2, 5),
    (("tf32",), False, 2, 5),
    (("fp32",), True, 2, 4),
    (("tf32",), True, 2, 4),
)
_ROUNDS, _QUICK_ROUNDS = 9, 3
_BLOCKS, _QUICK_BLOCKS = 28, 3


def _parts(workload: Workload) -> Iterator[Workload]:
    """Spans of two and three layers, into which training is often best split."""
    depth = len(workload.chain.layers)
    for size in (2, 3):
        if depth % size == 0 and depth > size:
            yield from (workload.span(start, start + size) for start in range(0, depth, size))


def _layer(random: Random, low: int) -> Chain:
    n_in, n_out = (shapes.draw_width(random, low, random.choice((512, shapes.WIDEST)), 0.6) for _ in range(2))
    kind = "none" if random.random() < 0.2 else shapes.draw_activation(random)
    return Chain((Layer(n_in, n_out, random.random() < 0.8, Activation.of(kind)),))


def _round(index: int) -> Iterator[tuple[Workload, bool]]:
    """Random workloads, each with whether the fused backends are timed on it as well as PyTorch."""
    random = Random(f"grid {index}")
    for position, (modes, training, chains, layers) in enumerate(_ROUND):
        depths = (2, 2, 2, 3, 3, 4, 5, 7) if training else (2, 2, 3, 3, 4, 5, 6, 8, 10)
        drawn = [(shapes.draw_chain(random, random.choice(depths), 256), True) for _ in range(chains)]
        drawn += [(_layer(random, shapes.NARROWEST), False) for _ in range(layers)]
        if position == 0 or position == 1 + index % 5:
            drawn.append((_layer(random, 256), True))  # What a chain would cost that is too wide to fuse.
        for chain, fused in drawn:
            yield shapes.draw_workload(random, chain, random.choice(modes), training), fused


def _workloads(quick: bool) -> Iterator[tuple[Workload, bool]]:
    trained = [Workload.of(chain, "fp16-autocast", training=True) for chain in COMMON]
    first = [Workload.of(chain) for chain in (*COMMON, *_BIAS_FREE)] + trained
    first += [Workload.of(chain, "fp16-autocast", training=True) for chain in _BIAS_FREE[:2]]
    first += [Workload.of(chain, "fp32") for chain in COMMON]
    first += [part for workload in trained for part in _parts(workload)]
    later = [
        [
            Workload.of(Chain.of([width] * 5), mode, training=training)
            for width in (16, 32, 64, 128, 256)
            for mode, training in (("fp16", False), ("fp16-autocast", True))
        ],
        [Workload.of(chain, "tf32") for chain in COMMON[::2]],
        [Workload.of(COMMON[i], mode, training=True) for i in (0, 2, 5) for mode in ("fp32", "tf32")],
        [Workload.of(chain, "bf16-autocast", training=True) for chain in _WIDE_MIDDLES],
        [Workload.of(chain, mode, training=True) for chain in _TINY for mode in ("fp32", "tf32")],
    ]
    yield from ((workload, True) for workload in first)
    for index in range(_QUICK_ROUNDS if quick else _ROUNDS):
        yield from _round(index)
        if index < (1 if quick else len(later)):
            yield from ((workload, True) for workload in later[index])
    if not quick:
        last = [Workload.of(chain, mode, training=True) for chain in COMMON for mode in ("fp32", "tf32")]
        last += [Workload.of(Chain.of(a, kind), mode, training=trains) for a, kind, mode, trains in _WIDE]
        yield from ((workload, True) for workload in last)


def _blocks(quick: bool) -> Iterator[Workload]:
    for block in block_shapes.COMMON:
        yield Workload.of(block)
        yield Workload.of(block, "fp16-autocast", training=True)
    random = Random("grid of blocks")
    for style in range(_QUICK_BLOCKS if quick else _BLOCKS):
        for training in (False, True):
            mode = ("fp32", "tf32")[style % 2] if style % 3 == 2 else random.choice(_HALF_MODES[training])
            yield Workload.of(block_shapes.draw_block(random, style), mode, training=training)


def candidates(gpu: Gpu, backends: Mapping[str, Backend], *, quick: bool = False) -> list[Candidate]:
    found: list[Candidate] = []
    tcnn_left = {training: count // (2 if quick else 1) for training, count in _TCNN_CHAINS.items()}
    for workload, fused in dict.fromkeys(_workloads(quick)):
        found.append(Candidate(workload, "torch"))
        if fused:
            ways = SearchSpace(workload, gpu, backends).candidates(0, len(workload.chain.layers))
            tcnn_left[workload.training] -= any(way.backend == "tcnn" for way in ways)
            found += [way for way in ways if way.backend != "tcnn" or tcnn_left[workload.training] >= 0]
    for block in _blocks(quick):
        if ways := SearchSpace(block, gpu, backends).candidates(0, len(block.graph.layers)):
            found += [Candidate(block, "torch"), *ways]
    return found
