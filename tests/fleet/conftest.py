import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from support.fleets import ADDRESS, Fleet, private_network

from torpor.daemon.local_fleet.services import PostgreSQL, SeaweedFS


@pytest.fixture(scope="package")
def services(shared_home):
    """One database server and one bucket. Until they stop, the tests live in a network of their own."""
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("PATH", f"{os.environ['TORPOR_TEST_TOOLS']}/conda/bin", prepend=":")
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        stack.enter_context(private_network())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="torpor-test-")))
        folder.chmod(0o711)
        database = stack.enter_context(PostgreSQL(folder / "postgresql", ADDRESS))
        database.query("ALTER SYSTEM SET fsync = off")  # the tests crash the server, but never its machine
        database.query("SELECT pg_reload_conf()")
        yield database, stack.enter_context(SeaweedFS(folder / "seaweedfs", ADDRESS))


@pytest.fixture(scope="package")
def standing_fleet(services, shared_home):
    with Fleet(*services, like=shared_home) as fleet:
        yield fleet


@pytest.fixture
def fleet(standing_fleet):
    """The hosts `a` and `b`, both up. Whatever a test does to them is put right for the next."""
    standing_fleet.repair("a", "b")
    yield standing_fleet
    standing_fleet.print_logs()
