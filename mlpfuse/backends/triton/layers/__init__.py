"""Chains with a kernel for each layer, where 32-bit values are too large to stay in registers."""
