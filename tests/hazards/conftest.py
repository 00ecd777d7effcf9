import pytest

from tests.hazards.twins import Net, Twins, sequential


@pytest.fixture(params=[sequential, Net], ids=["sequential", "by-hand"])
def either(request, device):
    """Twins of both ways to write a chain, which are rewritten by different means."""
    return Twins(device, request.param)


@pytest.fixture
def twins(device):
    return Twins(device, Net)
