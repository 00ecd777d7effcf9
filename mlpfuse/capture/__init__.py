"""From a module's methods to guarded functions that call fused kernels."""
