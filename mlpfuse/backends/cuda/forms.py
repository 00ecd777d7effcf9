"""The C++ functions of a chain's activations, generated from their scalar expressions."""

from __future__ import annotations

import functools

from mlpfuse.backends.scalar import derivative_of, statements, value_of
from mlpfuse.ir.activations import Activation
from mlpfuse.ir.expression import Expr, Z, fold
from mlpfuse.ir.workload import Workload
from mlpfuse.schedule.tiling import kept_dtype

NOT_FINITE = "an activation has a constant that is not finite in fp32"
LARGEST_FLOAT = 3e38
#: Its functions, with about the operations of each.
_LIBRARY = {"exp": 8, "tanh": 18, "expm1": 24, "log1p": 24, "log": 12, "erf": 12}
_TEMPLATES = {
    "constant": "float({!r})",
    "where": "{} ? {} : {}",
    "abs": "fabsf({})",
    "max": "fmaxf({}, {})",
    "min": "{0} > {1} ? {1} : {0}",  # Keeps NaN.
    "exp2": "quick_exp2({})",
    "reciprocal": "quick_reciprocal({})",
    "fma": "fmaf({}, {}, {})",
    **{name: name + "f({})" for name in _LIBRARY},
    **{name: name + "({})" for name in ("quick_log2", "quick_sin", "quick_cos", "quick_tanh", "half_turns")},
    **dict.fromkeys(("round_fp16", "round_bf16"), "first_of(pair_of({}, 0))"),
}


def function(signature: str, expression: Expr) -> str:
    lines, result = statements(expression, _TEMPLATES)
    return f"INLINE {signature} {{ {''.join(f'auto {line}; ' for line in lines)}return {result}; }}\n"


@functools.lru_cache(1024)
def length(expression: Expr) -> int:
    """In operations. A call of the library's counts for several."""
    lines = statements(expression, _TEMPLATES)[0]
    calls = {f"{name}f(": count for name, count in _LIBRARY.items()} | {"half_turns(": 12}
    return len(lines) + sum(count for line in lines for call, count in calls.items() if call in line)


def _on_pairs(activation: Activation) -> str | None:
    """The derivative from ``y``, a pair of rounded outputs, where that takes at most one instruction."""
    from_output = activation.definition.from_output
    if not from_output or (activation.gain, activation.shift) != (1, 0):
        return None
    forms = {Z: "y", 1 - Z * Z: "less_square(pair_of(1, 1), y)", Z - Z * Z: "less_square(y, y)"}
    return forms.get(from_output(Z))


def _expressions(workload: Workload, edge: int) -> dict[str, Expr]:
    activation = workload.chain.layers[edge - 1].activation
    kept, precision = kept_dtype(workload, edge, activation), workload.precision
    return {
        "value": value_of(activation, precision),
        "derivative": derivative_of(activation, precision, kept),
    }


def source(workload: Workload) -> str:
    """Each edge's specialisations of the templates in activations.cuh."""
    texts = []
    for edge, layer in enumerate(workload.chain.layers, 1):
        for name, expression in _expressions(workload, edge).items():
            texts.append(function(f"float {name}<{edge}>(float z)", expression))
        if result := _on_pairs(layer.activation):
            body = f"u32 y = value_pair<{edge}>(z); return {result};"
            texts.append(f"INLINE u32 derivative_pair<{edge}>(const float* z) {{ {body} }}\n")
    return "".join(f"template <> {text}" for text in texts)


@functools.lru_cache(1024)
def is_finite(expression: Expr) -> bool:
    return fold(expression, lambda node, *inner: abs(node.number) < LARGEST_FLOAT and all(inner))


def has_finite_constants(workload: Workload) -> bool:
    activations = {op.activation for op in workload.graph.ops}
    return all(
        is_finite(value_of(one, "fp16")) and is_finite(derivative_of(one, "fp16", "fp32"))
        for one in activations
    )
