"""Completes a report with the layers that are in no chain, and with the share of the work that is fused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import nn

from mlpfuse.capture.state import is_skipped
from mlpfuse.report import ChainReport, Report


def _widths(module: nn.Module) -> tuple[int, int] | None:
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    if isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) and set(module.kernel_size) == {1}:
        return module.in_channels, module.out_channels
    return None


def _why_alone(model: nn.Module, name: str, flops: Mapping[str, int] | None, skip: Sequence[str]) -> str:
    layer = model.get_submodule(name)
    if is_skipped(name, skip):
        return "matches a pattern in skip"
    if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention):
        return "attention is not fused"
    if not isinstance(layer, nn.Linear) and (layer.groups, set(layer.stride)) != (1, {1}):  # type: ignore[arg-type]
        return "a convolution with a stride or groups is not fused"
    if flops is None:
        return "no call has met it in a chain"
    return "no layer next to it can share its kernel" if name in flops else "this call does not run it"


def report(
    model: nn.Module,
    chains: Sequence[ChainReport],
    title: str,
    flops: Mapping[str, int] | None = None,
    skip: Sequence[str] = (),
) -> Report:
    """``flops`` has those of each layer that a call ran, where one was watched."""
    modules = dict(model.named_modules(remove_duplicate=False))
    listed = {id(modules.get(name)) for chain in chains for name in chain.layers}
    others = tuple(
        ChainReport((name,), widths, "torch", _why_alone(model, name, flops, skip), 1.0)
        for name, module in model.named_modules()
        if id(module) not in listed and (widths := _widths(module))
    )
    fused = {name for chain in chains for name in chain.fused_layers}
    total = sum(flops.values()) if flops else 0
    share = sum(flops.get(name, 0) for name in fused) / total if flops and total else None
    return Report(tuple(chains), title, others, share)
