"""Triton kernels and their launch settings. Only ``settings`` imports without Triton."""
