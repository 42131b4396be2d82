import pytest


@pytest.fixture(params=["auto", "poll"])
def method(request, new_home):
    """A daemon that uses cgroups if this host has them, and then one that does not."""
    return new_home(TORPOR_LIMITS=request.param)
