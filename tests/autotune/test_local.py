"""Timing a chain during a user's forward."""

import contextlib
import copy
import random
from dataclasses import dataclass, replace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mlpfuse
from mlpfuse import warn
from mlpfuse.autotune import local
from mlpfuse.autotune.planner import Planner
from mlpfuse.cost import store
from mlpfuse.cost.search_space import SearchSpace
from mlpfuse.cost.table import Candidate
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Workload
from tests.cost import toy

TINY = Workload.of(Chain.of((4, 8, 2)), "fp32", training=True)


@pytest.fixture
def timed(monkeypatch):
    """The candidates that planners time, on the toy GPU."""
    toy.install(monkeypatch, ("narrow", "wide", "compiler-error", "wrong"))
    log = []

    @dataclass(frozen=True)
    class LoggingBenchmarker(toy.ToyBenchmarker):
        def series(self, candidate, runner):
            log.append(candidate)
            return super().series(candidate, runner)

    monkeypatch.setattr(Planner, "benchmarker", lambda self: toy.benchmarker(LoggingBenchmarker))
    return log


def fresh_planner(offered=("narrow", "wide"), **options):
    table = store.combine(toy.GPU, store.tables_for(toy.GPU))
    return toy.planner(table, toy.CPU, {"triton": toy.ToyBackend(offered=offered)}, **options)


def test_a_chain_is_timed_once_for_all_row_counts_and_processes(timed):
    planner, rival = fresh_planner(), fresh_planner()
    assert planner.decide(toy.FIELD, 100, may_measure=True).backend == "triton"
    assert len(timed) == 3
    for one in (planner, rival, fresh_planner(), fresh_planner(measure=False)):
        for rows in (1, 777, 2**22):
            decision = one.decide(toy.FIELD, rows, may_measure=True)
            assert decision.backend == "triton" and "measured" in decision.reason
    assert len(timed) == 3


@pytest.mark.parametrize("change", ["revision", "config"])
def test_what_was_set_aside_is_timed_again_once(timed, monkeypatch, change):
    fresh_planner().decide(toy.FIELD, 100, may_measure=True)
    offered = ("narrow", "wide") if change == "revision" else ("new",)
    toy.install(monkeypatch, offered)
    monkeypatch.setitem(toy.REVISIONS, "triton", toy.REVISIONS["triton"] + (change == "revision"))
    waiting = fresh_planner(offered).decide(toy.FIELD, 100)
    assert waiting.provisional and not waiting.spans and "set aside 3 " in waiting.reason
    for _ in range(2):
        decision = fresh_planner(offered).decide(toy.FIELD, 100, may_measure=True)
        assert decision.backend == "triton" and "measured" in decision.reason
        assert timed[3:] == [Candidate(toy.FIELD, "triton", config) for config in offered]


@pytest.mark.parametrize(("rows", "times"), [(100, False), (2**27, True)])
def test_a_config_that_the_table_lacks_is_timed_for_long_calls(timed, rows, times):
    backend = {"triton": toy.ToyBackend(offered=("narrow", "wide", "new"))}
    decision = toy.planner(toy.small_table(), toy.CPU, backend).decide(toy.FIELD, rows, may_measure=True)
    assert decision.spans and (Candidate(toy.FIELD, "triton", "new") in timed) == times


def test_a_backend_that_was_set_aside_is_timed_although_another_gains(timed, monkeypatch):
    table, slow = toy.small_table(), Candidate(toy.FIELD, "cuda", "wide")
    table.series[slow] = replace(toy.series_of(slow), host_us=35)
    table.revisions = {"cuda": toy.REVISIONS["cuda"], "triton": toy.REVISIONS["triton"] + 1}
    toy.write(store.cache_file(toy.GPU), table)
    usable = {**toy.TOY, "cuda": toy.ToyBackend("cuda", ("wide",))}
    planner = toy.planner(store.cached_table(toy.GPU), toy.CPU, usable)
    waiting = planner.decide(toy.FIELD, 100)
    assert waiting.backend == "cuda" and waiting.provisional
    assert planner.decide(toy.FIELD, 100, may_measure=True).backend == "triton"


def test_timing_waits_until_it_is_allowed(timed):
    waiting = fresh_planner().decide(toy.FIELD, 100)
    never = fresh_planner(measure=False).decide(toy.FIELD, 100, may_measure=True)
    assert (waiting.spans, waiting.provisional, never.spans, never.provisional) == ((), True, (), False)
    assert not timed


