"""Writes one flat function that tests a trace's guards and then runs its graph."""

from __future__ import annotations

import functools
import hashlib
import itertools
import linecache
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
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
from mlpfuse.match.blocks.match import BlockMatch
from mlpfuse.match.rewrite import Isolated
from mlpfuse.match.worklist import need, solve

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
    chain: Isolated
    dispatcher: Dispatch
    shapes: list[Guard]  # Of the weights.


class BlockRoute(NamedTuple):
    match: BlockMatch
    dispatcher: Dispatch


def rewritten(
    guards: Iterable[Guard],
    graph: Graph,
    routes: Sequence[Route],
    blocks: Sequence[BlockRoute],
    tally: Tally,
    *,
    portable: bool,
) -> Run:
    """A function that gives the method's result, or ``MISS``."""
    writer = _Writer(portable)
    early = [node for node in graph.nodes if "known" in node.meta and not node.meta["late"] and node.users]
    body = _Body(writer, graph, routes, blocks)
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


class _Body:
    def __init__(
        self, writer: _Writer, graph: Graph, routes: Sequence[Route], blocks: Sequence[BlockRoute]
    ) -> None:
        self.writer, self.nodes = writer, list(graph.nodes)
        self.starts = {route.chain.nodes[0]: route for route in routes}
        place = {node: index for index, node in enumerate(self.nodes)}
        # A block inside another has moved its nodes, and may begin where that one does.
        blocks = [
            BlockRoute(replace(match, nodes=tuple(sorted(match.nodes, key=place.__getitem__))), dispatcher)
            for match, dispatcher in blocks
        ]
        self.blocks: dict[Node, list[BlockRoute]] = defaultdict(list)
        for route in reversed(blocks):
            self.blocks[route.match.nodes[0]].append(route)
        # A dispatcher declines weights of the wrong shape. If nothing has run before it, the test can wait.
        first = next(node for node in self.nodes if "known" not in node.meta)
        self.deferred = self.starts[first].shapes if first in self.starts and not writer.portable else []
        self.names = {node: f"v{index}" for index, node in enumerate(self.nodes)}
        # The dispatcher takes a weight as it is stored, where the graph may use only its transpose.
        stored = {route.chain.nodes[-1]: [node for node, _ in route.chain.match.params] for route in routes}
        self.inputs = {node: [*node.all_input_nodes, *stored.get(node, ())] for node in self.nodes}
        for match, _ in blocks:
            self.inputs[match.nodes[-1]] += [node for node, _ in match.params]
        self.last_user = {arg: node for node in self.nodes for arg in self.inputs[node]}

    def write(self, nodes: Sequence[Node]) -> None:
        done: set[Node] = set()
        for node in nodes:
            if node in done:
                continue
            self.writer.stack = node.meta.get("stack", ())
            if self.blocks.get(node):
                match, dispatcher = self.blocks[node].pop()
                self._block(match, dispatcher)
                done.update(match.nodes)
            elif node in self.starts:
                chain, dispatcher, shapes = self.starts[node]
                self._chain(chain, dispatcher, shapes if shapes is self.deferred else [])
                done.update(chain.nodes)
            else:
                self._statement(node)

    def _dispatcher_call(
        self, dispatcher: Dispatch, inputs: Sequence[Node], params: Sequence[tuple[Node, bool]]
    ) -> str:
        writer = self.writer
        tensors = [self.names[node] for node in inputs]
        tensors += [self.names[node] + ".t()" * transposed for node, transposed in params]
        return f"{writer.constant(dispatcher)}({', '.join(tensors)})"

    def _release_inputs(self, nodes: Sequence[Node]) -> None:
        inside = set(nodes)
        inputs = (arg for node in nodes for arg in self.inputs[node] if arg not in inside)
        self._release(arg for arg in dict.fromkeys(inputs) if self.last_user[arg] in inside)

    def _block(self, match: BlockMatch, dispatcher: Dispatch) -> None:
        """Where the dispatcher declines, the blocks and chains inside still get their turn."""
        writer = self.writer
        writer.line(f"fused = {self._dispatcher_call(dispatcher, match.inputs, match.params)}")
        writer.line("if fused is None:")
        writer.indent += 1
        self.write(match.nodes)
        writer.indent -= 1
        writer.line("else:")
        writer.indent += 1
        for node, index in match.results.items():
            writer.line(f"{self.names[node]} = fused[{index}]")
        writer.line("fused = None")
        writer.indent -= 1
        self._release_inputs(match.nodes)

    def _chain(self, chain: Isolated, dispatcher: Dispatch, guards: list[Guard]) -> None:
        writer, x, result = self.writer, self.names[chain.match.x], self.names[chain.nodes[-1]]
        call = self._dispatcher_call(dispatcher, [chain.match.x], chain.match.params)
        if not chain.match.suits_autocast:
            call = f"None if {writer.constant(private.any_autocast)}() else {call}"
        if ops.op_name(chain.nodes[0]) in ("addmm", "mm"):
            call = f"None if {x}.dim() != 2 else {call}"
        writer.line(f"{result} = {call}")
        writer.line(f"if {result} is None:")
        writer.indent += 1
        for guard in guards:
            writer.test(guard)
        for node in chain.nodes:
            self._statement(node)
        writer.indent -= 1
        view = "" if chain.shape is None else f".view({self.names[chain.shape]}.shape)"
        writer.line(f"else: {result} = {result}[0]{view}")
        self._release_inputs(chain.nodes)

    def _statement(self, node: Node) -> None:
        writer = self.writer
        writer.stack = node.meta.get("stack", ())
        if "known" in node.meta:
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
        names = [self.names[node] for node in nodes if "known" not in node.meta and not node.meta.get("pure")]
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
