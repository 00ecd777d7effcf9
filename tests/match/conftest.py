from tests.capture.conftest import _no_silent_fallback, reference  # noqa: F401
