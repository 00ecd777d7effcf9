"""The planner: one for each card and set of options. It answers how a workload should be run."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch

from mlpfuse import backends
from mlpfuse.backends.device import INTERPRETER, card_of
from mlpfuse.chain import Card, Workload
from mlpfuse.cost import store
from mlpfuse.cost.decision import Decision
from mlpfuse.cost.forced import forced_spans
from mlpfuse.cost.menu import Menu
from mlpfuse.cost.table import TableError
from mlpfuse.options import Options


class Planner:
    def __init__(self, card: Card, options: Options, device: torch.device | None) -> None:
        self.card, self.options, self.device = card, options, device
        self.backends, self.absent = {}, {}
        for name in options.backends:
            try:
                backend = backends.get(name)
                why = None if device is None and name == "triton" else backend.missing()
            except ImportError as error:
                why = str(error)
            if why:
                self.absent[name] = why
            else:
                self.backends[name] = backend

    def decide(
        self,
        workload: Workload,
        rows: int,
        *,
        device_only: bool = False,
        may_measure: bool = False,
        exclude: frozenset[tuple[int, int, str, str]] = frozenset(),
    ) -> Decision:
        if not self.options.force:
            if self.device is not None and self.device.type != "cuda":
                return Decision((), f"the tensors are on {self.device.type}, and fusing needs a CUDA GPU")
            return Decision((), f"no cost table for {self.card.name}; run `mlpfuse profile`")
        menu = Menu(workload, self.card, self.backends)
        if spans := forced_spans(menu, exclude):
            return Decision(spans, "forced")
        causes = {**menu.refusals(), **self.absent}
        return Decision(
            (), "; ".join(f"{name}: {why}" for name, why in causes.items()) or "its kernels failed"
        )


@functools.cache
def planner_for(target: torch.device | str, options: Options) -> Planner:
    if isinstance(target, torch.device):
        return Planner(card_of(target), options, target)
    try:
        card = store.resolve(options.profile or target).card
    except TableError:
        if options.profile or not options.force:
            raise
        card = replace(INTERPRETER, name=target)
    return Planner(card, options, None)
