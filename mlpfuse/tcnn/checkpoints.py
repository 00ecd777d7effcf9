"""Refuses a checkpoint whose grid may be laid out otherwise, which the table's size does not show."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

_KEY = "rounded_resolutions"  # In the metadata, so that tinycudann finds no key that it does not know.


def guard(module: nn.Module, resolutions: list[int], made_on_gpu: bool) -> None:
    if resolutions:
        module.register_state_dict_post_hook(partial(_record, resolutions))
        module.register_load_state_dict_pre_hook(partial(_check, resolutions, made_on_gpu))


def _record(
    resolutions: list[int], module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]
) -> None:
    metadata[_KEY] = list(resolutions)


def _check(
    resolutions: list[int],
    made_on_gpu: bool,
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    *_: object,
) -> None:
    # One that does not say is taken for tinycudann's, and so for a GPU's.
    saved = metadata.get(_KEY, resolutions if made_on_gpu else None)
    if f"{prefix}params" not in state or saved == resolutions:
        return
    if saved is None:
        raise RuntimeError(
            f"cannot load {prefix}params: with this per_level_scale a grid's layout depends on a GPU's "
            "rounding, which the checkpoint does not record. Load it on a machine with a GPU, and bring "
            "the whole module from there with torch.save(module)"
        )
    raise RuntimeError(
        f"cannot load {prefix}params: it has grid levels of {saved} vertices on a side, which this module "
        f"rounds to {resolutions}. Bring the whole module from where it was made, with torch.save(module)"
    )
