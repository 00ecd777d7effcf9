"""What a block's forward saw, read back from the buffers that it filled."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mlpfuse.backends.protocol import Recalled
from mlpfuse.schedule.gradients import Backward
from mlpfuse.schedule.lowering import Forward
from mlpfuse.schedule.recomputation import Recomputation


def _weights(forward: Forward, packed: Tensor) -> dict[int, Tensor]:
    weights: dict[int, Tensor] = {}
    for (slot, first_out, first_in, (n_out, n_in)), matrix in forward.weights.packed.items():
        whole = weights.setdefault(slot, packed.new_empty(forward.graph.shapes[slot]))
        part = packed[matrix.offset :].as_strided((n_out, n_in), (matrix.n_in, 1))
        whole[first_out:, first_in:][:n_out, :n_in] = part
    return weights


def recall_parameters(forward: Forward, again: Recomputation, saved: Sequence[Tensor]) -> Recalled:
    """A backward that recomputes has the inputs themselves."""
    params, buffers = _weights(forward, saved[0]), dict(zip(again.packings, saved, strict=True))
    for slot, copy in again.vectors.items():
        (width,) = forward.block.param_shapes[slot - forward.slots.params]
        params[slot] = buffers[copy.index][copy.offset :][:width]
    return Recalled(params)


def recall(backward: Backward, tensors: Sequence[Tensor], saved: Sequence[Tensor]) -> Recalled:
    """A derivative of any order depends only on values that the first one does, so these are enough."""
    forward, graph = backward.forward, backward.forward.block
    tape, live = forward.tape, graph.spread(backward.needs)
    found: dict[int, Tensor] = {}  # As rows. Of two copies, the one in PyTorch's own dtype.
    for (value, dtype), place in backward.saved.items():
        if value not in found or dtype == forward.dtypes[value]:
            rows = saved[1 + place.slot - forward.slots.saved]
            found[value] = rows[:, place.column :][:, : tape[value].edge.width]
    signs = {tape[at].args[0]: rows for at, rows in found.items() if tape[at].edge.plain_relu}
    for at, step in enumerate(tape.instructions):
        centred = tape[step.args[0]] if step.kind == "mul" else step
        if centred.kind == "sub" and at in found:
            # BatchNorm's input, from its normalised form. PyTorch too would refuse changed statistics.
            mean, deviation = tape[centred.args[1]], tape[step.args[1]]
            spread = (tensors[deviation.matrices[0].index].float() + deviation.number).sqrt()
            found.setdefault(centred.args[0], found[at] * spread + tensors[mean.matrices[0].index])

    def seen(at: int, result: Tensor) -> Tensor:
        op, result = graph.ops[at], result.clone()
        values, rows = forward.values[at], result.movedim(1, -1) if graph.channels_first else result
        pieces = rows.split([tape[value].edge.width for value in values], -1) if values else ()
        for index, (value, piece) in enumerate(zip(values, pieces, strict=True)):
            if value in found:
                piece.copy_(found[value].view(piece.shape))
            elif op.kind == "concat" and not live[op.args[index]]:
                piece.zero_()  # Only zeros meet it, but it may have become NaN.
            if value in signs:  # Of a ReLU only the output is saved, which its input must agree with.
                output = signs[value].view(piece.shape)
                piece.copy_(torch.where(output <= 0, torch.where(piece < 0, piece, 0), output))
        return result

    return Recalled(_weights(forward, saved[0]), seen)
