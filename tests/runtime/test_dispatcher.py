import copy
import pickle
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from mlpfuse import private
from mlpfuse.autotune.planner import Planner
from mlpfuse.backends.check import sample
from mlpfuse.backends.triton.backend import BACKEND as TRITON
from mlpfuse.cost.decision import Decision
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.workload import Workload
from mlpfuse.options import Options
from mlpfuse.runtime import runners
from mlpfuse.runtime.dispatcher import QUICK_DECLINES, Dispatcher, never_gains
from tests.chains import assert_within_contract, exact_output, run_chain
from tests.hazards.test_blocks import Heads
from tests.hazards.twins import N_IN, fuse, infer

CHAIN = Chain.of([24, 40, 8], "tanh")
FORCED = Options(backends=("triton",), force=True)


class ChainDispatcher(Dispatcher):
    """Gives the one output itself."""

    def __init__(self, chain, options):
        super().__init__(Graph.of(chain), options)
        self.chain = chain

    def __call__(self, *tensors):
        outputs = super().__call__(*tensors)
        return outputs and outputs[0]


def tensors(device, chain=CHAIN, mode="fp32", rows=60, grad=False):
    x, *params = sample(Workload.of(chain, mode), rows, device)
    return x.requires_grad_(grad), [param.requires_grad_(grad) for param in params]


