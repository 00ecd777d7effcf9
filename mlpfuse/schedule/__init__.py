"""From a graph to tiles, slices, and what is saved for the backward."""
