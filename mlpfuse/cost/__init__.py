"""Cost tables, the estimates drawn from them, and the choice of backend."""
