"""The tables in profiles/."""

from dataclasses import replace
from itertools import pairwise

import pytest

from mlpfuse import backends
from mlpfuse.autotune import grid, regret
from mlpfuse.autotune.block_shapes import message
from mlpfuse.autotune.planner import Planner, planner_for
from mlpfuse.cost import gpus, schema, store
from mlpfuse.cost.table import Table
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import MODES, Workload
from mlpfuse.options import BUILT_IN_BACKENDS, FUSED_BACKENDS, Options

SCHEDULES = {"block-resident", "block-recompute"}

pytestmark = pytest.mark.parametrize(
    "path", sorted(store.shipped_folder().glob("*.json")), ids=lambda p: p.stem
)


def test_it_is_fresh_compact_and_as_it_was_written(path):
    table = store.resolve(str(path))
    assert gpus.is_named(table.gpu.name, path.stem) and not table.aside
    assert path.read_text() == schema.dumps(table) and path.stat().st_size < 320 * len(table.series)
    assert all(series.error is not None for key, series in table.series.items() if key.backend != "torch")


def test_it_prices_every_mode(path):
    planner = planner_for(path.stem, Options())
    for mode in MODES:
        for training in (False, True):
            small, wide = (
                planner.decide(Workload.of(Chain.of(widths), mode, training=training), 4096)
                for widths in ((10, 40, 40, 40, 2), (768, 3072, 768))
            )
            assert small.backend in BUILT_IN_BACKENDS and small.speedup > 1, small.reason
            assert wide.backend == "torch" and wide.torch_us and "too wide" in wide.reason


def test_each_of_our_backends_is_chosen_somewhere(path):
    planner = planner_for(path.stem, Options())
    decisions = (
        planner.decide(case.workload, case.rows) for case in regret.draw_cases(40, 0, planner.estimator.table)
    )
    assert {span.backend for one in decisions for span in one.spans} >= {"triton", "cuda"}


def test_it_holds_the_whole_grid(path):
    table = store.resolve(str(path))
    wanted = grid.candidates(table.gpu, {name: backends.get(name) for name in FUSED_BACKENDS})
    assert {*wanted} == {*table.series, *table.failures} and len(table.failures) < 5


def test_a_config_that_it_lacks_is_chosen_once_it_is_timed(path):
    table, workload = store.resolve(str(path)), Workload.of(message(16, 32), "fp16", training=True)
    table = replace(
        table, series={key: one for key, one in table.series.items() if key.config not in SCHEDULES}
    )
    planner = Planner(table, Options(), {"triton": backends.get("triton")})
    ways = {way.config: way for way in planner.space(workload).candidates(0, 3)}
    assert set(ways) > SCHEDULES and not any(planner.estimator.estimates([*map(ways.get, SCHEDULES)]))
    (span,) = planner.decide(workload, 2**18).spans
    known = planner.estimator.estimates([ways[span.config]])[0].series
    quicker = replace(known, device_us=tuple(time / 2 for time in known.device_us), own=True)
    planner._learn(Table(table.gpu, series={ways["block-recompute"]: quicker}))
    assert planner.decide(workload, 2**18).spans[0].config == "block-recompute"


def test_it_prices_every_way_to_run_a_random_chain(path):
    """A method that was never timed in some precision is never chosen there."""
    planner = planner_for(path.stem, Options(backends=BUILT_IN_BACKENDS))
    for case in regret.draw_cases(300, 0, planner.estimator.table):
        ways = planner.space(case.workload).candidates(0, len(case.workload.chain.layers))
        assert all(planner.estimator.estimates(ways)), case.workload


@pytest.mark.parametrize("training", [False, True])
def test_no_estimate_outruns_the_tensor_cores(path, training):
    planner = planner_for(path.stem, Options())
    for widths in ([1024] * 5, [768] * 3, [512] * 9, [256] * 13, [256, 4096, 256]):
        workload = Workload.of(Chain.of(widths), "bf16", training=training)
        flops = 2**21 * (1 + 2 * training) * sum(a * b for a, b in pairwise(widths))
        ways = planner.space(workload).candidates(0, len(widths) - 1)
        for estimate in filter(None, planner.estimator.estimates(ways)):
            assert flops / estimate.price(2**20).device < 850e6, widths  # A microsecond's.


def test_it_prices_blocks(path):
    planner = planner_for(path.stem, Options())
    for training in (False, True):
        decision = planner.decide(Workload.of(message(40, 72), "bf16-autocast", training=training), 2**18)
        assert decision.backend == "cuda" and decision.speedup > 1.5, decision.reason
