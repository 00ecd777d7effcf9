import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Tensors on the CPU are small, and workers share the cores, as do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

torch.backends.cudnn.allow_tf32 = False  # Twins are compared, and by default cuDNN rounds to TF32.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    # On a GPU each step of shrinking would compile a kernel.
    phases=[Phase.explicit, Phase.generate] if torch.cuda.is_available() else list(Phase),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Each collection would otherwise walk all that the imports made.


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    needs_tcnn = item.get_closest_marker("tcnn")
    if (needs_tcnn or item.get_closest_marker("gpu")) and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if needs_tcnn:
        pytest.importorskip("tinycudann", exc_type=ImportError)


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    """Keep every test away from the user's own tables, and seed it."""
    monkeypatch.setenv("MLPFUSE_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.delenv("MLPFUSE_PROFILES", raising=False)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Some tests take tens of GB, which one worker would otherwise keep from all the others."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def device():
    """Where the kernels run: the GPU if there is one, else the CPU through Triton's interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)  # cuBLAS wants a variable set.
    yield
    torch.use_deterministic_algorithms(False)
