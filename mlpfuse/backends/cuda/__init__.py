"""mlpfuse's own CUDA kernels for Hopper."""