def shifted(tensor):
    """The same values, starting one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


INPUTS = {
    "three dimensions": lambda x: x.view(3, 20, 24),
    "five dimensions": lambda x: x.view(1, 3, 2, 10, 24),
    "every other row": lambda x: x[::2],
    "columns of a wider tensor": lambda x: torch.cat([x, x], 1)[:, 8:32],
    "odd columns of a wider tensor": lambda x: torch.cat([x, x[:, :3]], 1)[:, :24],
    "transposed": lambda x: x.T.contiguous().T,
    "leading dimensions swapped": lambda x: x.view(3, 20, 24).transpose(0, 1),
    "expanded rows": lambda x: x[:, None].expand(60, 2, 24),
    "expanded columns": lambda x: x[:, :1].expand(60, 24),
    "misaligned": shifted,
}
PARAMS = {
    "contiguous": lambda param: param,
    "transposed": lambda param: param.t().contiguous().t(),
    "sliced": lambda param: torch.stack([param, param], -1)[..., 0],
    "misaligned": shifted,
}


@pytest.mark.parametrize("input_kind", INPUTS)
@settings(max_examples=2)
@given(param_kind=st.sampled_from(list(PARAMS)), mode=st.sampled_from(["fp16", "fp32"]))
def test_any_strides(device, input_kind, param_kind, mode):
    x, params = tensors(device, mode=mode)
    x, params = INPUTS[input_kind](x), [PARAMS[param_kind](param) for param in params]
    dispatcher = ChainDispatcher(CHAIN, FORCED)
    found = dispatcher(x, *params)
    assert dispatcher.calls == {"triton": 1}
    assert found.is_contiguous()
    assert_within_contract(found, run_chain(CHAIN, x, params), exact_output(CHAIN, x, params))


def assert_trains_like_torch(dispatcher, x, params, weigh=lambda y: y):
    grad = weigh(torch.randn(*x.shape[:-1], dispatcher.chain.widths[-1], device=x.device))
    inputs = [tensor for tensor in (x, *params) if tensor.requires_grad]
    outputs = (
        dispatcher(x, *params),
        run_chain(dispatcher.chain, x, params),
        exact_output(dispatcher.chain, x, params),
    )
    assert dispatcher.last.backend == "triton"
    for grads in zip(*(torch.autograd.grad(y, inputs, grad.to(y.dtype)) for y in outputs), strict=True):
        assert_within_contract(*grads)


@pytest.mark.parametrize("param_kind", PARAMS)
def test_gradients_with_any_strides(device, param_kind):
    x, params = tensors(device, grad=True)
    params = [PARAMS[param_kind](param) for param in params]
    assert_trains_like_torch(
        ChainDispatcher(CHAIN, FORCED), x.T.contiguous().T, params, lambda y: y[:1].expand_as(y)
    )


@pytest.mark.parametrize("frozen", [0, 3, 27])
def test_a_chain_too_long_for_one_kernel_is_split(device, frozen):
    chain = Chain.of([8] * 15, "sin")
    x, params = tensors(device, chain, grad=True)
    for tensor in (x, *params)[:frozen]:
        tensor.requires_grad_(False)
    dispatcher = ChainDispatcher(chain, FORCED)
    assert_trains_like_torch(dispatcher, x, params)
    assert len(dispatcher.last.spans) == 2


def test_row_counts_share_their_kernels(device):
    dispatcher = ChainDispatcher(CHAIN, FORCED)
    x, params = tensors(device, rows=300)
    whole = dispatcher(x, *params)
    before = runners.prepared()
    for rows in (1, 15, 16, 17, 64, 299):
        assert torch.equal(dispatcher(x[:rows], *params), whole[:rows])
    assert torch.equal(dispatcher(x[0], *params), whole[0])
    assert runners.prepared() == before


@pytest.mark.gpu
def test_a_fused_chain_allocates_only_its_output(device):
    dispatcher = ChainDispatcher(CHAIN, FORCED)
    x, params = tensors(device, rows=2**16)
    dispatcher(x, *params)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = dispatcher(x, *params)
    assert torch.cuda.max_memory_allocated() - before == y.nbytes


@pytest.mark.parametrize("widens", [False, True])
def test_autocast_over_fp32_parameters(device, widens):
    x, params = tensors(device, grad=True)
    with torch.autocast(device.type, torch.float16):
        (found,) = Dispatcher(Graph.of(CHAIN, "fp32" if widens else ""), FORCED)(x, *params)
        plain = run_chain(CHAIN, x, params)
    assert_within_contract(found, plain.float() if widens else plain, exact_output(CHAIN, x, params))
    found.sum().backward()
    assert all(tensor.grad.dtype == torch.float32 for tensor in (x, *params))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_input_may_change_in_place_where_pytorch_allows_it(device, autocast):
    x, params = tensors(device, grad=True)
    params[0].requires_grad_(autocast)
    grads = []
    for run in (ChainDispatcher(CHAIN, FORCED), lambda h, *params: run_chain(CHAIN, h, params)):
        h = x * 1
        with torch.autocast(device.type, torch.float16, enabled=autocast):
            y = run(h, *params)
        h += 1
        grads += torch.autograd.grad(y.sum(), x)
    assert_within_contract(*grads, torch.autograd.grad(exact_output(CHAIN, x, params).sum(), x)[0])


def test_weights_may_step_before_the_backward_under_autocast(device):
    x, params = tensors(device, grad=True)
    exact = torch.autograd.grad(exact_output(CHAIN, x, params).sum(), x)[0]
    with torch.autocast(device.type, torch.float16):
        outputs = ChainDispatcher(CHAIN, FORCED)(x, *params), run_chain(CHAIN, x, params)
    with torch.no_grad():
        params[2].mul_(2)
    assert_within_contract(*(torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for y in outputs), exact)
    assert_within_contract(*(torch.autograd.grad(y.sum(), x, create_graph=True)[0] for y in outputs), exact)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x, params: (x.double(), [param.double() for param in params]), "float64"),
        (lambda x, params: (x.half(), params), "different dtypes"),
        (lambda x, params: (x[:, :16], params), "24 features"),
        (lambda x, params: (x[:0], params), "no rows"),
        (lambda x, params: (x.to_sparse(), params), "sparse"),
        (lambda x, params: (x.to("meta"), [param.to("meta") for param in params]), "meta"),
        (lambda x, params: (x, [params[0][:5], *params[1:]]), "shape"),
        (lambda x, params: (x.as_subclass(type("Tagged", (torch.Tensor,), {})), params), "subclass"),
    ],
)
def test_what_is_not_supported_is_declined_with_its_reason(device, change, words):
    dispatcher = ChainDispatcher(CHAIN, FORCED)
    x, params = change(*tensors(device))
    assert dispatcher(x, *params) is None
    assert words in dispatcher.last.reason


def test_modes_that_watch_ops_see_the_original(device):
    dispatcher = ChainDispatcher(CHAIN, FORCED)
    x, params = tensors(device)
    with FlopCounterMode(display=False):
        assert dispatcher(x, *params) is None
    with torch.device(device):
        assert dispatcher(x, *params) is not None


def test_a_missing_private_call_means_unfused(device, monkeypatch):
    monkeypatch.setattr(private, "MISSING", "torch lacks something")
    dispatcher = ChainDispatcher(CHAIN, FORCED)
    x, params = tensors(device)
    assert dispatcher(x, *params) is None
    assert dispatcher.last.reason == "torch lacks something"


def test_without_programs_second_derivatives_send_the_chain_back_to_torch(device):
    chain = Chain.of([8, 8, 8], "tanh", bias=False)
    dispatcher = ChainDispatcher(chain, FORCED)
    x, (weight, _) = tensors(device, chain, grad=True)

    def bend(y):
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)[0]

    tied = [weight, weight]
    for _ in range(2):
        assert_within_contract(
            bend(dispatcher(x, *tied)), bend(run_chain(chain, x, tied)), bend(exact_output(chain, x, tied))
        )
    assert dispatcher(x, *tied) is None
    assert "higher derivatives" in dispatcher.last.reason
    with torch.no_grad():
        assert dispatcher(x, *tied) is not None


def test_like_calls_after_a_slow_verdict_are_declined_unseen(device, monkeypatch):
    monkeypatch.setattr(Planner, "decide", lambda *args, **kwargs: Decision((), "slower fused"))
    dispatcher, (x, params) = ChainDispatcher(CHAIN, FORCED), tensors(device)
    looks = Mock(wraps=dispatcher._routes_for)
    monkeypatch.setattr(dispatcher, "_routes_for", looks)
    assert not any(dispatcher(x, *params) for _ in range(QUICK_DECLINES + 2))
    assert (looks.call_count, dispatcher.calls) == (2, {"torch": QUICK_DECLINES + 2})
    monkeypatch.undo()
    assert dispatcher(x[:5], *params) is not None


def test_heads_are_declined_unseen_in_training_alone(device, monkeypatch):
    model = fuse(Heads().to(device))
    model(x := torch.randn(5, N_IN, device=device))
    looks, dispatch = [], Dispatcher._dispatch
    monkeypatch.setattr(Dispatcher, "_dispatch", lambda *args: looks.append(args[0].graph) or dispatch(*args))
    model(x)
    assert not any(len(graph.outputs) > 1 for graph in looks)
    infer(model, x)
    assert len(looks[-1].outputs) > 1


@pytest.mark.parametrize("change", [*INPUTS.values(), torch._neg_view, lambda x: x[:7], lambda x: x.half()])
def test_a_call_that_repeats_is_still_told_from_others(device, change):
    dispatcher, (x, params) = ChainDispatcher(CHAIN, FORCED), tensors(device)
    looks = dispatcher._dispatch = Mock(wraps=dispatcher._dispatch)
    assert all(torch.equal(dispatcher(x, *params), dispatcher(x, *params)) for _ in range(2))
    assert looks.call_count == 2
    other = change(x)
    for _ in range(3):
        if (found := dispatcher(other, *params)) is None:
            assert other.dtype != x.dtype
        else:
            assert_within_contract(found, run_chain(CHAIN, other, params), exact_output(CHAIN, other, params))
    with torch.autocast(device.type, torch.float16):
        assert dispatcher(x, *params).dtype == torch.float16


def test_batched_and_all_zero_output_gradients(device):
    x, params = tensors(device, rows=5, grad=True)
    y = ChainDispatcher(CHAIN, FORCED)(x, *params)
    grads = torch.randn(3, *y.shape, device=device)
    outputs = y, run_chain(CHAIN, x, params), exact_output(CHAIN, x, params)
    found = [
        torch.autograd.grad(y, x, grads.to(y.dtype), is_grads_batched=True, retain_graph=True)[0]
        for y in outputs
    ]
    assert_within_contract(*found)
    assert not torch.autograd.grad(y.sgn().sum(), x)[0].any()


@pytest.fixture
def fresh_runners():
    runners.forget()
    yield
    runners.forget()


def test_a_failing_config_gives_way_to_the_next(device, monkeypatch, fresh_runners, recwarn):
    prepare, tried = TRITON.prepare, []

    def first_fails(workload, device, config, layout):
        tried.append(config)
        if len(tried) == 1:
            raise RuntimeError("the compiler fell over")
        return prepare(workload, device, config, layout)

    monkeypatch.setattr(TRITON, "prepare", first_fails)
    dispatcher = ChainDispatcher(CHAIN, FORCED)
    x, params = tensors(device)
    assert dispatcher(x, *params) is not None
    assert dispatcher.last.spans[0].config == tried[1] != tried[0]
    assert not [warning for warning in recwarn if "mlpfuse" in str(warning.message)]


def test_kernels_with_wrong_numbers_are_never_used(device, monkeypatch, fresh_runners):
    monkeypatch.setattr(TRITON, "error_limit", lambda *args, **kwargs: 0.0)
    dispatcher = ChainDispatcher(CHAIN, FORCED)
    x, params = tensors(device)
    with pytest.warns(RuntimeWarning, match="runs unfused") as caught:
        assert dispatcher(x, *params) is None
        assert dispatcher(x[:5], *params) is None
    assert len(caught) == 1
    assert "over the limit" in dispatcher.last.reason


def test_copies_start_afresh(device):
    dispatcher = Dispatcher(Graph.of(CHAIN), FORCED, (2,))
    x, params = tensors(device)
    dispatcher(x, *params)
    for twin in (copy.deepcopy(dispatcher), pickle.loads(pickle.dumps(dispatcher))):
        assert (twin.graph.chain, twin.options, twin.ranks, twin.calls) == (CHAIN, FORCED, (2,), {})


def test_only_chains_without_two_narrow_neighbours_never_gain():
    assert never_gains(Chain.of([768, 3072, 768]), Options())
    assert not never_gains(Chain.of([768, 3072, 768]), FORCED)
    assert not never_gains(Chain.of([1024, 1024, 128, 1024]), Options())
    assert not never_gains(Chain.of([1024, 1024, 1024]), Options())
    for options in (Options(), FORCED):
        lone = [never_gains(Chain.of(widths), options) for widths in ([256, 1], [64, 64], [512, 2048])]
        assert lone == [False, True, True]
