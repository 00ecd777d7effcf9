import multiprocessing
import time

import pytest

from mlpfuse.autotune import grid, regret
from mlpfuse.autotune.benchmarker import Benchmarker
from mlpfuse.autotune.planner import available
from mlpfuse.autotune.sweep import outstanding, sweep
from mlpfuse.backends.device import gpu_of
from mlpfuse.cost import store
from mlpfuse.cost.table import ROWS, Candidate
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Workload, storage
from tests.cost import toy


def ways(*configs):
    return [Candidate(toy.FIELD, "triton", config) for config in configs]


def test_every_kind_of_failure_costs_one_candidate(tmp_path):
    causes = {
        "compiler-error": "out of shared memory",
        "compiler-abort": "crashed",
        "crash": "crashed",
        "fault": "illegal memory access",
        "wrong": "WrongNumbers",
    }
    good = [f"good {index}" for index in range(len(causes) + 1)]
    configs = [name for pair in zip([*causes, "no-memory"], good, strict=True) for name in pair]
    sweep(ways(*configs), toy.benchmarker(), tmp_path / "t.json")
    table = store.read(tmp_path / "t.json")
    assert set(table.series) == set(ways(*good))
    assert {key.config for key in table.failures} == set(causes)
    assert all(causes[key.config] in why for key, why in table.failures.items())
    assert not multiprocessing.active_children()


def test_a_hang_is_given_up(tmp_path):
    sweep(ways("narrow"), toy.benchmarker(), tmp_path / "t.json")  # The first process is slow to start.
    table = sweep(ways("hang", "wide"), toy.benchmarker(), tmp_path / "t.json", timeout=3)
    assert list(table.series) == ways("wide") and "no answer" in table.failures[ways("hang")[0]]


def test_a_deadline_keeps_what_is_done(tmp_path):
    started = time.monotonic()
    sweep(ways("hang"), toy.benchmarker(), tmp_path / "t.json", deadline=started + 0.5)
    assert time.monotonic() - started < 30
    assert store.read(tmp_path / "t.json").failures == {}


def test_an_interrupted_sweep_is_resumed(tmp_path):
    wanted, path, seen = ways("compiler-error", *"abcde"), tmp_path / "t.json", []

    def interrupt(candidate, result):
        seen.append(candidate)
        if len(seen) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(wanted, toy.benchmarker(), path, report=interrupt)
    left = outstanding(wanted, store.read(path))
    assert set(left) == set(wanted) - set(seen) | {wanted[0]}
    sweep(left, toy.benchmarker(), path)
    assert outstanding(wanted, store.read(path)) == wanted[:1]


@pytest.mark.parametrize(("mode", "training"), [("tf32", False), ("fp16-autocast", True)])
def test_the_real_backends_are_checked_and_timed(tmp_path, device, mode, training):
    usable, _ = available(("triton", "tcnn") if device.type == "cuda" else ("triton",))
    gpu, workload = gpu_of(device), Workload.of(Chain.of((8, 16, 4)), mode, training=training)
    fused = [
        Candidate(workload, name, backend.configs(workload, gpu)[0])
        for name, backend in usable.items()
        if not backend.refusal(workload, gpu)
    ]
    benchmarker = Benchmarker(device, gpu, tuple(usable), 2**30 if device.type == "cuda" else 2**22)
    table = sweep([Candidate(workload, "torch"), *fused], benchmarker, tmp_path / "t.json")
    assert not table.failures and len(table.series) == 1 + len(fused)
    for key, series in store.read(tmp_path / "t.json").series.items():
        assert series.rows == ROWS[: len(series.rows)] and series.host_us > 0
        assert (series.error is not None) == (key.backend != "torch")
        assert (series.gradient_error is not None) == (key.backend != "torch" and training)


def test_every_workload_drawn_is_one_that_a_call_can_give():
    """A training kernel built for fp32 input would read past the end of the halves that it is given."""
    drawn = [one.workload for one in grid.candidates(toy.GPU, toy.TOY)]
    drawn += [case.workload for case in regret.draw_cases(200, 0, toy.table_of([]))]
    uncast = [one for one in drawn if one.input_dtype != storage(one.baseline)]
    assert uncast and not any(one.training for one in uncast)


def test_the_quick_grid_is_part_of_the_full_one():
    usable, _ = available(("triton",), assumed="triton")
    quick, full = (grid.candidates(toy.GPU, usable, quick=quick) for quick in (True, False))
    assert set(quick) < set(full) and len(quick) < len(full) / 2
    kinds = {(one.backend, one.workload.precision, one.workload.training) for one in quick}
    assert len(kinds) == 2 * 4 * 2
