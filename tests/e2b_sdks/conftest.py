"""E2B's published SDKs, set up by `torpor e2b env` alone. Names under .test lead to loopback."""

import os
from unittest import mock

import httpx
import pytest
from e2b import Sandbox
from egress.servers import Web
from network.setting import daemon_variables
from support.homes import Home

import torpor


@pytest.fixture(scope="module")
def e2b_home(shared_home, tmp_path_factory):
    with Home(like=shared_home, **daemon_variables(tmp_path_factory.mktemp("trust"))) as home:
        home.settings = home.json("e2b", "env")
        yield home


@pytest.fixture(autouse=True)
def home(e2b_home):
    with mock.patch.dict(os.environ, e2b_home.settings):
        yield e2b_home
    for sandbox in torpor.Sandbox.list():
        sandbox.terminate()
    assert "Traceback" not in e2b_home.log()


@pytest.fixture
def sandbox(home):
    return Sandbox.create()


@pytest.fixture
def http(home):
    """With no key."""
    with httpx.Client(base_url=os.environ["E2B_API_URL"], trust_env=False, timeout=120) as client:
        yield client


@pytest.fixture
def key(home):
    def make(role="admin", **fields):
        options = [f"--{name}={value}" for name, value in fields.items()]
        return home.json("key", "create", "--role", role, *options)["key"].replace("torpor_", "e2b_")

    return make


@pytest.fixture
def web():
    with Web() as server:
        yield server
