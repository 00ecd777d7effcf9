"""Triton kernels and their launch settings. ``settings`` and what it imports need no Triton."""
