import numpy
import pytest

from mlpfuse.tcnn import kernels, shortcut
from mlpfuse.tcnn.lookup import autograd, launch
from tests.kernels.emulator import cuda_kernels  # noqa: F401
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
    monkeypatch.setattr(kernels, "warn_once", lambda topic, message: pytest.fail(message))


@pytest.fixture
def launches(monkeypatch):
    """The order and the factor of each launch, but for those of the kernels' own checks."""
    seen, call = [], launch.Kernel.__call__

    def spied(self, x, factors):
        seen.extend([(self._order, self._by)] * (len(x) != launch._CHECKED_ROWS))
        return call(self, x, factors)

    monkeypatch.setattr(launch.Kernel, "__call__", spied)
    return seen


@pytest.fixture
def taken(monkeypatch):
    """Whether each call with a kind took the shortcut."""
    found, real = [], shortcut.Shortcut._straight

    def spy(*args):
        found.append((y := real(*args)) is not None)
        return y

    monkeypatch.setattr(shortcut.Shortcut, "_straight", spy)
    return found
