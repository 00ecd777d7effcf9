"""How the order that steps need is learned and unlearned, priced, and kept."""

import pytest
import torch
from torch import nn

import mlpfuse
from mlpfuse.autotune import derivatives as timings
from mlpfuse.autotune.planner import Planner
from mlpfuse.backends.check import sample
from mlpfuse.backends.derivatives import check
from mlpfuse.backends.derivatives.derivative import function_of
from mlpfuse.cost import store
from mlpfuse.cost.decision import Decision, Span
from mlpfuse.cost.table import Series
from mlpfuse.ir import reference
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Workload
from mlpfuse.options import Options
from mlpfuse.runtime import describe, orders
from mlpfuse.runtime.dispatcher import Dispatcher
from mlpfuse.runtime.programs import BLIND_CALLS, PLAIN_STEPS, WATCHED_CALLS
from tests.chains import ON_GPU
from tests.derivatives.stand_in import programs
from tests.derivatives.test_steps import agree, batched, learned, pinn, residual, slope, stepping
from tests.hazards.twins import Twins, infer, sequential, step

pytestmark = pytest.mark.skipif(ON_GPU, reason="these set the stand-in's faults and prices")

WORKLOAD = Workload.of(Chain.of((2, 8, 1), "tanh"), "fp32", training=True)


def entry(twins):
    (found,) = mlpfuse.activity(twins.model).chains
    return found


def test_the_first_order_takes_over_again_without_compiling(device, backend):
    twins = learned(device)
    assert (entry(twins).setting, entry(twins).reason) == (
        "derivatives",
        "forced, with derivatives of order 3",
    )
    twins.agree(infer, fused=None)
    assert entry(twins).setting == "graph"
    for _ in range(PLAIN_STEPS + 1):
        twins.agree(step, fused=None)
    assert entry(twins).setting == "graph" and len(backend.compiled) == 4
    for _ in range(2):
        agree(twins, pinn, fused=None)
    agree(twins, pinn)
    assert len(backend.compiled) == 4


@pytest.mark.parametrize(
    ("run", "calls"), [(step, 2), (lambda model, x: model(x.clone().requires_grad_()), WATCHED_CALLS + 2)]
)
def test_one_such_step_compiles_nothing(device, backend, run, calls):
    twins = Twins(device, run=pinn, fused=None, tolerance=1e-4, backends=["cuda"])
    for _ in range(calls):
        twins.agree(run, fused=None)
    assert entry(twins).setting == "graph" and not backend.compiled


def test_a_step_may_make_many_calls_before_its_first_backward(device):
    def loss(model, x):
        return slope(sum(model(x * scale) for scale in range(WATCHED_CALLS + 3)), x).square().sum()

    twins = Twins(device, run=stepping(loss), fused=None, tolerance=1e-4, backends=["cuda"])
    for _ in range(2):
        agree(twins, stepping(loss), fused=False)
    agree(twins, stepping(loss))


def test_steps_of_both_kinds_may_alternate(device):
    twins = learned(device)
    for _ in range(2):
        agree(twins, step, fused=None)
        agree(twins, pinn)
    agree(twins, step)


def test_a_habit_that_cannot_be_fused_is_declined_until_it_ends(device, backend):
    run = stepping(lambda model, x: batched(model(x), model[0].weight).square().sum())
    twins = Twins(device, run=run, fused=None, tolerance=1e-4, backends=["cuda"])
    for _ in range(2):
        agree(twins, run, fused=False)
    assert entry(twins).backend == "torch" and "batched" in entry(twins).reason
    for _ in range(BLIND_CALLS + 1):
        step(twins.model, twins.x)
    assert entry(twins).setting == "graph" and not backend.compiled


def test_wrong_numbers_give_one_warning_and_the_original_ops(device, backend):
    backend.gain = 1.001
    with pytest.warns(RuntimeWarning, match="the error of cuda at order 0") as caught:
        twins = learned(device, fused=False)
        for _ in range(2 * BLIND_CALLS):
            pinn(twins.model, twins.x)
    assert sum("mlpfuse" in str(one.message) for one in caught) == 1
    assert entry(twins).calls["cuda"] == 1 and "over the limit" in entry(twins).reason


def test_one_refused_program_keeps_the_others_from_being_compiled(device, backend):
    backend.program_refusal = lambda graph, precision, gpu: "no sums" if graph.where("outer") else None
    twins = learned(device, fused=False)
    assert "no sums" in entry(twins).reason and not backend.compiled


def test_a_block_without_programs_is_tried_ever_more_rarely_and_its_chain_is_fused(device, monkeypatch):
    def normed():
        return sequential().append(nn.RMSNorm(4))

    backend_for = orders._backend_for
    monkeypatch.setattr(
        orders, "_backend_for", lambda one, planner: one.is_chain and backend_for(one, planner)
    )
    monkeypatch.setattr(orders, "BLIND_CALLS", 3)
    twins = Twins(device, normed, run=pinn, fused=None, tolerance=1e-4, backends=["cuda"])
    slow = []
    for count in range(2, 12):
        with programs() as seen:
            pinn(twins.model, twins.x)
        slow += [count] * (not seen or None in seen)
    assert slow == [2, 3, 4, 6]
    agree(twins, pinn)