def test_a_table_that_answers_and_a_chain_that_cannot_fuse_are_not_timed(timed):
    planner = toy.planner(toy.full_table(), toy.CPU)
    assert planner.decide(Workload.of(Chain.of((20, 40, 40, 5))), 4096, may_measure=True).backend == "triton"
    assert not fresh_planner().decide(Workload.of(Chain.of((768, 3072, 768))), 4096, may_measure=True).spans
    assert not timed


def test_a_close_call_is_settled_by_timing(timed):
    planner = toy.planner(toy.full_table(), toy.CPU)
    chains = (Chain.of((width, width + 9, 70, 90)) for width in range(20, 250, 5))
    close = next(one for one in map(Workload.of, chains) if planner.decide(one, 2**20).provisional)
    decision = planner.decide(close, 2**20, may_measure=True)
    assert Candidate(close, "torch") in timed and not decision.provisional
    assert toy.wall_of(close, decision.spans, 2**20) <= toy.wall_of(close, (), 2**20)


def test_a_guessed_gain_under_twofold_is_timed_before_it_is_trusted(timed):
    planner = toy.planner(toy.full_table(), toy.CPU)
    guesses = {
        one: planner.decide(one, 2**20)
        for one in (Workload.of(Chain.of((n, 60, 60, 9))) for n in range(5, 200, 3))
    }
    modest = [one for one, guess in guesses.items() if guess.spans and guess.speedup < 2]
    assert modest and all(guesses[one].provisional for one in modest)
    assert "measured" in planner.decide(modest[0], 2**20, may_measure=True).reason


def test_once_a_chain_is_timed_no_guess_for_another_split_is_trusted(timed, monkeypatch):
    """A table that flatters every span of a chain must not send it to the spans that were not timed."""
    chain = Workload.of(Chain.of((7, 50, 50, 50, 50, 50, 9)), training=True)
    planner, series_of = toy.planner(toy.full_table(), toy.CPU), toy.series_of
    guess = planner.decide(chain, 2**20)
    assert guess.spans and guess.provisional

    def slow_when_fused(candidate):
        series = series_of(candidate)
        return replace(
            series, device_us=tuple(us * (9 if candidate.config else 1) for us in series.device_us)
        )

    monkeypatch.setattr(toy, "series_of", slow_when_fused)
    decision = planner.decide(chain, 2**20, may_measure=True)
    assert not decision.spans and "slower fused" in decision.reason and "measured" in decision.reason


def test_a_guess_that_cannot_be_timed_is_not_trusted(monkeypatch):
    planner = toy.planner(toy.full_table(), toy.CPU)
    chain = Workload.of(Chain.of((7, 50, 50, 50, 50, 50, 9)), training=True)
    monkeypatch.setattr(Planner, "benchmarker", lambda self: toy.benchmarker(offered=("no-memory",)))
    monkeypatch.setattr(local, "time_candidates", Mock(side_effect=torch.OutOfMemoryError("out of memory")))
    warn.forget("timing")
    with pytest.warns(RuntimeWarning, match="could not be timed"):
        decision = planner.decide(chain, 2**20, may_measure=True)
    assert not decision.spans and "out of memory" in decision.reason


def test_splits_are_found_without_a_table(timed):
    deep = Workload.of(Chain.of([64] * 6 + [3]), training=True)
    planner = fresh_planner()
    assert [len(planner.decide(deep, rows, may_measure=True).spans) for rows in (2**20, 100)] == [2, 1]
    wide = planner.decide(Workload.of(Chain.of((16, 32, 32, 512, 512, 3))), 100, may_measure=True)
    assert [(span.stop, span.backend) for span in wide.spans] == [(3, "triton"), (5, "torch")]


def test_no_split_strands_one_layer():
    space = SearchSpace(Workload.of(Chain.of([64] * 5), training=True), toy.GPU, toy.TOY)
    assert {len(way.workload.chain.layers) for way in local.worth_timing(space) if way.config} == {
        2,
        4,
    }


def test_a_slow_spell_on_the_host_does_not_decide(monkeypatch):
    @dataclass(frozen=True)
    class DisturbedBenchmarker(toy.ToyBenchmarker):
        def series(self, candidate, runner):
            series = super().series(candidate, runner)
            return replace(series, host_us=series.host_us * (10 if runner else 1))

    monkeypatch.setattr(Planner, "benchmarker", lambda self: toy.benchmarker(DisturbedBenchmarker))
    assert fresh_planner().decide(toy.FIELD, 100, may_measure=True).backend == "triton"


