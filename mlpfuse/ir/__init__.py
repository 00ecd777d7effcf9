"""The graph IR: descriptions of the work, frozen, hashable and without tensors."""
