"""From a graph of primitives to the values that a thread computes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

from mlpfuse.backends.cuda import forms
from mlpfuse.backends.cuda.graph.formats import Format, Unsupported
from mlpfuse.backends.cuda.graph.tables import Tables
from mlpfuse.backends.cuda.graph.values import IN_PLANES, WARP_SUMS, Lowered, Pick, Table, Term, Value, Window
from mlpfuse.backends.scalar import derivative_of, lower, sin_pi, value_of
from mlpfuse.ir.activations import Activation
from mlpfuse.ir.expression import ZERO, Expr, Z, differentiate, where
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import NODES, ROWS, Op
from mlpfuse.ir.ops.bands import EARLY
from mlpfuse.ir.ops.grids import table_of
from mlpfuse.ir.ops.harmonics import polynomials

#: Sums of so few products are exact enough in PyTorch for the error of fp16 halves to show.
_MOST_PLAIN_PRODUCTS = 4
#: The spelling of an input, or of an identity at the end, whose channels come first in memory.
PLANES = ("planes",)
#: That of a sum over the rows which is to be divided by their number.
AS_MEAN = ("mean",)
#: That of an identity after the sum that stands for a layer. It is stored and saved as a matmul's result is.
ENDS_LAYER = ("layer",)
#: About the instructions for each element of a map whose code has one of these.
_LONG_CODES = {"WAVES": 12, "triangles<": 8, "blobs<": 48, "HARMONICS": 20}


@dataclass
class Lowering:
    """Graphs that one of these lowers share their equal values, as a forward and its backward do."""

    format: Format
    tensor_bits: Sequence[int]
    saves: bool = False  # What a forward may save for a backward is made a value of its own.
    functions: dict[Expr, str] = field(default_factory=dict)
    tables: Tables = field(default_factory=Tables)
    _made: dict[tuple[object, ...], Value] = field(default_factory=dict)

    def lower(self, graph: Graph) -> list[Lowered]:
        """Each op's result. Ops that the outputs do not need are None."""
        needed = set(graph.outputs)
        for at in reversed(range(len(graph.ops))):
            needed.update(graph.ops[at].args if at in needed else ())
        found: list[Lowered] = []
        for at, (op, shape) in enumerate(zip(graph.ops, graph.shapes, strict=True)):
            if at not in needed:
                found.append(())
            elif op.kind != "input":
                found.append(self._primitive(op, shape, *(found[arg] for arg in op.args)))
            elif ROWS in shape:
                pick = IN_PLANES if op.spelling == PLANES else None
                found.append(self._value("tensor", shape[-1], tensor=at, pick=pick))
                self.row(found[-1]).bits = self.tensor_bits[at]
            else:
                found.append(Table(at, (at,)) if NODES in shape else Window(at, shape, (0,) * len(shape)))
        return found

    def output(self, result: Lowered, shape: tuple[int, ...]) -> Value | Table | tuple[Term, ...]:
        """What is stored for an output of this shape."""
        if isinstance(result, Table):
            return result
        return self._computed(self.row(result), shape[-1]) if ROWS in shape else _terms(result)

    def by_warps(self, terms: tuple[Term, ...], operands: Collection[Value | None]) -> tuple[Term, ...]:
        """A column sum starts in the row kernel, unless a weight's gradient takes its rows through memory."""
        return tuple(
            term if term.out in operands else term._replace(out=self._map(WARP_SUMS, term.out))
            for term in terms
        )

    def operations(self, value: Value) -> int:
        """About how many instructions a map takes for each element."""
        called = (one for one, name in self.functions.items() if f"{name}(" in value.code)
        own = 1 + value.code.count("?") + 2 * (value.code == WARP_SUMS)
        own += sum(count for word, count in _LONG_CODES.items() if word in value.code)
        return max(own, sum(forms.length(one) for one in called) * 3 // 4)  # Some pairs become one FMA.

    def row(self, result: Lowered) -> Value:
        if isinstance(result, Window) and len(result.shape) == 1:
            return self._value("vector", *result.shape, windows=(result,))
        if not isinstance(result, Value):
            raise Unsupported("it computes with a weight or a gradient outside a matmul")
        return result

    def _value(self, kind: str, width: int, *args: Value, **fields: object) -> Value:
        key = kind, width, args, *sorted(fields.items())
        if key not in self._made:
            self._made[key] = Value(kind, width, args, serial=len(self._made), **fields)  # type: ignore[arg-type]
        return self._made[key]

    def _map(self, code: str, *args: Lowered, width: int = 0) -> Value:
        values = [*map(self.row, args)]
        return self._value("map", max([width, *(one.width for one in values)]), *values, code=code)

    def _computed(self, value: Value, width: int) -> Value:
        whole = value.kind in ("map", "matmul") and value.width
        return value if whole else self._map("{0}", value, width=width)

    def _operand(self, result: Lowered, width: int) -> Value:
        value = self.row(result)
        if value.kind != "tensor":
            return self._computed(value, width)
        if value.bits == self.format.bits or (value.bits == 32 and (value.pick or not self.saves)):
            return value
        cast = self._map("+{0}", value)
        cast.bits, cast.worth_saving = self.format.bits, True
        return cast

    def _summed(self, value: Value) -> Value:
        """The sums take no indices or planes, so rows are gathered again for them."""
        return self._map("{0}", value) if value.pick else value

    def _function(self, expression: Expr) -> str:
        """The code of a lowered expression of a map's first argument."""
        if not forms.is_finite(expression):
            raise Unsupported(forms.NOT_FINITE)
        return self.functions.setdefault(expression, f"form{len(self.functions)}") + "({0})"

    def _primitive(self, op: Op, shape: tuple[int, ...], *args: Lowered) -> Lowered:
        width, by_row = shape[-1], ROWS in shape
        match op.kind, args:
            case "zeros", (Table() as table,):
                return Table(table.like)
            case "add", (Table() as table, Table() as other):
                return Table(table.like, table.tensors + other.tensors, table.scattered + other.scattered)
            case "gather", (Table(scattered=(), tensors=(_, *_)) as table, Value() as index):
                picks = (Pick(index.tensor, at, not op.spelling) for at in table.tensors)
                return reduce(partial(self._map, "{0} + {1}"), (self._gathered(one, width) for one in picks))
            case "scatter", (Table() as table, Value() as index, x):
                return self._placed(x, width, Pick(index.tensor, table.like, not op.spelling))
            case "lookup", (Value() as x, Table(scattered=(), tensors=(entries,))):
                features = self._map("{0}", self._gathered(self._around(op, x, entries), width))
                features.worth_saving = not any(op.partial)
                return features
            case "spread", (Table() as table, Value() as x, h):
                return self._placed(h, table_of(op).width, self._around(op, x, table.like))
            case "activate", (x,) if op.spelling == PLANES:
                return self._placed(x, width, IN_PLANES)
            case "activate", (x,) if op.spelling == ENDS_LAYER:
                total = self._computed(self.row(x), width)
                total.bits, total.worth_saving = self.format.bits, True
                return total
            case "zeros", _:
                return self._map("0.f", width=width) if by_row else ()
            case "window", (Window() as whole,):
                return Window(
                    whole.tensor, op.shape, tuple(map(sum, zip(whole.start, op.start, strict=True)))
                )
            case "pad", (terms,):
                return tuple(
                    term._replace(start=tuple(map(sum, zip(term.start, (*op.start, 0), strict=False))))
                    for term in _terms(terms)
                )
            case "add", (a, b) if not by_row and not isinstance(a, Value | Table | Window):
                return a + _terms(b)
            case "outer", (a, b):
                return (
                    Term(self._summed(self._operand(a, shape[0])), self._summed(self._operand(b, width))),
                )
            case "sum_rows", (x,):
                value = self.row(x)
                value = self._summed(value) if value.kind == "tensor" else self._computed(value, width)
                return (Term(value, is_mean=op.spelling == AS_MEAN),)
            case "cycle", (_, Window() as vectors):
                return self._value("cycle", width, windows=(vectors,))
            case "sum_cycles", (x,):
                return (self._by_member(x, shape[0]),)
            case "matmul" | "matmul_t", _:
                return self._matmul(width, args, turned=op.kind == "matmul_t")
            case "add" | "sub" | "mul", _:
                return self._map(f"{{0}} { {'add': '+', 'sub': '-', 'mul': '*'}[op.kind] } {{1}}", *args)
            case "rsqrt", _:
                return self._inverse_root(op, *args)
            case "activate", (z,):
                return self._activate(op.activation, z)
            case "activate_vjp", (grad, z):
                return self._activate_vjp(op.activation, int(op.number), grad, z)
            case "repeat", (Window() as vector,):
                return self._value("vector", width, windows=(vector,), code=self.tables.picked(op.picks))
            case "repeat", (x,):
                repeated = self._repeated(self._columns(x, self.row(x).width), width, op.picks)
                repeated.bits = self.row(x).bits
                return repeated
            case "fold", (x,):
                return self._repeated(self._columns(x, width, op.picks), width)
            case "waves", (x,):
                return self._waves(op, x, width)
            case "band_waves", (x, frequencies):
                return self._band_waves(op, x, frequencies)
            case "triangles", (x,):
                return self._map(f"triangles<{op.number:.0f}>({{0}}, column % {op.width})", x)
            case "blobs", (x,):
                return self._map(f"blobs<{op.number:.0f}, {op.width}>({{0}}, column % {op.width})", x)
            case "harmonic_partials", (x,):
                code = self.tables.harmonics(polynomials(op)) + ".value({0}, {1}, {2})"
                return self._map(code, *self._columns(x, 3), width=width)
            case "row_mean", (x,):
                return self._mean(x, width)
            case "standardise", (x,):
                return self._standardised(op, x, width)[0]
            case "standardise_vjp", (grad, x):
                y, factor = self._standardised(op, x, width)
                along = self._mean(self._map("{0} * {1}", grad, y), width)
                if not op.centred:
                    return self._map("({0} - {1} * {2}) * {3}", grad, y, along, factor)
                return self._map(
                    "({0} - {1} * {2} - {3}) * {4}", grad, y, along, self._mean(grad, width), factor
                )
        raise Unsupported(f"the op {op.kind!r} has no CUDA form here")

    def _placed(self, x: Lowered, width: int, pick: Pick) -> Table:
        """A map of its own, which nothing else uses, and so nothing loads from where it was put."""
        return Table(pick.table, (), ((self._map("({0})", x, width=width), pick),))

    def _around(self, op: Op, x: Value, entries: int) -> Pick:
        """The corners of the cells that hold these coordinates, with their weights in the op's partial."""
        if x.kind != "tensor" or {x.bits, self.tensor_bits[entries]} != {32}:
            raise Unsupported("a grid takes its coordinates and its entries from tensors in fp32")
        partial = sum(count << 4 * axis for axis, count in enumerate(op.partial))
        access = f"points, {self.tables.grid(table_of(op))}, {partial:#x}"
        return Pick(x.tensor, entries, False, access, table_of(op).copies)

    def _by_member(self, x: Lowered, members: int) -> Term:
        """A product with each row's one-hot member, whose zeros would spread a NaN to all the others."""
        own = self._map(f"column == tile.template member_of<{members}>(row_of(i))", width=members)
        return Term(own, self._map("fabsf({0}) < 0x1p126f ? {0} : 0x1p127f", x), is_marked=True)

    def _gathered(self, pick: Pick, width: int) -> Value:
        value = self._value("tensor", width, tensor=pick.table, pick=pick)
        value.bits = self.tensor_bits[pick.table]
        return value

    def _matmul(self, width: int, args: Sequence[Lowered], *, turned: bool) -> Value:
        params = [*args[1::2], *args[len(args) // 2 * 2 :]]
        windows = [one for one in params if isinstance(one, Window)]
        if len(windows) < len(params):
            raise Unsupported("a matmul's weight is computed within the graph")
        bias = windows.pop() if len(args) % 2 else None
        operands = [
            self._operand(x, one.shape[not turned]) for x, one in zip(args[::2], windows, strict=False)
        ]
        weights = tuple(one._replace(turned=turned) for one in windows)
        if self.format.precision == "fp32" and sum(one.width for one in operands) <= _MOST_PLAIN_PRODUCTS:
            value = self._plain_matmul(width, operands, weights, bias)
        else:
            value = self._value("matmul", width, *operands, windows=weights, bias=bias)
        value.bits, value.worth_saving = self.format.bits, True
        return value

    def _plain_matmul(
        self, width: int, operands: Sequence[Value], weights: Sequence[Window], bias: Window | None
    ) -> Value:
        """Without the tensor cores: each column of an operand times a vector of weights."""
        args, code = list[Value](), "0.f"
        for x, (tensor, _, (row, column), turned) in zip(operands, weights, strict=True):
            for at, number in enumerate(self._columns(x, x.width)):
                place = ((1, width), (row + at, column)) if turned else ((width, 1), (row, column + at))
                code = f"fmaf({{{len(args)}}}, {{{len(args) + 1}}}, {code})"
                args += number, self._value("vector", width, windows=(Window(tensor, *place),))
        if bias:
            return self._map(f"{code} + {{{len(args)}}}", *args, bias)
        return self._map(code, *args)

    def _which(self, period: int, picks: tuple[int, ...]) -> str:
        return self.tables.picked(picks) if picks else f"column % {period}"

    def _columns(self, x: Lowered, period: int, picks: tuple[int, ...] = ()) -> list[Value]:
        """For each place in a period, the sum of the columns of ``x`` that are there, or that pick it."""
        own = (self._map(f"{self._which(period, picks)} == {at} ? {{0}} : 0", x) for at in range(period))
        return [self._value("row_sum", 0, one) for one in own]

    def _repeated(self, numbers: Sequence[Value], width: int, picks: tuple[int, ...] = ()) -> Value:
        which = self._which(len(numbers), picks)
        choices = "".join(f"{which} == {at} ? {{{at}}} : " for at in range(1, len(numbers)))
        return self._map(choices + "{0}", *numbers, width=width)

    def _sine(self, wave: str, angle: str, *args: Lowered) -> Value:
        return self._map(self._function(sin_pi(Z)), self._map(f"{wave}.phase({angle})", *args))

    def _waves(self, op: Op, x: Lowered, width: int) -> Value:
        table, count = self.tables.waves(((*one, 0.0) for one in op.waves), int(op.number)), len(op.waves)
        wave = f"{table}[least(column / {width // count}, {count - 1}u)]"
        product = f"{{0}} * {wave}.frequency"
        if self.row(x).bits == 16:  # So that it overflows where PyTorch's does.
            product = f"first_of(pair_of({product}, 0))"
        return self._map(f"{wave}.value({{0}}, {{1}})", x, self._sine(wave, product, x))

    def _band_waves(self, op: Op, x: Lowered, frequencies: Lowered) -> Value:
        order, waves = int(op.number), ((name, op.activation.gain, phase) for name, phase in op.waves)
        wave = f"{self.tables.waves(waves, order)}[{self.tables.picked(op.picks)}]"
        factors = (f"{wave}.frequency", "{1}")[:: 1 if EARLY in op.spelling else -1]  # As PyTorch rounds.
        sine = self._sine(wave, " * ".join(["{0}", *factors]) + f" + {wave}.shift", x, frequencies)
        return self._map(f"{wave}.value({{0}}, {{1}}{' * {2}' * order})", x, sine, *[frequencies][:order])

    def definitions(self, text: str) -> str:
        """Of the functions and tables that this code uses."""
        used = ((name, one) for one, name in self.functions.items() if f"{name}(" in text)
        found = (forms.function(f"float {name}(float z)", one) for name, one in used)
        return "".join(found) + self.tables.definitions(text)

    def _inverse_root(self, op: Op, x: Lowered) -> Value:
        return self._map(f"inverse_root({{0}} + float({float(op.number)!r}))", x)

    def _mean(self, x: Lowered, width: int) -> Value:
        total = self._value("row_sum", 0, self._computed(self.row(x), width))
        return self._map(f"{{0}} / {width}", total)

    def _standardised(self, op: Op, x: Lowered, width: int) -> tuple[Value, Value]:
        """The result, and each row's factor."""
        self.row(x).worth_saving = True
        if not op.centred:
            factor = self._inverse_root(op, self._mean(self._map("{0} * {0}", x), width))
            return self._map("{0} * {1}", x, factor, width=width), factor
        # What rounding took from the mean is found beside the variance, so equal values give exactly zero.
        mean = self._mean(x, width)
        rest, square = (
            self._mean(self._map(code, x, mean), width) for code in ("{0} - {1}", "({0} - {1}) * ({0} - {1})")
        )
        factor = self._inverse_root(op, self._map("fmaxf({0} - {1} * {1}, 0)", square, rest))
        return self._map("({0} - {1} - {2}) * {3}", x, mean, rest, factor, width=width), factor

    def _activate(self, activation: Activation, z: Lowered) -> Value:
        definition, precision = activation.definition, self.format.precision
        if not definition.saves_output:
            return self._map(self._function(value_of(activation, precision)), z)
        bare = Activation(activation.kind, activation.param)
        y = self._map(self._function(value_of(bare, precision)), z)
        y.worth_saving = True
        if activation == bare:
            return y
        return self._map(self._function(Z * activation.gain + activation.shift), y)

    def _activate_vjp(self, activation: Activation, order: int, grad: Lowered, z: Lowered) -> Value:
        definition, precision, gain = activation.definition, self.format.precision, activation.gain
        derivative = differentiate(definition.expression(Z, activation), order)
        if derivative is ZERO:
            return self._map("0.f", width=self.row(grad).width)
        if rule := definition.from_output:  # As PyTorch does, so that it is zero where the output saturates.
            z, derivative = self._activate(Activation(activation.kind, activation.param), z), rule(Z)
            for _ in range(order - 1):
                derivative = differentiate(derivative) * rule(Z)
        elif derivative.op == "where" and not any(side.args or side is Z for side in derivative.args[1:]):
            condition, *sides = derivative.args
            z = self._map(self._function(where(condition, 1, 0)), z)  # A backward needs only this bit.
            z.bits, z.worth_saving = 1, True
            a, b = (
                "0.f" if one is ZERO and definition.gates else f"{{1}} * float({one.number * gain!r})"
                for one in sides
            )
            return self._map(f"{{0}} != 0 ? {a} : {b}", z, grad)
        elif order == 1:
            code = self._function(derivative_of(activation, precision, "fp32"))
            if not self.saves:
                return self._map(code + " * {1}", z, grad)
            factor = self._map(code, z)
            factor.bits, factor.is_derivative = self._activate(activation, z).bits, True
            return self._map("{0} * {1}", factor, grad)
        return self._map(self._function(lower(derivative * gain, precision)) + " * {1}", z, grad)


def _terms(result: Lowered) -> tuple[Term, ...]:
    if isinstance(result, Value | Table | Window):
        raise Unsupported("a parameter's gradient is more than a sum over the rows")
    return result
