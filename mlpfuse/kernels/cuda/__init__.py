"""Kernels for Hopper in CUDA C++, compiled at run time. Python makes the plans that they read."""
