"""Fused GPU kernels for the small MLPs of a PyTorch model."""

from mlpfuse.api import activity, explain, optimize, restore
from mlpfuse.report import ChainReport, Report

__all__ = ["ChainReport", "Report", "activity", "explain", "optimize", "restore"]
