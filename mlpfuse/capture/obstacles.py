"""Finds layers that nearly form a chain, and says what stands between them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from mlpfuse.capture import places, private
from mlpfuse.ir.activations import SPELLINGS
from mlpfuse.match import formula, ops
from mlpfuse.match.blocks.encodings import is_angle
from mlpfuse.match.dense import as_dense, fixed_shape
from mlpfuse.match.match import Match
from mlpfuse.match.readings import reads_shape

MAX_DISTANCE = 12  # Layers further apart than this many ops were never meant as one MLP.
_PASSABLE = (
    ops.SAME_SHAPE | ops.RESHAPES | ops.ARITHMETIC | {"cat", "chunk", "split", "getitem", "glu", "addcmul"}
)
_PASSABLE |= {"where", "gt", "ge", "lt", "le", "max", "maximum", "minimum", "threshold", "sign", "round"}
_KNOWN = ops.RESHAPES | ops.ARITHMETIC | {*SPELLINGS, "contiguous", "clone", "neg", "erf", "square"}

_WIDTHS = "up to 256 features, or 1,024 on Hopper"
_FUSED_NORMS = f"BatchNorm is in eval mode, or on Hopper, and LayerNorm and RMSNorm of {_WIDTHS}"
_IN_BLOCKS = f"only where no other op uses what lies between, and the layers have {_WIDTHS}"
_ANGLES = "makes the angles of Fourier features, and stays in PyTorch so that large ones keep their bits"

Namer = Callable[[str], str]


@dataclass
class Broken:
    """Layers that are left alone."""

    names: tuple[str, ...]
    widths: tuple[int, ...]
    reason: Callable[[Namer], str]  # Given the way to qualify a name, which is known only to a report.
    nodes: list[Node]


@dataclass(frozen=True)
class _Layer:
    name: str
    widths: tuple[int, int]
    nodes: tuple[Node, ...]
    why: str | None  # Set where the layer itself is the obstacle.


def find_broken(graph: Graph, matches: list[Match], skipped: Callable[[str], bool]) -> list[Broken]:
    layers = {layer.nodes[0]: layer for node in graph.nodes if (layer := _as_layer(node, skipped))}
    chained = {node for match in matches for node in match.nodes}
    runs: dict[Node, tuple[Broken, str]] = {}  # By the layer at which each ends so far.
    found = [_fast_path(node) for node in graph.nodes if node.target is private.encoder_fast_path]
    for start, first in layers.items():
        for second, path in _reachable(first, layers):
            if start in chained and second.nodes[0] in chained:
                continue
            subject, why, culprit = _obstacle(first, second, path)
            run, run_why = runs.get(start, (None, ""))
            if run is None or run_why != why or run.names[-1] != first.name:
                reason = sentence(subject, _placed(why, culprit))
                run = Broken((first.name,), first.widths, reason, [*first.nodes])
                found.append(run)
            run.names += (second.name,)
            run.widths += second.widths[1:]
            run.nodes += [*path, *second.nodes]
            runs[second.nodes[0]] = (run, why)
    return found


def outside(broken: list[Broken], blocks: Sequence[Match]) -> list[Broken]:
    """Without the runs whose layers are all in blocks."""
    held = {name for block in blocks for name in block.names}
    return [run for run in broken if not held.issuperset(run.names)]


def sentence(subject: str | None, why: str) -> Callable[[Namer], str]:
    return lambda qualify: why if subject is None else f"{qualify(subject)} {why}"


def blame(method: str, failure: str) -> Callable[[Namer], str]:
    remedy = 'move the layers into a method or module of their own, or use torch.compile(backend="mlpfuse")'
    return sentence(method, f"{failure}; {remedy}")


def _as_layer(node: Node, skipped: Callable[[str], bool]) -> _Layer | None:
    if dense := as_dense(node):
        why = "matches a pattern in skip" if skipped(dense.name) else None
        return _Layer(dense.name, (dense.n_in, dense.n_out), dense.nodes, why)
    if node.meta.get("widths"):
        return _Layer(node.meta["name"], node.meta["widths"], (node,), node.meta.get("why"))
    return None


def _fast_path(node: Node) -> Broken:
    weights = [n for n in node.all_input_nodes if n.meta.get("name", "").endswith(("1.weight", "2.weight"))][
        -2:
    ]
    names = tuple(weight.meta["name"].removesuffix(".weight") for weight in weights)
    hidden, width = fixed_shape(weights[0]) or (0, 0)
    why = "PyTorch's own fused encoder layer runs here; torch.backends.mha.set_fastpath_enabled(False) or "
    return Broken(names, (width, hidden, width), sentence(None, why + "force=True goes round it"), [node])


def _reachable(first: _Layer, layers: dict[Node, _Layer]) -> Iterator[tuple[_Layer, list[Node]]]:
    paths: list[list[Node]] = [[first.nodes[-1]]]
    seen = set()
    for path in paths:
        for user in path[-1].users:
            if user in seen or reads_shape(user, path[-1]):
                continue
            seen.add(user)
            if user in layers:
                yield layers[user], path[1:]
            elif len(path) <= MAX_DISTANCE and _is_passable(user, seen | {path[0]}):
                paths.append([*path, user])


def _is_passable(node: Node, own: set[Node]) -> bool:
    name, foreign = ops.op_name(node), _foreign_inputs(node, own)
    if node.target is ops.invoke or "why" in node.meta:
        return not foreign
    return node.target is ops.unpack or (name in _PASSABLE and (name in ("mul", "cat") or not foreign))


def _foreign_inputs(node: Node, own: set[Node]) -> list[Node]:
    """Computed tensors that do not come from the layer."""
    others = (arg for arg in node.all_input_nodes if arg not in own and not arg.meta.get("pure"))
    return [arg for arg in others if arg.op != "get_attr" and not _descends(arg, own, MAX_DISTANCE // 2)]


def _descends(node: Node, own: set[Node], steps: int) -> bool:
    inputs = [arg for arg in node.all_input_nodes if arg.op != "get_attr"]
    simple = steps > 0 and bool(inputs) and ops.op_name(node) in _PASSABLE
    return node in own or (simple and all(_descends(arg, own, steps - 1) for arg in inputs))


def _placed(why: str, node: Node) -> str:
    """With the line that made the node, before any advice. A failed trace has named its own."""
    place = places.innermost((one.code.co_filename, one.line) for one in node.meta.get("stack", ()))
    cause, separator, advice = why.partition("; ")
    return why if re.search(r":\d+\)$", why) else cause + place + separator + advice


def _obstacle(first: _Layer, second: _Layer, path: list[Node]) -> tuple[str | None, str, Node]:
    """The module to blame, if there is one, what is wrong, and the op at which that shows."""
    for node in path:  # All that follows a hook is opaque because of it.
        if node.meta.get("hooked") and node.meta.get("why") and "module" in node.meta:
            return node.meta["name"], node.meta["why"], node
    for layer in (first, second):
        if layer.why:
            return layer.name, layer.why, layer.nodes[0]
    if is_angle(first.nodes[-1]):
        return first.name, _ANGLES, first.nodes[0]
    own, start = {first.nodes[-1], *path}, (*path, second.nodes[0])[0]
    for node in path:
        if why := _op_obstacle(node, own):
            return node.meta.get("name") if "module" in node.meta else None, why, node
    if first.widths[1] != second.widths[0]:
        return None, "a reshape between the layers changes the width", start
    for node in (first.nodes[-1], *path):
        for user in node.users:
            inside = user in own or user is second.nodes[0] or reads_shape(user, node)
            if not inside and not (ops.op_name(user) in _KNOWN and own & set(user.users)):
                return first.name, "gives a result that has a second user", user
    if any(ops.op_name(node) in ops.ARITHMETIC for node in path) or len(path) > 1:
        return None, "the formula between the layers is not a supported activation", start
    return None, "an in-place op, a with statement or an untraced call runs between the layers", start


def _op_obstacle(node: Node, own: set[Node]) -> str | None:
    name = ops.op_name(node)
    if node.target is ops.unpack:
        return None
    if not name and node.target is not ops.invoke:
        return node.meta.get("why")
    if node.meta.get("norm") or name in ops.NORMS:
        what = "is" if "module" in node.meta else f"{name} is"
        return f"{what} a normalisation between the layers that is not fused; {_FUSED_NORMS}"
    if node.target is ops.invoke:
        if "module" in node.meta:
            return node.meta.get("why") or f"is a {node.meta['module']}, which is not fused"
        return (
            node.meta.get("why") or "a custom autograd Function or other opaque call lies between the layers"
        )
    if name in ops.DROPOUTS:
        return (
            None if formula.passes_through(node) else "dropout between the layers is active; eval() ends that"
        )
    if name in ("chunk", "split", "glu") or (name == "mul" and _foreign_inputs(node, own)):
        return f"gating between the layers is fused {_IN_BLOCKS}"
    if name == "cat":
        return f"a concatenation between the layers is fused {_IN_BLOCKS}"
    if name == "getitem":
        return "a slice between the layers is not fused"
    if name in ops.ARITHMETIC | {"addcmul"} and any("known" in arg.meta for arg in node.all_input_nodes):
        return (
            "a tensor, or a number that keeps changing, scales or shifts the result between the layers; "
            "keep a fixed factor as a Python number"
        )
    if name in ops.CASTS:
        return "a cast between the layers is not fused"
    return None if name in _KNOWN else f"{name} is not a supported activation"
