"""Tuned kernels for chains in 16 bits whose weights and gradients fit on the chip."""
