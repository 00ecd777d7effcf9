"""The Triton kernels that run chains only."""