def test_the_chains_of_a_step_are_compiled_together(device, backend, monkeypatch):
    def pair():
        return nn.ModuleList([sequential(), sequential(nn.SiLU)])

    compiled, verify = [], check.verify
    monkeypatch.setattr(
        check, "verify", lambda *args: compiled.append(len(backend.compiled)) or verify(*args)
    )
    learned(device, stepping(lambda pair, x: slope(pair[0](x) + pair[1](x), x).square().sum()), pair)
    assert compiled == [6] * 6


def test_steady_calls_of_several_sizes_take_the_quick_path(device, monkeypatch):
    run = stepping(lambda model, x: residual(model, x) + model(x[:5].detach()).square().sum())
    twins = learned(device, run)
    agree(twins, run)
    monkeypatch.setattr(Dispatcher, "_dispatch", None)
    agree(twins, run)


@pytest.fixture
def unforced(device, monkeypatch):
    """Makes dispatchers that go by prices, for which the first order gains. Each takes so many steps."""
    monkeypatch.setattr(describe, "check_device", lambda *_: None)
    monkeypatch.setattr(Planner, "decide", lambda *_, **__: Decision((Span(0, 2, "cuda", "graph"),), "gains"))
    monkeypatch.setattr(timings, "_ROWS", (16, 64))

    def trained(rows=(32, 32, 32), **options):
        function_of.cache_clear()  # As in a new process.
        dispatcher = Dispatcher(WORKLOAD.graph, Options(backends=("cuda",), **options))
        for count in rows:
            x, *params = (one.requires_grad_() for one in sample(WORKLOAD, count, device))
            with programs() as seen:
                outputs = dispatcher(x, *params) or reference.run(WORKLOAD, [x, *params])
                residual(lambda _, y=outputs[0]: y, x).backward()
        assert bool(seen and all(seen)) == bool(dispatcher.last.spans)
        return dispatcher.last

    return trained


def set_times(monkeypatch, fused_us):
    """PyTorch takes 100 us for each at any row count, and we take these at 16 and 64 rows."""

    def series(timer, sizes, step_at, extra_us):
        return Series(tuple(sizes), fused_us if extra_us else (100, 100), 1)

    monkeypatch.setattr(timings, "_series", series)


@pytest.mark.parametrize(
    ("us", "words"), [(50, "with derivatives"), (90, "too close"), (150, "slower fused")]
)
def test_the_programs_of_a_step_must_clearly_beat_pytorch(unforced, backend, monkeypatch, us, words):
    set_times(monkeypatch, (us, us))
    decision = unforced()
    assert decision.reason.startswith(words) and (decision.torch_us, decision.fused_us) == (400, 4 * us)
    monkeypatch.setattr(timings, "measure", None)
    backend.compiled.clear()
    assert unforced(measure=False) == decision and len(backend.compiled) == 4 * (us == 50)


@pytest.mark.parametrize(("us", "fused"), [(50, True), (150, False)])
def test_a_chain_that_loses_at_the_first_order_is_watched_too(unforced, monkeypatch, us, fused):
    set_times(monkeypatch, (us, us))
    monkeypatch.setattr(Planner, "decide", lambda *_, **__: Decision((), "loses"))
    assert unforced((32,)).reason == "loses"
    decision = unforced((32, 32))
    assert bool(decision.spans) == fused and "derivatives of order 3" in decision.reason


def test_a_first_order_that_loses_is_watched_only_once(device, backend, unforced, monkeypatch):
    monkeypatch.setattr(Planner, "decide", lambda *_, **__: Decision((), "loses"))
    dispatcher = Dispatcher(WORKLOAD.graph, Options(backends=("cuda",)))
    tensors = [one.requires_grad_() for one in sample(WORKLOAD, 32, device)]
    dispatcher(*tensors)[0].sum().backward()
    assert not any(dispatcher(*tensors) for _ in range(3 * BLIND_CALLS))
    assert dispatcher.last == Decision((), "loses") and not backend.compiled


def test_the_choice_follows_the_rows(unforced, monkeypatch):
    set_times(monkeypatch, (20, 200))
    assert not unforced((16, 16, 16, 64)).spans and unforced((64, 64, 64, 16)).spans


def test_without_timings_nothing_is_promised(unforced, backend):
    assert "measure=True" in unforced(measure=False).reason and not backend.compiled


@pytest.mark.parametrize("text", ["", "[]", "[[[1], [2], 3], [[1], [-2], 3]]", '{"a": 1}', "[1, 2]"])
def test_a_damaged_timing_is_made_again(unforced, monkeypatch, text):
    set_times(monkeypatch, (50, 50))
    decision, files = unforced(), [*store.cache_folder().glob("*.derivatives/*")]
    whole = [file.read_text() for file in files]
    for file in files:
        file.write_text(text)
    assert unforced() == decision and len(files) == 4 and whole == [file.read_text() for file in files]


def test_real_timings_leave_the_generator_alone(unforced):
    state = torch.get_rng_state()
    decision = unforced()
    assert decision.torch_us > 0 and decision.fused_us > 0 and torch.equal(state, torch.get_rng_state())
