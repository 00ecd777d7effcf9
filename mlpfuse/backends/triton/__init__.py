"""mlpfuse's own Triton kernels."""
