import pytest
from support.homes import Home
from support.images import cache_without_steps
from support.serving import serve


@pytest.fixture(scope="module")
def server(shared_home, tmp_path_factory):
    """One TLS server for a module. Outside `acting_as`, calls go to its socket, as the admin."""
    cache = cache_without_steps(tmp_path_factory.mktemp("cache"))  # some tests call every route
    with (
        Home(like=shared_home, TORPOR_POOL_SIZE="0", TORPOR_CACHE=cache) as home,
        serve(home, "--tls-self-signed") as running,
    ):
        yield running
