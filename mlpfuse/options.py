"""The options that ``optimize`` and ``explain`` share."""

from __future__ import annotations

from dataclasses import dataclass

PRECISIONS = ("auto", "tf32", "bf16", "fp16")
#: The default. A CUDA build of PyTorch brings all that they need, and they keep the common error bound.
BUILT_IN_BACKENDS = ("triton", "cuda")
#: tinycudann sums in fp16 and its ReLU hides NaN, so it takes part only where the user asks for that.
FUSED_BACKENDS = (*BUILT_IN_BACKENDS, "tcnn")


@dataclass(frozen=True)
class Options:
    """Checked arguments of ``optimize``, in a form that can be hashed and pickled."""

    precision: str = "auto"
    backends: tuple[str, ...] = BUILT_IN_BACKENDS  # In order of preference under ``force``.
    force: bool = False
    profile: str | None = None
    measure: bool = True
    skip: tuple[str, ...] = ()
