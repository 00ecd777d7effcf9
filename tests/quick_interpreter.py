"""A pytest plugin that shortens the work of Triton's interpreter, with the same results."""

import pytest

pytest.register_assert_rewrite("tests.hazards.twins")


@pytest.fixture(autouse=True, scope="session")
def _shortcuts():
    from tests import shortcuts

    with shortcuts.taken():
        yield
