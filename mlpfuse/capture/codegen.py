"""Writes one flat function that tests a trace's guards and then runs its graph."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import linecache
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx import Graph, Node

from mlpfuse.capture import private
from mlpfuse.capture.guards import Guard, Source, is_name
from mlpfuse.capture.tracebacks import STACKS, Stack
from mlpfuse.cost.decision import Decision
from mlpfuse.ir import graph as ir
from mlpfuse.match import ops
from mlpfuse.match.match import Match
from mlpfuse.match.worklist import need, solve
from mlpfuse.runtime import checkpoints, compiling

MISS = object()  # A variant's answer where its guards fail.
ORIGINAL = object()  # Its answer where the method is best run as it is.
IDLE = object()  # The same, given once, where it has long had nothing to fuse or to report.

IDLE_CALLS = 100

_LONGEST = 200  # Of an expression. Python's parser limits how deep one may nest.

#: A variant: a function of the module and of the call's ``args`` and ``kwargs``.
Run = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class Tally:
    """How often a variant has run, and when it last did."""

    __slots__ = ("calls", "counts", "moment")
    timer = itertools.count(1)

    def __init__(self) -> None:
        self.calls = self.moment = 0
        self.counts = True  # False once calls no longer pass the variant.

    def touch(self) -> None:
        self.moment = next(self.timer)


class Dispatch(Protocol):
    """A dispatcher, or what takes its place in ``explain``."""

    graph: ir.Graph
    calls: Counter[str]
    last: Decision | None

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor] | None: ...


class Route(NamedTuple):
    match: Match
    dispatcher: Dispatch
    shapes: list[Guard]  # Of the weights, where their test may wait until the dispatcher has declined.


def rewritten(
    guards: Iterable[Guard], graph: Graph, routes: Sequence[Route], tally: Tally, *, portable: bool
) -> Run:
    """A function that gives the method's result, or ``MISS``."""
    writer = _Writer(portable)
    early = [node for node in graph.nodes if "known" in node.meta and not node.meta["late"] and node.users]
    body = _Body(writer, graph, routes)
    wanted = [node.meta["known"].source for node in early]
    wanted += [
        held for node in graph.nodes if node.meta.get("late") for held in _pinned(node.meta["known"].source)
    ]
    writer.check([guard for guard in guards if guard not in body.deferred], wanted)
    if not portable:
        writer.count(tally)
    body.write(body.nodes)
    return writer.function()


def unchanged(guards: Iterable[Guard], tally: Tally, *, reported: bool) -> Run:
    """A function that gives ``ORIGINAL`` and counts the call, or ``MISS``."""
    writer = _Writer(portable=False)
    writer.check(guards, [])
    writer.count(tally)
    if not reported:
        writer.line(f"if {writer.constant(tally)}.calls == {IDLE_CALLS}: return {writer.constant(IDLE)}")
    writer.line(f"return {writer.constant(ORIGINAL)}")
    return writer.function()


def with_constants(run: Run, new: Mapping[int, object]) -> Run:
    """A copy of a variant, with some of its constants replaced by their ids."""
    values = (cell.cell_contents for cell in run.__closure__ or ())
    cells = tuple(CellType(new.get(id(value), value)) for value in values)
    return FunctionType(run.__code__, run.__globals__, closure=cells)


