import pytest
from support.counting import EGRESS, CountingServer

from torpor import Sandbox


@pytest.fixture
def sandbox(home):
    return Sandbox.create(recover=True, egress=EGRESS)


@pytest.fixture
def server():
    with CountingServer() as server:
        yield server


@pytest.fixture
def meanwhile(threads):
    return threads.submit
