import pytest
from support.homes import Home
from support.serving import serve


@pytest.fixture(scope="module")
def server(shared_home):
    """One TLS server for a module. Outside `acting_as`, calls go to its socket, as the admin."""
    with Home(like=shared_home, TORPOR_POOL_SIZE="0") as home, serve(home, "--tls-self-signed") as running:
        yield running
