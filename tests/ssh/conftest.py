import pytest
from support.ssh import ECHO, connected

from torpor import Sandbox


@pytest.fixture(scope="module")
def box(shared_home):
    """One sandbox for a module, with `ECHO` on port 7000. ssh must keep the capital in its name."""
    with Sandbox.create(name="Ssh.Box", env={"GREETING": "hello there"}) as sandbox:
        sandbox.spawn(["python3", "-c", ECHO], service=True)
        yield sandbox


@pytest.fixture(scope="module")
def ssh(box):
    with connected(box) as clients:
        yield clients
