import contextlib
import os
import signal
import subprocess
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import settings
from support import forkserver, quick
from support.homes import Home
from support.images import image
from support.scheduling import ByFileOrFolder

from torpor import Sandbox
from torpor.sdk import local

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A run in the background may inherit these as ignored, and so would the programs that tests signal.
for number, handler in ((signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, signal.SIG_DFL)):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, handler)

# The daemons that the SDK starts for a test come from the fork server.
local.subprocess = types.SimpleNamespace(run=forkserver.run, DEVNULL=subprocess.DEVNULL)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    tests = Path(__file__).parent
    missing = [file for file in quick.QUICK_FILES if not (tests / file).exists()]
    assert not missing, f"support/quick.py lists files that are gone: {missing}"
    for item in items:
        if quick.is_slow(os.path.relpath(item.path, tests), item.fixturenames):
            item.add_marker(pytest.mark.slow)


def pytest_xdist_make_scheduler(config, log):
    return ByFileOrFolder(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.fixture(autouse=True)
def _no_tools_unless_slow(request):
    """Hide the installed tools from the quick tests, so that one which needs them fails in every run."""
    with pytest.MonkeyPatch.context() as patch:
        if not any(map(request.node.get_closest_marker, ("slow", "stress"))):
            patch.delenv("TORPOR_TEST_TOOLS", raising=False)
        yield


@pytest.fixture
def root():
    assert os.geteuid() == 0, "this test needs root; `scripts/test` uses sudo"


@pytest.fixture(scope="session")
def shared_home():
    with Home() as home:
        Sandbox.create().terminate()
        yield home


@pytest.fixture
def home(shared_home):
    """The daemon that most tests share. Sandboxes that a test leaves behind are terminated."""
    before = set(Sandbox.list())
    yield shared_home
    for sandbox in set(Sandbox.list()) - before:
        sandbox.terminate()


@pytest.fixture
def sandbox(home):
    return Sandbox.create()


@pytest.fixture(scope="session")
def tools(shared_home):
    """An image with databases and a compiler. Its first build takes minutes, which no test's limit counts."""
    return image("tools")


@pytest.fixture
def new_home(shared_home):
    """Makes a home with a daemon of its own, which the SDK uses from then on: `new_home(TORPOR_X="1")`."""
    with contextlib.ExitStack() as homes:

        def make(name="home", like=shared_home, **env):
            return homes.enter_context(Home(name, like, **{"TORPOR_POOL_SIZE": "0", **env}))

        yield make


@pytest.fixture
def fake_home():
    """An empty home with no daemon, for `support.in_process.fake_host`."""
    with Home(TORPOR_POOL_SIZE="0", TORPOR_AUTOSAVE="off") as home:
        home.path.mkdir()
        yield home


@pytest.fixture
def threads():
    """A pool for calls that run beside the test. Nothing waits for those that a failure leaves."""
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)
