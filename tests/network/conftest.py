"""Real sandboxes, and servers on loopback that their daemon knows by made-up names."""

import pytest
from egress.servers import Echo, Web
from network.setting import ALLOWED, daemon_variables
from support.homes import Home

from torpor import Sandbox


@pytest.fixture(scope="module")
def network_home(shared_home, tmp_path_factory):
    with Home(like=shared_home, **daemon_variables(tmp_path_factory.mktemp("trust"))) as home:
        yield home


@pytest.fixture
def home(network_home):
    yield network_home
    for sandbox in Sandbox.list():
        sandbox.terminate()
    assert "Traceback" not in network_home.log()


@pytest.fixture
def sandbox(home):
    return Sandbox.create(egress=ALLOWED)


@pytest.fixture
def web(tmp_path):
    with Web(folder=tmp_path) as server:
        yield server
        server.proceed.release(100)


@pytest.fixture
def echo():
    with Echo() as server:
        yield server
