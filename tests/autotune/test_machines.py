"""Machines that lack a compiler, runs that must repeat, and the line that shows a wait."""

import io
import itertools
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import mlpfuse
from mlpfuse import progress, warn
from mlpfuse.autotune import planner
from mlpfuse.backends import machine
from mlpfuse.cost import store
from mlpfuse.cost.table import Candidate
from mlpfuse.ir.reference import matmul_precision, tf32_enabled
from mlpfuse.options import Options
from mlpfuse.runtime import route
from tests.autotune.test_local import fresh_planner, timed  # noqa: F401 (a fixture)
from tests.capture.helpers import mlp
from tests.cost import toy

NO_COMPILER = "Failed to find C compiler. Please specify via CC environment variable"


def test_a_fault_of_the_machine_is_told_and_tried_again(timed, monkeypatch):  # noqa: F811
    def precompile(self, workload, gpu, config, layout):
        if config == "narrow":
            raise RuntimeError(NO_COMPILER)

    warn.forget(machine.remedy(NO_COMPILER))
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="install gcc and python3-dev"):
        patch.setattr(toy.ToyBackend, "precompile", precompile)
        assert fresh_planner().decide(toy.FIELD, 2**27, may_measure=True).spans[0].config == "wide"
    assert fresh_planner().decide(toy.FIELD, 2**27, may_measure=True).spans[0].config == "narrow"
    assert timed[2:] == [Candidate(toy.FIELD, "triton", "narrow")]


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        ("CalledProcessError: Command '['/usr/bin/gcc', ... returned non-zero exit status 1.", "Python.h"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'cc'", "set CC"),
        ("OSError: [Errno 28] No space left on device", "TRITON_CACHE_DIR"),
        ("AssertionError: libcuda.so cannot found!", "TRITON_LIBCUDA_PATH"),
        ("DoesNotFit: the kernel needs 300000 bytes of shared memory", None),
    ],
)
def test_remedies(failure, advice):
    assert advice in machine.remedy(failure) if advice else machine.remedy(failure) is None


def test_a_deterministic_choice_does_not_depend_on_earlier_runs(timed, deterministic, monkeypatch):  # noqa: F811
    def choice(options):
        planner._planner.cache_clear()
        found = planner.planner_for(torch.device("cuda", 0), options)
        return found.decide(toy.FIELD, 2**20, may_measure=True).spans

    monkeypatch.setattr(planner, "gpu_of", lambda device: toy.GPU)
    options, table = Options(backends=("triton",)), toy.small_table()
    store.remember(table)
    first, wide = choice(options.in_present_mode()), Candidate(toy.FIELD, "triton", "wide")
    quick = replace(table.series[wide], device_us=(1.0,) * len(table.series[wide].rows), host_us=1, own=True)
    store.remember(replace(table, series={wide: quick}))
    assert choice(options.in_present_mode()) == first != choice(options) and not timed


def test_a_model_notices_deterministic_mode_in_mid_run(device, monkeypatch):
    seen, planner_for = [], route.planner_for
    monkeypatch.setattr(
        route, "planner_for", lambda on, options: seen.append(options) or planner_for(on, options)
    )
    model, x = (
        mlpfuse.optimize(mlp().to(device), force=True, backends=["triton"]),
        torch.randn(5, 8).to(device),
    )
    try:
        for flag in (False, False, False, True):
            torch.use_deterministic_algorithms(flag, warn_only=True)
            model(x)
            assert seen[-1].steady == flag != seen[-1].measure
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_siblings_cached_table_does_not_take_a_shipped_name():
    shipped = store.resolve("h100").gpu
    sibling = replace(shipped, name="NVIDIA H100 PCIe", sm_count=114)
    store.remember(toy.small_table(sibling))
    assert (store.resolve("h100").gpu, store.resolve("h100 pcie").gpu) == (shipped, sibling)


@pytest.mark.parametrize("values", [*itertools.product(("none", "ieee", "tf32"), repeat=3)])
def test_the_tf32_switches_are_left_as_they_were_set(values):
    switches = torch.backends, torch.backends.cudnn, torch.backends.cuda.matmul

    def responses(meddle):
        for switch, value in zip(switches, values, strict=True):
            switch.fp32_precision = value
        meddle()
        found = []
        for switch, value in itertools.product(switches[:2], ("tf32", "ieee", "none")):
            switch.fp32_precision = value
            found.append(tf32_enabled())
        return found

    def meddle():
        for precision in ("fp32", "tf32"):
            with matmul_precision(precision):
                assert tf32_enabled() == (precision == "tf32")

    try:
        assert responses(meddle) == responses(lambda: None)
    finally:
        for switch in switches:
            switch.fp32_precision = "none"


@pytest.mark.parametrize(
    ("terminal", "quiet", "shows"), [(True, 0, True), (True, 60, False), (False, 0, False)]
)
def test_a_long_wait_shows_one_line_on_a_terminal(monkeypatch, terminal, quiet, shows):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    with progress.waiting("compiling kernels for", (8, 16, 4)), progress.waiting("something inside", (1,)):
        time.sleep(0.01)
    *lines, blank, end = screen.getvalue().split("\r")[1:] or ["", ""]
    assert bool(lines) == shows and not (blank.strip() or end)
    assert all(line.endswith(" s, compiling kernels for 8-16-4") for line in lines)


def test_standard_error_may_be_any_writer(monkeypatch):
    monkeypatch.setattr("sys.stderr", SimpleNamespace(write=(written := []).append))
    with progress.waiting("compiling kernels for", (8, 4)):
        assert not written


def test_the_tf32_switch_is_restored_where_cudnns_is_frozen(monkeypatch):
    monkeypatch.setattr(torch.backends, "__allow_nonbracketed_mutation_flag", False)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        with matmul_precision("fp32"):
            assert not tf32_enabled()
        assert tf32_enabled()
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
