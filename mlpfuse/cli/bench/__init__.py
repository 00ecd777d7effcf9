"""``mlpfuse bench``."""
