"""The options that ``optimize`` and ``explain`` share."""

from __future__ import annotations

from dataclasses import dataclass

PRECISIONS = ("auto", "tf32", "bf16", "fp16")
FUSED_BACKENDS = ("triton", "tcnn")


@dataclass(frozen=True)
class Options:
    """Checked arguments of ``optimize``, in a form that can be hashed and pickled."""

    precision: str = "auto"
    backends: tuple[str, ...] = FUSED_BACKENDS  # In order of preference under ``force``.
    force: bool = False
    profile: str | None = None
    measure: bool = True
    skip: tuple[str, ...] = ()
