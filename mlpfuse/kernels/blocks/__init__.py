"""One kernel for every block, forward and backward: it runs a list of instructions made at compile time."""
