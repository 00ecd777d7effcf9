"""Each kind of op, defined once."""

from mlpfuse.ir.ops import (  # noqa: F401 (they fill OPS)
    bands,
    batches,
    composites,
    cycles,
    encodings,
    grids,
    harmonics,
    indexing,
    periodic,
    pooling,
    primitives,
)
from mlpfuse.ir.ops.definition import CONSTANT, NODES, OPS, ROWS, Op, is_parameter

#: The kinds that models are matched to and that tables store. The rest arise from their rules.
KINDS = {kind: one.in_blocks for kind, one in OPS.items() if one.in_blocks}
ROW_NORMS = tuple(kind for kind, one in KINDS.items() if one.cost == "row_norm")
DROPOUTS = tuple(kind for kind, one in KINDS.items() if one.masked)
ENCODINGS = tuple(kind for kind, one in KINDS.items() if one.cost == "encoding")
INDEXING = tuple(kind for kind, one in KINDS.items() if one.cost == "indexing")

__all__ = [
    "CONSTANT",
    "DROPOUTS",
    "ENCODINGS",
    "INDEXING",
    "KINDS",
    "NODES",
    "OPS",
    "ROWS",
    "ROW_NORMS",
    "Op",
    "is_parameter",
]
