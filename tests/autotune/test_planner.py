import itertools
import statistics
from dataclasses import replace

import numpy
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from mlpfuse.autotune import regret
from mlpfuse.autotune.planner import Planner, planner_for
from mlpfuse.cost import fit
from mlpfuse.cost.decision import Span
from mlpfuse.cost.fit import nonnegative
from mlpfuse.cost.search_space import candidate_of
from mlpfuse.cost.table import ROWS, Candidate, Series
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Workload
from mlpfuse.options import Options
from tests.cost import toy

DEEP = Workload.of(Chain.of([64] * 6 + [3]), "fp16-autocast", training=True)
WIDE_MIDDLE = Workload.of(Chain.of((16, 32, 32, 512, 512, 32, 32, 16)))


@pytest.fixture(scope="module")
def profiled():
    return toy.planner(toy.full_table(), measure=False)


def bounds(decision):
    return [(span.start, span.stop, span.backend) for span in decision.spans]


def forced(workload, usable=toy.TOY, **arguments):
    return toy.planner(toy.table_of([]), usable=usable, force=True).decide(workload, 1, **arguments)


def test_force_takes_the_first_backend_and_config_that_have_not_failed():
    both = {"tcnn": toy.ToyBackend("tcnn", ("jit",)), **toy.TOY}
    failed = [(0, 3, "tcnn", "jit"), (0, 3, "triton", "narrow"), (0, 3, "triton", "wide")]
    for count, expected in enumerate(failed):
        assert forced(toy.FIELD, both, exclude=frozenset(failed[:count])).spans == (Span(*expected),)
    assert len(forced(toy.FIELD, both, exclude=frozenset(failed)).spans) == 2


def test_force_uses_the_fewest_spans():
    assert bounds(forced(WIDE_MIDDLE)) == [(0, 3, "triton"), (3, 4, "triton"), (4, 7, "triton")]
    assert len(forced(Workload.of(Chain.of([16] * 31))).spans) == 3
    nothing = forced(toy.FIELD, {"triton": toy.ToyBackend(longest=0)})
    assert (nothing.spans, nothing.reason) == ((), "triton: too long")


def test_a_cpu_is_left_alone_unless_forced():
    assert "on cpu" in planner_for(torch.device("cpu"), Options()).decide(toy.FIELD, 4096).reason
    assert planner_for(torch.device("cpu"), Options(force=True)).decide(toy.FIELD, 4096).backend == "triton"


def test_no_table_and_no_backend_say_what_to_do():
    decision = toy.planner(toy.table_of([]), toy.CPU, measure=False).decide(toy.FIELD, 4096, may_measure=True)
    assert not decision.spans and not decision.provisional
    assert decision.reason == "no cost table for Toy T100 SXM; run `mlpfuse profile`, or pass measure=True"
    absent = Planner(toy.small_table(), Options(), {}, {"tcnn": "tinycudann is not installed"})
    assert absent.decide(toy.FIELD, 4096).reason == "tcnn: tinycudann is not installed"


def test_measured_times_are_reported_as_they_are():
    decision = toy.planner(toy.small_table()).decide(toy.FIELD, 2**20)
    assert decision.spans == (Span(0, 3, "triton", "narrow"),) and "measured" in decision.reason
    assert decision.torch_us == toy.wall_of(toy.FIELD, (), 2**20)
    assert decision.fused_us == toy.wall_of(toy.FIELD, decision.spans, 2**20)


@pytest.mark.parametrize(("fused_us", "backend"), [(90, "triton"), (98, "torch"), (110, "torch")])
def test_a_gain_must_be_beyond_the_noise(fused_us, backend):
    table = toy.table_of([])
    table.series[Candidate(toy.FIELD, "torch")] = Series((8,), (100,), 1)
    table.series[Candidate(toy.FIELD, "triton", "wide")] = Series((8,), (fused_us,), 1)
    assert toy.planner(table).decide(toy.FIELD, 8).backend == backend


@pytest.mark.parametrize(("fused_us", "backend"), [(990, "triton"), (1010, "torch")])
def test_a_tie_on_the_device_goes_to_the_side_that_spares_the_host(fused_us, backend):
    table = toy.table_of([])
    table.series[Candidate(toy.FIELD, "torch")] = Series((8,), (1000,), 600)
    table.series[Candidate(toy.FIELD, "triton", "wide")] = Series((8,), (fused_us,), 200)
    assert toy.planner(table).decide(toy.FIELD, 8).backend == backend
    assert toy.planner(table).decide(toy.FIELD, 8, device_only=True).backend == "torch"


