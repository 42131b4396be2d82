"""All of these tests share one daemon, and so one emulated boot."""

import contextlib
import os
from unittest import mock

import pytest
from support.homes import Home
from support.machines import EMULATED, create

from torpor import Sandbox


@pytest.fixture(scope="session")
def machines_home():
    """It outlasts this folder's tests, so its variables are set only while one of them runs."""
    with contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ):
            home = stack.enter_context(Home(**EMULATED))
            create().terminate()
        yield home


@pytest.fixture
def home(machines_home, monkeypatch):
    for name, value in machines_home.env.items():
        monkeypatch.setenv(name, value)
    yield machines_home
    for sandbox in Sandbox.list():
        sandbox.terminate()


@pytest.fixture
def sandbox(home):
    return create()
