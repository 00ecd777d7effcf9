"""A plan's loaded kernels, as a runner or as a program."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from mlpfuse.backends.autograd import dense
from mlpfuse.backends.buffers import freed_before
from mlpfuse.backends.cuda.graph.launcher import Launcher
from mlpfuse.backends.cuda.graph.plans import Pass, Plan, all_builds
from mlpfuse.backends.cuda.source import LINE_BYTES, Build, Load
from mlpfuse.backends.protocol import Recalled, Runner, Saved
from mlpfuse.ir.ops import DROPOUTS
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import Layout, Workload
from mlpfuse.private import allocator

_address = Tensor.data_ptr


def loaders(plans: Collection[Plan], load: Load) -> list[Load]:
    """One for each plan. All kernels are loaded at once, so that they compile side by side."""
    kernels = load(all_builds(plans))

    def own(at: int, builds: Mapping[str, Build]) -> dict[str, Any]:
        return {role: kernels[f"{at} {role}"] for role in builds}

    return [functools.partial(own, at) for at in range(len(plans))]


@contextlib.contextmanager
def all_crowded(parts: Iterable[Program | Runner]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for part in parts:
            stack.enter_context(part.crowded())
        yield


class _Kernels:
    """All those of a plan, loaded."""

    def __init__(self, plan: Plan, device: torch.device, load: Load, members: int = 0) -> None:
        self._kernels = load(plan.builds())
        self._device, self._params, self._pack_blocks = (
            device,
            tuple(plan.packed.params),
            plan.packed.build()[1],
        )
        self._launchers: list[Launcher] = []
        self._members, self._lines, self._empty = members, max(1, plan.packed.lines), allocator(device)
        self.packed_size = (members or 1) * self._lines * LINE_BYTES // 4

    def launcher(self, name: str, planned: Pass) -> Launcher:
        own = {role: self._kernels.get(f"{name} {role}") for role in (*planned.stage.builds, "indices")}
        self._launchers.append(Launcher(planned, own, self._device, self._members, self._lines))
        return self._launchers[-1]

    @contextlib.contextmanager
    def crowded(self) -> Iterator[None]:
        for launcher in self._launchers:
            launcher.crowded = True
        try:
            yield
        finally:
            for launcher in self._launchers:
                launcher.crowded = False

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        packed = self._empty((self.packed_size,), (1,), torch.float32)
        if self._params:
            params = map(_address, map(tensors.__getitem__, self._params))
            self._kernels["pack"].launch(
                self._pack_blocks, _address(packed), self._lines, *params, members=self._members or 1
            )
        return packed


class Program:
    """A graph of primitives as a function of its inputs."""

    def __init__(self, plan: Plan, device: torch.device, load: Load) -> None:
        self._kernels = _Kernels(plan, device, load)
        self._run = self._kernels.launcher("forward", plan.forward)
        self._by_row = plan.needed or (0,)  # With none, it only copies tables.
        self.crowded = self._kernels.crowded

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        like = next(tensors[at] for at in self._by_row if tensors[at] is not None)
        packed, read = self._kernels.pack(tensors), [_address(tensors[at]) for at in self._run.reads]
        return self._run(like, like.numel() // like.shape[-1], _address(packed), read, tensors)


class GraphRunner(Runner):
    """It saves the packed parameters, and a buffer for the values of each size, one after another."""

    def __init__(
        self, plan: Plan, workload: Workload, device: torch.device, layout: Layout, load: Load
    ) -> None:
        super().__init__(workload, layout)
        self._plan, self._empty, graph = plan, allocator(device), workload.graph
        self._kernels = _Kernels(plan, device, load, graph.members)
        self._forward = self._kernels.launcher("forward", plan.forward)
        # Flags go as bytes, which any dtype that a hook may compress them to holds exactly.
        dtypes = {1: torch.uint8, 16: DTYPES.get(workload.precision), 32: torch.float32}
        self._by_row = [
            Saved(size // dtype.itemsize, dtype, True) for bits, size in plan.saves if (dtype := dtypes[bits])
        ]
        if plan.backward:
            self._backward = self._kernels.launcher("backward", plan.backward)
            self.reads, first = plan.needed, len(self.needs) + len(workload.graph.where(*DROPOUTS))
            # Among the tensors that are read and then the gradients.
            self._taken = [
                self.reads.index(at) if at < first else len(self.reads) + at - first
                for at in plan.backward.reads
            ]
            self._places = (*self.reads, *range(first, first + len(graph.outputs)))
            # The gradient of a table has no rows, but its indices have.
            self._like = self.reads.index(last.args[1]) if (last := graph.ops[-1]).kind == "index_add" else -1
            self.saves = (Saved(self._kernels.packed_size, torch.float32), *self._by_row)

    def crowded(self) -> AbstractContextManager[None]:
        return self._kernels.crowded()

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        x = tensors[0]
        rows, packed = x.numel() // x.shape[-1], self._kernels.pack(tensors)
        read = [dense(tensors[at]) for at in self._forward.reads]
        saved = [self._empty((rows, size), (size, 1), dtype) for size, dtype, _ in self._by_row]
        outputs = self._forward(x, rows, _address(packed), [*map(_address, (*read, *saved))], tensors)
        return outputs, (packed, *saved) if self.saves else ()

    def backward(
        self, grads: Sequence[Tensor], read: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> list[Tensor | None]:
        tensors, (packed, *buffers) = (*read, *grads), saved
        like, addresses = (
            tensors[self._like],
            [*map(_address, (*map(tensors.__getitem__, self._taken), *buffers))],
        )
        given = dict(zip(self._places, tensors, strict=True)) if self._backward.is_indexed else tensors
        rows, spare = like.numel() // like.shape[-1], freed_before(saved)
        found = iter(self._backward(like, rows, _address(packed), addresses, given, spare))
        return [next(found) if needed else None for needed in self.needs]

    def recall(self, tensors: Sequence[Tensor], saved: Sequence[Tensor]) -> Recalled:
        (plain, *buffers), packed, graph = saved, self._plan.packed, self.workload.graph
        each = plain.view(graph.members or 1, -1)
        found = {
            at: each[:, packed.plain[at] :][:, : math.prod(param.shape)].view(shape)
            for (at, param), shape in zip(packed.params.items(), graph.given_shapes, strict=True)
        }
        for at, (form, buffer, before, *_) in self._plan.copies:
            rows = len(buffers[buffer])
            matrix = (
                buffers[buffer].flatten()[rows * before // 2 :][: rows * form.pitch].view(rows, form.pitch)
            )
            found[at] = matrix[:, : graph.sizes[at]]
        return Recalled(found)