class _Writer:
    def __init__(self, portable: bool) -> None:
        self.portable = portable
        self.lines: list[str] = []
        self.indent = 2
        self.constants: dict[int, tuple[str, Any]] = {}
        self.expressions: dict[Source, str] = {}
        self.uses: Counter[Source] = Counter()
        self.stack: Stack = ()  # Where the lines being written were traced.
        self.stacks: list[Stack] = []

    def line(self, text: str) -> None:
        self.stacks.append(self.stack)
        if self.stack:  # Dynamo's errors quote the line.
            text += "  # " + ", ".join(f"{at.code.co_qualname!a} line {at.line}" for at in self.stack)
        self.lines.append("    " * self.indent + text)

    def constant(self, value: Any) -> str:
        kind = type(value)
        if value is None or kind in (bool, str) or (kind in (int, float) and 0 <= value < math.inf):
            return repr(value)
        if self.portable and kind in (tuple, list) and all(type(item) in (int, str) for item in value):
            return repr(value)  # Dynamo would guard each item of a constant.
        return self.constants.setdefault(id(value), (f"k{len(self.constants)}", value))[0]

    def check(self, guards: Iterable[Guard], wanted: list[Source]) -> None:
        tested = [guard for guard in guards if (guard.portable if self.portable else guard.eager)]
        for guard in tested:
            self._count(guard.template, guard.parts)
        for source in wanted * 2:
            self._count("{0}", (source,))
        self.line("try:")
        self.indent += 1
        self.line("pass")
        for guard in tested:
            self.test(guard)
        for source in wanted:
            self.read(source)
        self.indent -= 1
        self.line(f"except Exception: return {self.constant(MISS)}")

    def count(self, tally: Tally) -> None:
        self.line(f"{self.constant(tally)}.calls += 1")
        self.line(f"{self.constant(tally)}.moment = next({self.constant(tally.timer)})")

    def test(self, guard: Guard) -> None:
        condition = guard.template.format(*map(self.read, guard.parts))
        self.line(f"if not ({condition}): return {self.constant(MISS)}")

    def _count(self, template: str, parts: tuple[Source, ...]) -> None:
        waiting = [(template, parts)]
        for template, parts in waiting:
            for index, source in enumerate(map(self._route, parts)):
                if not self.uses[source]:
                    waiting.append((source.template, source.parts))
                self.uses[source] += template.count(f"{{{index}}}")

    def _route(self, source: Source) -> Source:
        return source.portable if self.portable and source.portable else source

    def read(self, source: Source) -> str:
        """An expression for the value at the start of the call. One that is needed twice gets a variable."""
        return solve(lambda: self._read(source))

    def _read(self, source: Source) -> str:
        source = self._route(source)
        if not source.parts:
            return source.template or self.constant(source.constant)
        return need(self.expressions, source, lambda: self._spell(source))

    def _spell(self, source: Source) -> str:
        expression = _enclose(source, source.template.format(*map(self._read, source.parts)))
        if self.uses[source] <= 1 and len(expression) < _LONGEST:
            return expression
        self.line(f"s{len(self.lines)} = {expression}")
        return f"s{len(self.lines) - 1}"

    def read_again(self, source: Source) -> str:
        """An expression for the value as it is now, from the objects that traced code held."""
        source = self._route(source)
        parts = (self.read(part) if part.pinned else self.read_again(part) for part in source.parts)
        return _enclose(source, source.template.format(*parts)) if source.parts else self.read(source)

    def function(self) -> Run:
        names, values = zip(*self.constants.values(), strict=True)
        head = [f"def build({', '.join(names)}):", "    def run(self, args, kwargs):"]
        text = "\n".join([*head, *self.lines, "    return run", ""])
        return _compile(text, (*[()] * len(head), *self.stacks))(*values)


def _pinned(source: Source) -> list[Source]:
    return [held for part in source.parts for held in ([part] if part.pinned else _pinned(part))]


def _enclose(source: Source, expression: str) -> str:
    return f"({expression})" if " + " in source.template else expression


@functools.lru_cache(maxsize=1024)
def _compile(text: str, stacks: tuple[Stack, ...]) -> Callable[..., Run]:
    """Equal blocks have equal text, since all that differs between them is among the constants."""
    filename = f"<mlpfuse {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    variables: dict[str, Any] = {STACKS: stacks}
    exec(compile(text, filename, "exec"), variables)
    return variables["build"]


def _is_long(x: object, least: int) -> bool:
    """Whether a lone layer's call is worth a dispatcher's time, which is several times that of this test."""
    return isinstance(x, torch.Tensor) and x.numel() >= least and not private.any_autocast()


