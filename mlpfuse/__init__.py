"""Fused GPU kernels for the small MLPs of a PyTorch model."""