def test_timings_from_a_busy_gpu_are_not_kept(monkeypatch):
    @dataclass(frozen=True)
    class BusyBenchmarker(toy.ToyBenchmarker):
        def series(self, candidate, runner):
            return replace(super().series(candidate, runner), spread=0.2)

    monkeypatch.setattr(Planner, "benchmarker", lambda self: toy.benchmarker(BusyBenchmarker))
    assert fresh_planner().decide(toy.FIELD, 100, may_measure=True).backend == "triton"
    assert store.cached_table(toy.GPU) is None


def test_bad_candidates_are_passed_over(timed):
    planner = fresh_planner(("compiler-error", "wrong", "wide"))
    assert planner.decide(toy.FIELD, 100, may_measure=True).spans[0].config == "wide"
    assert {key.config for key in store.cached_table(toy.GPU).failures} == {"compiler-error", "wrong"}


@pytest.mark.parametrize(
    ("config", "words"), [("no-memory", "out of memory"), ("compiler-error", "shared memory")]
)
def test_when_nothing_can_be_timed_it_warns_once_and_keeps_nothing(timed, monkeypatch, config, words):
    monkeypatch.setattr(warn, "_warned", set())
    planner = fresh_planner((config,))
    with pytest.warns(RuntimeWarning, match=words) as caught:
        decisions = [planner.decide(toy.FIELD, rows, may_measure=True) for rows in (1, 100, 10**6)]
    assert all(not one.spans and not one.provisional and words in one.reason for one in decisions)
    assert len(caught) == 1 and timed.count(Candidate(toy.FIELD, "torch")) == 1
    assert store.cached_table(toy.GPU) is None


def test_the_memory_budget_bounds_the_rows(device):
    benchmarker = replace(toy.benchmarker(toy.RealTimerBenchmarker, budget=2**20), device=device)
    assert benchmarker.series(Candidate(TINY, "torch"), None).rows == (8, 512, 4096)
    with pytest.raises(torch.OutOfMemoryError):
        benchmarker.series(Candidate(toy.FIELD, "torch"), None)


def _time_tiny(device):
    ways = [Candidate(TINY, "torch"), Candidate(TINY, "triton", "narrow")]
    benchmarker = replace(toy.benchmarker(toy.RealTimerBenchmarker, budget=2**20), device=device)
    assert list(local.time_candidates(benchmarker, ways).series) == ways


def test_the_callers_state_neither_reaches_the_timing_nor_is_changed(device):
    def refuse(tensor):
        raise AssertionError("a hook of the caller's saw a tensor")

    def generators():
        on_device = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
        return torch.get_rng_state().tolist(), on_device, random.getstate()

    before = generators()
    with contextlib.ExitStack() as stack:
        counter = stack.enter_context(FlopCounterMode(display=False))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(refuse, refuse))
        stack.enter_context(torch.autocast(device.type, torch.bfloat16))
        stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.device("meta"))
        _time_tiny(device)
        assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled(device.type)
    assert counter.get_total_flops() == 0 and generators() == before


def test_timing_inside_a_backward_does_not_wait_for_itself(device):
    def block(x):
        if torch.is_grad_enabled():
            _time_tiny(device)
        return 2 * x

    x = torch.ones(3, device=device, requires_grad=True)
    checkpoint(block, x, use_reentrant=True).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("training", [False, True])
def test_a_gpu_with_no_table_still_gains(tmp_path, monkeypatch, training):
    monkeypatch.setattr(store, "shipped_folder", lambda: tmp_path)
    timings, time_candidates = [], local.time_candidates
    monkeypatch.setattr(
        local, "time_candidates", lambda *args: timings.append(args) or time_candidates(*args)
    )
    twin = nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))
    twin = twin.cuda().half()
    model = mlpfuse.optimize(copy.deepcopy(twin), backends=["triton"])
    with torch.set_grad_enabled(training):
        for rows in (2**21, 2**22, 3_000_000):
            x = torch.randn(rows, 24, device="cuda", dtype=torch.float16)
            torch.testing.assert_close(model(x), twin(x), atol=2e-3, rtol=2e-3)
    (chain,) = mlpfuse.activity(model).chains
    assert dict(chain.calls) == {"triton": 3}, chain.reason
    assert len(timings) == 1
    assert all(param.grad is None for param in model.parameters())