class _Body:
    def __init__(self, writer: _Writer, graph: Graph, routes: Sequence[Route]) -> None:
        self.writer, self.nodes, self.trying = writer, list(graph.nodes), False
        self.place = {node: index for index, node in enumerate(self.nodes)}
        self.names = {node: f"v{index}" for node, index in self.place.items()}
        self.inputs = {node: node.all_input_nodes for node in self.nodes}
        self.starts: dict[Node, list[Route]] = defaultdict(list)  # The innermost first.
        for route in sorted(routes, key=lambda route: bool(route.match.graph.chain))[::-1]:
            nodes = self._nodes_of(route)
            self.starts[nodes[0]].append(route)
            # The dispatcher takes a weight as it is stored, where the graph may use only its transpose.
            self.inputs[nodes[-1]] += [*(node for node, _ in route.match.params), *route.match.inputs]
        #: By its last node, each encoding that blocks compute for themselves. It runs at its first need.
        self.lazy = {nodes[-1]: nodes for route in routes for nodes in route.match.borrowed}
        for last, own in self.lazy.items():
            for user in last.users:
                self.inputs[user] += (arg for node in own for arg in node.all_input_nodes if arg not in own)
        for node in self.nodes:
            inlined = [arg for arg in self.inputs[node] if arg.meta.get("inlined")]
            self.inputs[node] += (inner for arg in inlined for inner in self.inputs[arg])
        self.last_user = {arg: node for node in self.nodes for arg in self.inputs[node]}
        # A dispatcher declines weights of the wrong shape. If nothing has run before it, the test can wait.
        first = self.starts[next(node for node in self.nodes if "known" not in node.meta)]
        self.deferred = first[0].shapes if first and not writer.portable else []

    def _nodes_of(self, route: Route) -> list[Node]:
        """A block inside another has moved some of that one's nodes."""
        return sorted(route.match.nodes, key=self.place.__getitem__)

    def write(self, nodes: Sequence[Node]) -> None:
        done = {node for lazy in self.lazy.values() for node in lazy}
        for node in nodes:
            if node in self.lazy:
                self.writer.line(f"{self.names[node]} = None")
            if node in done:
                continue
            self.writer.stack = node.meta.get("stack", ())
            if self.starts.get(node):
                route = self.starts[node].pop()
                with self._leaving_errors(route.match.nodes):
                    self._route(route)
                done.update(route.match.nodes)
            else:
                with self._leaving_errors([node]):
                    self._statement(node)

    @contextlib.contextmanager
    def _leaving_errors(self, nodes: Iterable[Node]) -> Iterator[None]:
        """Where the original has a handler, it gets its turn. But a recomputation ends by an error too."""
        writer = self.writer
        reworded = any(node.meta.get("reworded") and "known" not in node.meta for node in nodes)
        if writer.portable or self.trying or not reworded:
            yield
            return
        writer.line("try:")
        writer.indent, self.trying = writer.indent + 1, True
        yield
        writer.indent, self.trying = writer.indent - 1, False
        writer.line("except Exception:")
        writer.line(f"    if {writer.constant(checkpoints.is_recomputing)}(): raise")
        writer.line(f"    return {writer.constant(ORIGINAL)}")

    def _route(self, route: Route) -> None:
        """Where the dispatcher declines, the blocks and chains inside still get their turn."""
        writer, match, nodes = self.writer, route.match, self._nodes_of(route)
        results = [self.names[node] for node in match.results]
        fused = results[0]  # It holds all outputs at first, so that no other variable keeps them alive.
        self._provide(match.inputs)
        writer.line(f"{fused} = {self._dispatcher_call(route)}")
        writer.line(f"if {fused} is None:")
        writer.indent += 1
        for guard in route.shapes if route.shapes is self.deferred else ():
            writer.test(guard)
        self.write(nodes)
        writer.indent -= 1
        view = "" if match.shape is None else f".view({self.names[match.shape]}.shape)"
        outputs = (f"{fused}[{index}]{view}" for index in match.results.values())
        writer.line(f"else: {', '.join(results)} = {', '.join(outputs)}")
        inside = set(nodes)
        inputs = (arg for node in nodes for arg in self.inputs[node] if arg not in inside)
        self._release(arg for arg in dict.fromkeys(inputs) if self.last_user[arg] in inside)

    def _dispatcher_call(self, route: Route) -> str:
        writer, match = self.writer, route.match
        tensors = [self.names[node] for node in match.inputs]
        tensors += [self.names[node] + ".mT" * transposed for node, transposed in match.params]
        if norms := [node.args[1] for node in match.nodes if node.target is ops.training_norm]:
            tensors.append(f"norms={self._value(norms)}")
        call = f"{writer.constant(route.dispatcher)}({', '.join(tensors)})"
        if match.is_lone and not writer.portable:
            least = compiling.LONE_ROWS * match.denses[0].n_in
            call = f"None if not {writer.constant(_is_long)}({tensors[0]}, {least}) else {call}"
        if not match.suits_autocast:
            call = f"None if {writer.constant(private.any_autocast)}() else {call}"
        return f"None if {tensors[0]}.dim() != 2 else {call}" if match.needs_matrix else call

    def _provide(self, needed: Iterable[Node]) -> None:
        for encoding in filter(self.lazy.__contains__, needed):
            self.writer.line(f"if {self.names[encoding]} is None:")
            self.writer.indent += 1
            for node in self.lazy[encoding]:
                self._statement(node)
            self.writer.indent -= 1

    def _statement(self, node: Node) -> None:
        writer = self.writer
        self._provide(node.all_input_nodes)
        writer.stack = node.meta.get("stack", ())
        if node.meta.get("inlined"):
            self.names[node] = self._expression(node)
        elif "known" in node.meta:
            source = node.meta["known"].source
            if node.meta["late"]:
                writer.line(f"{self.names[node]} = {writer.read_again(source)}")
            elif node.users:
                self.names[node] = writer.read(source)
        elif node.op == "output":
            writer.line(f"return {self._value(node.args[0])}")
        elif node.target is ops.enter:
            writer.line(f"with {self._value(node.args[0])}:")
            writer.indent += 1
            writer.line("pass")
        elif node.target is ops.leave:
            writer.indent -= 1
        else:
            kept = node.users or node.meta.get("pure")
            writer.line((f"{self.names[node]} = " if kept else "") + self._expression(node))
            self._release(arg for arg in node.all_input_nodes if self.last_user[arg] is node)

    def _release(self, nodes: Iterable[Node]) -> None:
        """Free each tensor after its last use, so that memory never peaks above the original's."""
        held = (node for node in nodes if not any(map(node.meta.get, ("known", "pure", "inlined"))))
        names = [self.names[node] for node in held]
        if names:
            self.writer.line(" = ".join([*names, "None"]))

    def _expression(self, node: Node) -> str:
        args = [self._value(arg) for arg in node.args]
        if node.op == "call_method":
            callee = f"{args.pop(0)}.{node.target}"  # One of Tensor's or Size's own names.
        elif node.target is ops.invoke:
            callee = args.pop(0)
        elif node.target is getattr and is_name(str(node.args[1])):
            return f"{args[0]}.{node.args[1]}"
        else:
            callee = self.writer.constant(node.target)
        for key, value in node.kwargs.items():
            args.append(f"{key}={self._value(value)}" if is_name(key) else f"**{self._value({key: value})}")
        return f"{callee}({', '.join(args)})"

    def _value(self, value: Any) -> str:
        if isinstance(value, Node):
            return self.names[value]
        if isinstance(value, (tuple, list)):
            items = "".join(f"{self._value(item)}, " for item in value)
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self._value(k)}: {self._value(v)}" for k, v in value.items()) + "}"
        if isinstance(value, slice):
            return f"slice{self._value((value.start, value.stop, value.step))}"
        return self.writer.constant(value)
