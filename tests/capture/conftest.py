import warnings

import pytest

from tests.capture.helpers import reference_dispatchers


@pytest.fixture(autouse=True)
def _no_silent_fallback():
    """A fault in the rewriter only warns, and would otherwise pass for a correct result."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mlpfuse could not rewrite")
        yield


@pytest.fixture
def reference():
    with reference_dispatchers():
        yield
