from tests.capture.conftest import _no_silent_fallback, reference  # noqa: F401
from tests.kernels.emulator import cuda_kernels  # noqa: F401
