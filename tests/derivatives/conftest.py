import pytest
import torch

from mlpfuse import backends
from mlpfuse.autotune import planner
from mlpfuse.backends.derivatives.derivative import function_of
from mlpfuse.runtime import describe, runners
from tests.derivatives.stand_in import StandIn

#: On a GPU these run the real kernels. Each program takes seconds to compile, and they share about 35.
COMPILED = {
    "test_a_whole_step_is_fused_from_the_third_on[burgers]",
    "test_a_whole_step_in_a_cuda_graph",
    "test_threads_share_one_graph",
    "test_losses[three dimensions]",
    "test_losses[strided]",
    "test_three_orders_of_every_activation[softplus]",
    "test_three_orders_of_every_op[rms_norm]",
    "test_every_precision[tf32]",
    "test_every_precision[bf16-autocast]",
    "test_deterministic_mode_gives_equal_bits",
    "test_a_program_with_wrong_numbers_is_caught",
}


def forget():
    planner._planner.cache_clear()
    function_of.cache_clear()
    runners.forget()


@pytest.fixture(autouse=True)
def backend(device, monkeypatch, request):
    """A stand-in for the CUDA backend, or that itself."""
    if device.type == "cuda" and request.node.name in COMPILED:
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("the CUDA kernels need a Hopper card")
        yield backends.get("cuda")
        return
    stand_in, get = StandIn(), backends.get
    monkeypatch.setattr(backends, "get", lambda name: stand_in if name == "cuda" else get(name))
    monkeypatch.setattr(describe, "interpreting", lambda: True)  # It runs on a CPU, beside a GPU too.
    forget()
    yield stand_in
    forget()
