"""From a model to its chains: guarded tracing, matching, and rewriting in place."""
