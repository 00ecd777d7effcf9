import pytest
import torch

from mlpfuse.ir.chain import Chain
from mlpfuse.ir.reference import run_chain
from mlpfuse.ir.workload import Workload
from mlpfuse.options import Options
from mlpfuse.runtime import ops
from mlpfuse.runtime.dispatcher import Dispatcher
from tests.chains import assert_within_contract, exact_output
from tests.runtime.test_dispatcher import CHAIN, FORCED, tensors

SPEC = ops.spec_text(Workload.of(CHAIN, "fp32"), FORCED)


def test_opcheck_of_the_forward(device):
    x, params = tensors(device, rows=9, grad=True)
    results = torch.library.opcheck(torch.ops.mlpfuse.ir.chain.default, (x, params, SPEC))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("needs", [[True] * 5, [False, True, False, False, True]])
def test_opcheck_of_the_backward(device, needs):
    x, params = tensors(device, rows=9)
    arguments = (torch.randn(9, 8, device=device), x, params, SPEC, needs)
    results = torch.library.opcheck(torch.ops.mlpfuse.chain_backward.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_of_the_op_that_chooses(device):
    x, params = tensors(device, rows=9, grad=True)
    arguments = (x, params, ops.site_text(CHAIN, FORCED, False), False)
    assert set(torch.library.opcheck(torch.ops.mlpfuse.maybe_chain.default, arguments).values()) == {
        "SUCCESS"
    }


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
    dispatcher = Dispatcher(chain, FORCED)
    compiled = torch.compile(
        lambda x, params: dispatcher(x, *params), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for rows, stance in ((30, "default"), (77, "fail_on_recompile")):
        x, params = tensors(device, chain, rows=rows, grad=True)
        with torch.compiler.set_stance(stance):
            assert_same_training(chain, compiled(x, params), x, params)
    assert ops.calls == {"triton": 2, "triton backward": 2}


def test_the_op_is_right_where_nothing_can_be_fused(device):
    ops.calls.clear()
    x, params = tensors(device, grad=True)
    spec = ops.spec_text(Workload.of(CHAIN, "fp32"), Options(backends=(), force=True))
    assert_same_training(CHAIN, torch.ops.mlpfuse.chain(x, params, spec), x, params)
    assert ops.calls == {"torch": 1, "torch backward": 1}
    assert torch.ops.mlpfuse.chain(x[:0], params, SPEC).shape == (0, 8)
