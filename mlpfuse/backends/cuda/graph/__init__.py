"""Kernels that are generated for any graph: chains and blocks in every precision, and their derivatives."""
