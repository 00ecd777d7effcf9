import numpy
import pytest

from mlpfuse.tcnn.lookup import autograd, launch
from tests.shortcuts import interpreting


@pytest.fixture(autouse=True)
def _grid_kernel(monkeypatch):
    """Without a GPU the interpreter runs it. That rounds a multiply-add twice, where a GPU does once."""
    if interpreting():
        from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

        def fused(self, x, y, z):
            return TensorHandle(
                (x.data.astype(numpy.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
            )

        monkeypatch.setattr(InterpreterBuilder, "create_fma", fused)
        monkeypatch.setattr(autograd, "serves", lambda device: device.type == "cpu")
    monkeypatch.setattr(launch, "warn_once", lambda topic, message: pytest.fail(message))
