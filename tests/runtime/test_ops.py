import pytest
import torch
from torch._subclasses import FakeTensorMode

from mlpfuse.ir.chain import Chain
from mlpfuse.ir.graph import Graph
from mlpfuse.options import Options
from mlpfuse.runtime import compiling, ops
from mlpfuse.runtime.dispatcher import Dispatcher
from tests.chains import assert_within_contract, exact_output, run_chain
from tests.runtime.test_dispatcher import CHAIN, FORCED, tensors


def keys(device, frozen=()):
    """Of a route and of its one segment, with real tensors for them."""
    x, params = tensors(device, rows=9, grad=True)
    given = [tensor.requires_grad_(at not in frozen) for at, tensor in enumerate((x, *params))]
    fakes = [*map(FakeTensorMode().from_tensor, given)]
    _, route = compiling.choose(Dispatcher(Graph.of(CHAIN), FORCED), fakes, training=True)
    return route, ops._routes[route][0].key, given


def assert_well_formed(op, *arguments):
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_opcheck_of_a_route(device):
    route, _, given = keys(device)
    assert_well_formed(torch.ops.mlpfuse.route.default, given, route)


@pytest.mark.parametrize("frozen", [(), (0, 2, 3)])
def test_opcheck_of_the_forward_and_backward(device, frozen):
    _, key, given = keys(device, frozen)
    given = [tensor.detach() for tensor in given]
    y, *saved = torch.ops.mlpfuse.run(given, key, False)
    # The saved buffers have gaps that nothing writes, so their values cannot be compared.
    checks = torch.library.opcheck(
        torch.ops.mlpfuse.run.default, (given, key, False), test_utils=("test_schema", "test_faketensor")
    )
    assert set(checks.values()) == {"SUCCESS"}
    assert_well_formed(
        torch.ops.mlpfuse.run.default, [y, *(given[at] for at in ops._segments[key].reads), *saved], key, True
    )


def assert_same_training(chain, y, x, params):
    outputs = y, run_chain(chain, x, params), exact_output(chain, x, params)
    assert_within_contract(*outputs)
    for grads in zip(
        *(torch.autograd.grad(one.square().sum(), (x, *params)) for one in outputs), strict=True
    ):
        assert_within_contract(*grads)


@pytest.mark.parametrize("chain", [CHAIN, Chain.of([8] * 15, "sin")], ids=["whole", "split"])
def test_one_compiled_graph_stays_fused_at_every_row_count(device, chain):
    torch.compiler.reset()
    ops.calls.clear()
    dispatcher = Dispatcher(Graph.of(chain), FORCED)
    compiled = torch.compile(
        lambda x, params: dispatcher(x, *params)[0], backend="aot_eager", fullgraph=True, dynamic=True
    )
    for rows, stance in ((30, "default"), (77, "fail_on_recompile")):
        x, params = tensors(device, chain, rows=rows, grad=True)
        with torch.compiler.set_stance(stance):
            assert_same_training(chain, compiled(x, params), x, params)
    count = 2 * len(dispatcher.last.spans)
    assert ops.calls == {"triton": count, "triton backward": count}


def test_what_cannot_be_fused_compiles_as_it_stood(device):
    torch.compiler.reset()
    x, params = tensors(device, grad=True)
    dispatcher, graphs = Dispatcher(Graph.of(CHAIN), Options(backends=(), force=True)), []

    def model(x, params):
        return (dispatcher(x, *params) or [run_chain(CHAIN, x, params)])[0]

    y = torch.compile(model, backend=lambda module, _: graphs.append(module) or module, fullgraph=True)(
        x, params
    )
    assert_same_training(CHAIN, y, x, params)
    assert "linear" in graphs[0].code and "mlpfuse" not in graphs[0].code


def test_a_route_takes_no_rows(device):
    route, _, (x, *params) = keys(device)
    (y,) = torch.ops.mlpfuse.route([x[:0], *params], route)
    assert y.shape == (0, 8)
    assert not any(grad.any() for grad in torch.autograd.grad(y.sum(), params))
