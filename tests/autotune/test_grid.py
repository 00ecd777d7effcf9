import hashlib

from mlpfuse.autotune import grid
from mlpfuse.cost.notation import chain_text


def test_the_grid_stays_as_the_shipped_tables_were_profiled():
    """One more choice in a random draw, such as a new activation, would change every draw after it."""
    drawn = [(chain_text(one.chain), one.precision, one.training) for one, _ in grid._workloads(False)]
    assert hashlib.sha256(repr(drawn).encode()).hexdigest()[:16] == "5ceab644b136e0dd"