def test_with_a_table_only_the_likely_winners_are_timed(profiled):
    workload = Workload.of(Chain.of([48] * 7), "fp16-autocast", training=True)
    unpriced, priced = (one.to_time(workload, 2**20) for one in (toy.planner(toy.table_of([])), profiled))
    chosen = {candidate_of(workload, span) for span in profiled.decide(workload, 2**20).spans}
    assert chosen < set(priced) and len(priced) < len(unpriced)
    assert any(way.workload == workload and way.backend == "triton" for way in priced)


def test_under_capture_host_time_does_not_count():
    table = toy.table_of([])
    table.series[Candidate(toy.FIELD, "torch")] = Series((8,), (10,), 100)
    table.series[Candidate(toy.FIELD, "triton", "wide")] = Series((8,), (20,), 20)
    assert toy.planner(table).decide(toy.FIELD, 8).backend == "triton"
    assert toy.planner(table).decide(toy.FIELD, 8, device_only=True).backend == "torch"


@pytest.mark.parametrize(("fused_us", "backend"), [(450, "triton"), (600, "torch")])
def test_a_split_with_pytorch_must_pay_for_the_mixing(fused_us, backend):
    workload, table = Workload.of(Chain.of((16, 32, 32, 512, 512))), toy.table_of([])
    table.series[Candidate(workload, "torch")] = Series((8,), (10,), 1000)
    table.series[Candidate(workload.span(3, 4), "torch")] = Series((8,), (5,), 250)
    table.series[Candidate(workload.span(0, 3), "triton", "wide")] = Series((8,), (5,), fused_us)
    assert toy.planner(table).decide(workload, 8).backend == backend


def test_each_backend_is_chosen_where_it_wins():
    table, tcnn = toy.small_table(), Candidate(toy.FIELD, "tcnn", "jit")
    table.series[tcnn] = Series((8, 2**20), (1, 20), 60)
    planner = toy.planner(table, usable={**toy.TOY, "tcnn": toy.ToyBackend("tcnn", ("jit",))})
    assert [planner.decide(toy.FIELD, rows).backend for rows in (8, 2**20)] == ["triton", "tcnn"]


def test_failures_are_avoided():
    table = toy.small_table()
    narrow = frozenset({(0, 3, "triton", "narrow")})
    assert toy.planner(table).decide(toy.FIELD, 8, exclude=narrow).spans[0].config == "wide"
    table.update(replace(toy.table_of([]), failures={Candidate(toy.FIELD, "triton", "wide"): "no room"}))
    assert toy.planner(table).decide(toy.FIELD, 8, exclude=narrow).reason == "its kernels failed: no room"


def test_training_is_split_only_where_the_device_sets_the_pace(profiled):
    assert bounds(profiled.decide(DEEP, 1024)) == [(0, 6, "triton")]
    assert bounds(profiled.decide(DEEP, 2**20)) == [(0, 3, "triton"), (3, 6, "triton")]
    assert len(profiled.decide(replace(DEEP, training=False), 2**20).spans) == 1


def test_wide_and_long_chains_are_split(profiled):
    assert bounds(profiled.decide(WIDE_MIDDLE, 64)) == [(0, 3, "triton"), (3, 4, "torch"), (4, 7, "triton")]
    spans = profiled.decide(Workload.of(Chain.of([16] * 121)), 64).spans
    assert [(span.start, span.stop) for span in spans] == [(i, i + 12) for i in range(0, 120, 12)]


def test_a_chain_that_is_too_wide_gets_both_times(profiled):
    decision = profiled.decide(Workload.of(Chain.of((768, 3072, 768), "gelu")), 4096)
    assert not decision.spans and decision.fused_us > decision.torch_us
    assert "too wide" in decision.reason and f"{decision.torch_us:,.0f} us in PyTorch" in decision.reason


def _with_quick_layers(workload):
    """PyTorch by the formula, and a kernel for each layer that takes a third of that time."""
    layers = [workload.span(at, at + 1) for at in range(len(workload.chain.layers))]
    table = toy.table_of(Candidate(one, "torch") for one in (workload, *layers))
    for layer in layers:
        slow = table.series[Candidate(layer, "torch")]
        quick = replace(slow, device_us=tuple(time / 3 for time in slow.device_us), host_us=1)
        table.series |= {Candidate(layer, "triton", config): quick for config in ("narrow", "wide")}
    return table


@pytest.mark.parametrize("widths", [(256, 256), (256, 1), (512, 512, 512)])
def test_lone_layers_are_fused_only_on_long_calls_in_strict_fp32(widths):
    for mode, rows in itertools.product(("fp32", "tf32", "bf16"), (512, 2**18)):
        workload = Workload.of(Chain.of(widths), mode, training=True)
        decision = toy.planner(_with_quick_layers(workload)).decide(workload, rows)
        lone = [(at, at + 1, "triton") for at in range(len(widths) - 1)]
        assert bounds(decision) == lone * (mode == "fp32" and rows > 512)


