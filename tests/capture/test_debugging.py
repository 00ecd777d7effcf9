"""Tracebacks, debuggers and coverage see the user's own code."""

import inspect
import pdb
import sys
import traceback
from pdb import set_trace as stop_here
from unittest import mock

import pytest
import torch
from torch import nn

import mlpfuse
from mlpfuse.capture.install import state_of
from tests.capture.helpers import Net, agree, fused_calls, twins

pytestmark = pytest.mark.usefixtures("reference")


class _Fails(nn.Module):
    def forward(self, x):
        if x.isnan().any():
            raise ValueError("not a number")
        return x


class _Model(Net):
    def tail(self, h, *, power=1):
        return super().forward(h) ** power

    def forward(self, x, y):
        x.add_(1)
        h = self.a(x).relu()
        h = self.b(h) + y
        return self.tail(h)


def _users_lines(model, x, y):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        model(x, y)
    frames = [
        (frame, line) for frame, line in traceback.walk_tb(caught.tb) if frame.f_code.co_filename == __file__
    ]
    assert all(frame.f_globals["__name__"] == __name__ for frame, _ in frames)
    traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    return str(caught.value), [(id(frame.f_code), line) for frame, line in frames], x.nan_to_num().tolist()


@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize(
    ("x_width", "y"), [(5, torch.ones(8)), (8, torch.ones(7)), (8, torch.full((8,), torch.nan))]
)
def test_a_traceback_has_the_users_frames_and_nothing_runs_twice(x_width, y, called):
    model, plain = twins(_Model(lambda m, h: m.check(h), check=_Fails()))
    if called:
        agree(model, plain, torch.ones(3, 8), torch.ones(8))
    ours, theirs = (_users_lines(net, torch.ones(3, x_width), y) for net in (model, plain))
    assert ours[1:] == theirs[1:] and state_of(model).built[0].rewrites


def _lines_seen(run):
    seen, before = [], sys.gettrace()

    def watch(frame, event, _):
        if frame.f_code is _Model.forward.__code__:
            seen.append((event, frame.f_lineno, type(frame.f_locals["x"])))
            return watch

    sys.settrace(watch)
    try:
        run()
        assert sys.gettrace() is watch
    finally:
        sys.settrace(before)
    return seen


@pytest.mark.parametrize("called", [False, True])
def test_a_debugger_steps_through_the_original(called):
    model, plain = twins(_Model(lambda m, h: h))
    args = torch.ones(3, 8), torch.ones(8)
    if called:
        model(*args)
    assert _lines_seen(lambda: model(*args)) == _lines_seen(lambda: plain(*args)) != []
    model(*args)
    assert list(fused_calls(model).values()) == [1 + called]


def test_explain_works_under_a_debugger_which_sees_no_proxy():
    reports, args = [], (torch.ones(3, 8), torch.ones(8))
    seen = _lines_seen(lambda: reports.append(mlpfuse.explain(_Model(lambda m, h: h), args, force=True)))
    assert reports[0].chains[0].layers == ("a", "b") and not seen


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
def test_coverage_by_monitoring_sees_the_original():
    model = mlpfuse.optimize(_Model(lambda m, h: h), force=True)
    sys.monitoring.use_tool_id(sys.monitoring.COVERAGE_ID, "coverage")
    try:
        model(torch.ones(3, 8), torch.ones(8))
    finally:
        sys.monitoring.free_tool_id(sys.monitoring.COVERAGE_ID)
    assert not mlpfuse.activity(model).chains


def _by_pdb(m, x):
    y = m.b(m.a(x).relu())
    pdb.set_trace()
    return y


def _by_builtin(m, x):
    y = m.b(m.a(x).relu())
    breakpoint()
    return y


def _by_another_name(m, x):
    y = m.b(m.a(x).relu())
    stop_here()
    return y


def _by_hand(m, x):
    y = m.b(m.a(x).relu())
    pdb.Pdb().set_trace(inspect.currentframe())
    return y


@pytest.mark.parametrize("body", [_by_pdb, _by_builtin, _by_another_name, _by_hand])
def test_a_breakpoint_stops_once_in_the_users_frame(body, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    monkeypatch.setattr("_pytest.debugging.pytestPDB._pluginmanager", None)  # It would announce each stop.
    stops = []

    def stop(_, frame, **kwargs):
        stops.append((frame.f_code, frame.f_back.f_code, type(frame.f_locals["y"])))

    model = mlpfuse.optimize(Net(lambda m, x: m.c(m.a(x).relu()) + body(m, x)), force=True)
    with mock.patch.object(pdb.Pdb, "set_trace", stop):
        for _ in range(2):
            model(torch.ones(3, 8))
    assert stops == [(body.__code__, model.body.__code__, torch.Tensor)] * 2


def test_a_breakpoint_that_is_not_reached_costs_no_fusion():
    model, plain = twins(Net(lambda m, x: breakpoint() if m.debug else m.b(m.a(x).relu()), debug=False))
    agree(model, plain, torch.ones(3, 8))
    assert fused_calls(model)
