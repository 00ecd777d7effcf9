"""Chains in fp32 with a kernel for each layer, since wide values do not fit in registers."""
