"""The Triton kernels that run any graph."""
