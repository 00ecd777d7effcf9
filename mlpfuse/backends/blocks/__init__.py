"""Running blocks: in torch ops, in the Triton kernels, and under autograd."""
