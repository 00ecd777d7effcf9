from tests.capture.conftest import reference  # noqa: F401
from tests.kernels.emulator import cuda_kernels  # noqa: F401
