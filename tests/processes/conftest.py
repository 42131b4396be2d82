import pytest

from torpor import Sandbox


@pytest.fixture(scope="module")
def box(shared_home):
    """One sandbox for the tests of a module that leave its lifecycle alone."""
    with Sandbox.create(env={"FROM_SANDBOX": "yes"}) as sandbox:
        yield sandbox
