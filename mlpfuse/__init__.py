"""Fused GPU kernels for the small MLPs of a PyTorch model."""

from mlpfuse.api import activity, compare, explain, optimize, restore
from mlpfuse.report import ChainReport, Comparison, Report

__version__ = "0.2.0"
__all__ = ["ChainReport", "Comparison", "Report", "activity", "compare", "explain", "optimize", "restore"]
