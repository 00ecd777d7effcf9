import pytest
import torch

from mlpfuse import backends
from mlpfuse.autotune import planner
from mlpfuse.backends.derivatives.derivative import function_of
from mlpfuse.runtime import runners
from tests.derivatives.stand_in import StandIn


def forget():
    planner._planner.cache_clear()
    function_of.cache_clear()
    runners.forget()


@pytest.fixture(autouse=True)
def backend(device, monkeypatch):
    """The CUDA backend, or on the CPU a stand-in for it."""
    if device.type == "cuda":
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("the CUDA kernels need a Hopper card")
        yield backends.get("cuda")
        return
    stand_in, get = StandIn(), backends.get
    monkeypatch.setattr(backends, "get", lambda name: stand_in if name == "cuda" else get(name))
    forget()
    yield stand_in
    forget()
