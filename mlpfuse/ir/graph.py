"""The graph IR: layers with the sums, gates, norms and joins around them. It holds no tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any

from mlpfuse.ir.activations import IDENTITY
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.ops import CONSTANT, DROPOUTS, KINDS, ROW_NORMS, Op


def fields_alone(self: Any) -> dict[str, Any]:
    """The state to pickle. Another thread may add a cached property while that is written."""
    return {one.name: getattr(self, one.name) for one in fields(self)}


@dataclass(frozen=True)
class Graph:
    """Ops in order, inputs first. Tensors are always passed flat: the inputs, then each op's parameters."""

    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    channels_first: bool = False  # Tensors are (batch, features, positions...); layers are 1x1 convolutions.
    #: Of an ensemble. Each has its own parameters, and an equal share of the rows, one after another.
    members: int = 0
    #: With channels first, the positions are no multiple of 8, so planes are not aligned.
    ragged: bool = False

    __getstate__ = fields_alone

    @staticmethod
    @lru_cache(4096)
    def of(chain: Chain, gives: str = "") -> Graph:
        """A chain's ops. ``gives`` is that of the last one."""
        ops = [Op("input", width=chain.widths[0])]
        for layer in chain.layers:
            ops.append(Op("linear", (len(ops) - 1,), layer.n_out, ("weight", "bias")[: 1 + layer.bias]))
            if layer.activation != IDENTITY:
                ops.append(Op("activate", (len(ops) - 1,), activation=layer.activation))
        return Graph((*ops[:-1], replace(ops[-1], gives=gives)), (len(ops) - 1,))

    @cached_property
    def chain(self) -> Chain | None:
        """The graph as a chain, where it is nothing more."""
        runs = self._runs()
        return runs[0] if len(runs) == 1 and Graph.of(runs[0], self.ops[-1].gives) == self else None

    def under(self, autocast: bool) -> Graph:
        """With the dtypes settled that depend on CUDA's autocast."""

        def settled(op: Op) -> Op:
            return replace(op, gives="fp32" if autocast else "" if op.kind == "activate" else "first")

        return replace(self, ops=tuple(settled(op) if op.gives == "wide" else op for op in self.ops))

    @cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        shapes: list[tuple[int, ...]] = []
        for op in self.ops:
            shapes.append(op.definition.shape(op, *(shapes[arg] for arg in op.args)))
        return tuple(shapes)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The width of each op's result."""
        return tuple(shape[-1] for shape in self.shapes)

    @cached_property
    def users(self) -> tuple[tuple[int, ...], ...]:
        """For each op, those that take it, once for each time that they do."""
        users: list[list[int]] = [[] for _ in self.ops]
        for at, op in enumerate(self.ops):
            for arg in op.args:
                users[arg].append(at)
        return tuple(map(tuple, users))

    def where(self, *kinds: str) -> tuple[int, ...]:
        return tuple(at for at, op in enumerate(self.ops) if op.kind in kinds)

    @cached_property
    def input_count(self) -> int:
        return len(self.where("input"))

    @cached_property
    def is_indexed(self) -> bool:
        return any(op.holds for op in self.ops)

    @cached_property
    def mixes_rows(self) -> bool:
        return bool(self.where("training_norm"))

    @cached_property
    def has_cube_encoding(self) -> bool:
        return any(KINDS[op.kind].unit_cube for op in self.ops)

    @cached_property
    def pool(self) -> Op | None:
        return next((op for op in self.ops if op.kind == "pool"), None)

    @cached_property
    def cycles(self) -> frozenset[int]:
        """The numbers of members that take its rows in turn."""
        return frozenset(int(self.ops[at].number) for at in self.where("member_affine"))

    @cached_property
    def written(self) -> tuple[int, ...]:
        """Among the tensors, the places of those that take each batch's mean and then its variance."""
        return tuple(self.place(at, role) for at in self.where("training_norm") for role in ("mean", "var"))

    @property
    def has_heads(self) -> bool:
        """Rows beside their own sum by index are none. They are matched only where no hook can reach them."""
        first, last = (self.ops[self.outputs[at]] for at in (0, -1))
        passed_on = (first.kind, first.args, first.activation) == ("activate", last.args[-1:], IDENTITY)
        return len(self.outputs) > 1 + (passed_on and last.kind == "index_add")

    @property
    def broadcasts(self) -> bool:
        """Whether a value of one column is added to a wider one, or multiplies it."""
        return any(len({self.sizes[arg] for arg in self.ops[at].args}) > 1 for at in self.where("add", "mul"))

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """The linear ops alone, without activations."""
        ops = (self.ops[at] for at in self.where("linear"))
        return tuple(Layer(self.sizes[op.args[0]], op.width, "bias" in op.params) for op in ops)

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.layers[0].n_in, *(layer.n_out for layer in self.layers))

    @cached_property
    def param_names(self) -> tuple[tuple[int, str], ...]:
        """Each parameter's op, and its role there."""
        return tuple((at, role) for at, op in enumerate(self.ops) for role in op.params)

    @cached_property
    def param_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(self._param_shape(*name) for name in self.param_names)

    def _param_shape(self, at: int, role: str) -> tuple[int, ...]:
        op, width = self.ops[at], self.sizes[at]
        if (KINDS[op.kind].cost, role) == ("matmul", "weight"):
            return width, self.sizes[op.args[0]]
        return (int(op.number), width) if op.kind == "member_affine" else (op.width or width,)

    @cached_property
    def given_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the parameters as tensors. An ensemble's are stacked, and its vectors broadcast over rows."""
        shapes = self.param_shapes
        return tuple((self.members, *(1, *one)[-2:]) for one in shapes) if self.members else shapes

    @cached_property
    def first_weight(self) -> int:
        return self.place(self.where("linear")[0], "weight")

    def place(self, at: int, role: str) -> int:
        """That of an op's parameter among the tensors."""
        return self.input_count + self.param_names.index((at, role))

    @property
    def trainable(self) -> tuple[bool, ...]:
        """For each tensor, whether it can have a gradient."""
        inputs = (op.holds != "indices" and op.spelling != CONSTANT for op in self.ops[: self.input_count])
        return (*inputs, *(role in ("weight", "bias") for _, role in self.param_names))

    @property
    def extras(self) -> tuple[str, ...]:
        """In words, what makes it more than a chain."""
        words = ["1x1 conv" * self.channels_first, f"ensemble of {self.members}" * bool(self.members)]
        words += (KINDS[op.kind].word for op in self.ops)
        return tuple(filter(None, dict.fromkeys([*words, "heads" * self.has_heads])))

    def with_inputs(self, widths: Sequence[int]) -> Graph:
        inputs = (replace(op, width=width) for op, width in zip(self.ops, widths, strict=False))
        return replace(self, ops=(*inputs, *self.ops[len(widths) :]))

    def without_expected_widths(self) -> Graph:
        return replace(
            self, ops=tuple(replace(op, width=0) if op.kind in ROW_NORMS else op for op in self.ops)
        )

    def flaw(self) -> str | None:
        """What keeps this from being a block at all. The other members assume that there is nothing."""
        for at, op in enumerate(self.ops):
            if op.kind not in KINDS:
                return f"op {at} is no op of blocks"
            count, rules = op.definition.operands, KINDS[op.kind]
            counted = len(op.args) > 1 if count is None else len(op.args) == count
            if not counted or not all(0 <= arg < at for arg in op.args):
                return f"op {at} has the wrong operands"
            required, optional = rules.roles[: rules.required], rules.roles[rules.required :]
            if op.params != (*required, *(role for role in optional if role in op.params)):
                return f"op {at} has the wrong parameters"
            if op.width < 0 or rules.width == ("derived" if op.width else "given"):
                return f"op {at} has the wrong width"
        if not self.where("linear") or self.where("input") != tuple(range(self.input_count)):
            return "it needs its inputs first, and a layer"
        if self.ops[0].holds in ("nodes", "entries") or (
            self.members and (self.is_indexed or self.channels_first)
        ):
            return "its first input must give the rows, and an ensemble takes only rows"
        if self.mixes_rows and self.is_indexed:
            return "BatchNorm in training is not fused beside indices"
        if self.where("grid") and any(op.holds == "indices" for op in self.ops):
            return "a grid is not fused beside indices"
        if self.pool and not (self.mixes_rows and len(self.outputs) == 1):
            return "a pool is fused only as the one output of a block with BatchNorm in training"
        unused = tuple(at for at, users in enumerate(self.users) if not users)
        if self.outputs != unused or any(self.ops[at].kind in ("input", "part") for at in unused):
            return "its outputs must be the results that it does not use itself"
        return next(filter(None, map(self._op_flaw, range(len(self.ops)))), None)

    def _op_flaw(self, at: int) -> str | None:
        op, users = self.ops[at], [self.ops[user] for user in self.users[at]]
        if flaw := op.definition.flaw(op, *(self.shapes[arg] for arg in op.args)):
            return f"op {at} {flaw}"
        held, takes = tuple(self.ops[arg].holds for arg in op.args), KINDS[op.kind].takes
        if (held != takes if takes else any(held)) or (op.kind in ("index_add", "pool") and users):
            return f"op {at} confuses rows, nodes and indices"
        if op.holds and (op.args or (op.holds == "indices" and op.width != 1)):
            return f"op {at} must be an input, with one index in a row"
        if op.kind == "grid" and op.args[0] >= self.input_count:
            return f"op {at} must take its coordinates from an input"
        if self.members and op.params and not KINDS[op.kind].on_members:
            return f"op {at} has no form for an ensemble"
        if self._is_joined(at) and not (users and all(one.kind in ("linear", "activate") for one in users)):
            return f"only layers may take the concatenation at op {at}"
        if self.channels_first and not KINDS[op.kind].on_channels:
            return f"op {at} does not act on channels"
        if any(user.kind == "part" for user in users):
            starts, stops = zip(*sorted((one.number, one.number + one.width) for one in users), strict=True)
            cut_up = op.kind == "linear" and all(user.kind == "part" for user in users)
            if not cut_up or (*starts, op.width) != (0, *stops):
                return f"the parts of op {at} must make up a layer's output"
        return None

    def _is_joined(self, at: int) -> bool:
        op = self.ops[at]
        return op.kind == "concat" or (op.kind == "activate" and self._is_joined(op.args[0]))

    @cached_property
    def chains(self) -> tuple[Chain, ...]:
        """The plain chains inside, which are fused alone where the whole is not."""
        plain = not (self.channels_first or self.members)
        return tuple(run for run in self._runs() if len(run.layers) > 1 and plain)

    @cached_property
    def may_share_inputs(self) -> bool:
        """Whether broadcasting one batch against an ensemble's parameters equals a copy for each member."""
        own = self.spread([False] * self.input_count + [True] * len(self.param_names))
        joins = (self.ops[at].args for at in self.where("concat"))
        even = all(len({own[arg] for arg in args}) == 1 for args in joins)
        widened = (self.ops[at] for at in self.where("add", "mul", "scale", "shift") if own[at])
        in_place = (op.args[0] for op in widened if op.gives == "first")
        return even and all(own[at] for at in (*self.where(*DROPOUTS), *self.outputs, *in_place))

    def _runs(self) -> list[Chain]:
        runs: dict[int, tuple[Layer, ...]] = {}  # By the op at which each ends so far.
        for at, layer in zip(self.where("linear"), self.layers, strict=True):
            (source,) = self.ops[at].args
            before = runs.pop(source, ()) if len(self.users[source]) == 1 else ()
            if [self.ops[user].kind for user in self.users[at]] == ["activate"]:
                (at,) = self.users[at]
                layer = replace(layer, activation=self.ops[at].activation)
            runs[at] = (*before, layer)
        return [Chain(run) for run in runs.values()]

    def scatters(self, needs: Sequence[bool]) -> bool:
        """Whether finding these gradients takes a sum by index."""
        tables = (self.ops[at].args[self.ops[at].kind == "grid"] for at in self.where("gather", "grid"))
        return any(needs[at] for at in tables)

    def is_in_unit_cube(self, at: int) -> bool:
        """Whether an encoding takes this value as coordinates within [0, 1]."""
        return not self.ops[at].holds and any(KINDS[self.ops[user].kind].unit_cube for user in self.users[at])

    def spread(self, flags: Sequence[bool]) -> list[bool]:
        """For each op, whether it depends on one of the flagged tensors."""
        flagged = list(flags[: self.input_count]) + [False] * (len(self.ops) - self.input_count)
        for (at, _), flag in zip(self.param_names, flags[self.input_count :], strict=True):
            flagged[at] |= flag
        for at, op in enumerate(self.ops):
            flagged[at] |= any(flagged[arg] for arg in op.args)
        return flagged
