"""The options that ``optimize`` and ``explain`` share."""

from __future__ import annotations

from dataclasses import dataclass

PRECISIONS = ("auto", "tf32", "bf16", "fp16")
#: A CUDA build of PyTorch brings all that these need.
BUILT_IN_BACKENDS = ("triton", "cuda")
FUSED_BACKENDS = (*BUILT_IN_BACKENDS, "tcnn")


@dataclass(frozen=True)
class Options:
    """Checked arguments of ``optimize``, in a form that can be hashed and pickled."""

    precision: str = "auto"
    backends: tuple[str, ...] = FUSED_BACKENDS  # In order of preference under ``force``.
    force: bool = False
    profile: str | None = None
    measure: bool = True
    skip: tuple[str, ...] = ()