@pytest.mark.parametrize("widths", [(256, 256), (512, 512, 512)])
def test_lone_layers_are_timed_only_for_long_calls(widths):
    planner, workload = toy.planner(toy.table_of([]), toy.CPU), Workload.of(Chain.of(widths), "fp32")
    planner.benchmarker = toy.benchmarker
    assert not planner.decide(workload, 4096, may_measure=True).spans and not planner.estimator.table.series
    assert "measured" in planner.decide(workload, 2**18, may_measure=True).reason


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([8, 64, 200, 512]), min_size=3, max_size=7), st.sampled_from(ROWS), st.booleans()
)
def test_the_split_is_near_the_best_of_all(widths, rows, training):
    workload, depth = Workload.of(Chain.of(widths), training=training), len(widths) - 1
    space = toy.planner(toy.table_of([])).space(workload)
    ways = {(i, i + 1): [Candidate(workload.span(i, i + 1), "torch")] for i in range(depth)}
    ways |= {(i, j): space.candidates(i, j) for i in range(depth) for j in range(i + 2, depth + 1)}
    walls = []
    for size in range(depth):
        for cuts in itertools.combinations(range(1, depth), size):
            pairs = itertools.pairwise((0, *cuts, depth))
            options = [[Span(*pair, *way[1:]) for way in ways[pair]] for pair in pairs]
            walls += [toy.wall_of(workload, spans, rows) for spans in itertools.product(*options)]
    table = toy.table_of(way for some in ways.values() for way in some)
    table.series = {key: replace(one, own=True) for key, one in table.series.items()}
    spans = toy.planner(table).decide(workload, rows).spans
    assert toy.wall_of(workload, spans, rows) <= 1.12 * min(walls)
    assert all(span.stop - span.start > 1 for span in spans if span.backend != "torch")


def test_the_same_padded_shape_answers_for_its_twins(profiled):
    twin = Candidate(Workload.of(Chain.of((30, 50, 60, 3)), "bf16"), "triton", "narrow")
    (estimate,) = profiled.estimator.estimates([twin])
    assert not estimate.measured
    assert estimate.series.at(2**20) == pytest.approx(toy.series_of(twin).at(2**20), rel=0.05)


def test_fitting_uses_one_blas_thread_and_gives_the_others_back(monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    seen, invert = [], numpy.linalg.inv
    monkeypatch.setattr(numpy.linalg, "inv", lambda matrix: seen.append(threads()) or invert(matrix))
    with threadpool_limits(2, "blas"):
        fit._thread_pools.cache_clear()  # Other tests may have loaded further libraries.
        toy.planner(toy.full_table()).decide(toy.FIELD, 4096)
        assert seen and all(one == {1} for one in seen) and threads() == {2}


def test_choices_off_the_grid_have_little_regret(profiled):
    cases, raw = regret.draw_cases(150, 0, profiled.estimator.table), toy.table_of([])
    for case in cases:
        plans = regret.plans_for(profiled, case, raw)
        case.walls = {spans: toy.wall_of(case.workload, spans, case.rows) for spans in plans}
    outcomes = regret.score(profiled, cases, raw)
    assert len(outcomes) == 150 and sum(bool(outcome.chosen) for outcome in outcomes) > 75
    assert statistics.fmean(outcome.regret for outcome in outcomes) < 0.05
    assert not any(outcome.slower_than_eager for outcome in outcomes)


def test_regret_times_the_next_choice_when_a_span_fails(profiled):
    usable = {"triton": toy.ToyBackend(offered=("compiler-error", "narrow"))}
    table = toy.full_table()
    for key in [key for key in table.series if key.config == "narrow"]:
        table.series[key._replace(config="compiler-error")] = replace(table.series[key], host_us=1)
    planner, case, raw = toy.planner(table, usable=usable), regret.Case(WIDE_MIDDLE, 64), toy.table_of([])
    regret.measure(planner, toy.benchmarker(), [case], raw)
    (outcome,) = regret.score(planner, [case], raw)
    assert raw.failures and {span.config for span in outcome.chosen} <= {"narrow", ""}


def test_the_fit_recovers_coefficients_and_keeps_them_from_going_negative():
    terms = np.random.default_rng(0).uniform(1, 2, (50, 3))
    exact = nonnegative(terms / (terms @ [2, 0, 5])[:, None], np.ones(50))
    assert exact == pytest.approx([2, 0, 5], abs=0.05)
    relative = terms / (terms @ [2, -1, 5])[:, None]
    first, _, last = found = nonnegative(relative, np.ones(50))
    assert found[1] == 0
    assert [first, last] == pytest.approx(np.linalg.lstsq(relative[:, ::2], np.ones(50))[0], rel=0.01)
