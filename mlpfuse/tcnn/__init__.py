"""tinycudann's modules, with its configs and checkpoints: ``from mlpfuse import tcnn``."""

from mlpfuse.tcnn.modules import (
    Encoding,
    Network,
    NetworkWithInputEncoding,
    free_temporary_memory,
    supports_jit_fusion,
)

__all__ = ["Encoding", "Network", "NetworkWithInputEncoding", "free_temporary_memory", "supports_jit_fusion"]
