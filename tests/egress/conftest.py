import pytest
from egress.rig import Rig
from egress.servers import Echo, Web


@pytest.fixture
def web():
    with Web() as server:
        yield server


@pytest.fixture
def echo():
    with Echo() as server:
        yield server


@pytest.fixture
async def rig():
    async with Rig() as rig:
        yield rig
