import pytest
from support.autosaves import QUICK

from torpor import Sandbox


@pytest.fixture
def home(new_home):
    """A daemon of the test's own, which saves every second."""
    return new_home(**QUICK)


@pytest.fixture
def sandbox(home):
    return Sandbox.create()
