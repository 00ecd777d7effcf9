"""The tables in profiles/."""

import pytest

from mlpfuse.chain import MODES, Chain, Workload
from mlpfuse.cost import cards, grid, schema, store
from mlpfuse.cost.planner import planner_for
from mlpfuse.options import Options

pytestmark = pytest.mark.parametrize(
    "path", sorted(store.shipped_folder().glob("*.json")), ids=lambda p: p.stem
)


def test_it_is_fresh_compact_and_as_it_was_written(path):
    table = store.resolve(str(path))
    assert cards.is_named(table.card.name, path.stem)
    assert path.read_text() == schema.dumps(table) and path.stat().st_size < 2**19
    assert all(series.error is not None for key, series in table.series.items() if key.backend != "torch")


def test_it_prices_every_mode(path):
    planner = planner_for(path.stem, Options())
    for mode in MODES:
        for training in (False, True):
            small, wide = (
                planner.decide(Workload.of(Chain.of(widths), mode, training=training), 4096)
                for widths in ((10, 40, 40, 40, 2), (768, 3072, 768))
            )
            assert small.backend == "triton" and small.speedup > 1, small.reason
            assert wide.backend == "torch" and wide.torch_us and "too wide" in wide.reason


def test_the_settings_offered_today_were_measured(path):
    planner = planner_for(path.stem, Options(backends=("triton",)))
    table = planner.estimator.table
    for chain in grid.COMMON:
        for workload in Workload.of(chain), Workload.of(chain, "fp16-autocast", training=True):
            ways = planner.menu(workload).candidates(0, len(chain.layers))
            assert ways and all(way in table.series or way in table.failures for way in ways)
