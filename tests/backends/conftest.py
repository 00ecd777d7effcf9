from tests.kernels.emulator import cuda_kernels  # noqa: F401
