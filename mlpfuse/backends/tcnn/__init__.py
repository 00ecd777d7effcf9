"""tinycudann as a backend."""
