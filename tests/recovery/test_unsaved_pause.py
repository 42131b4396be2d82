"""A guest dies after `pause(wait=False)` and before its save. It is replayed, and then paused again."""

import contextlib

import httpx
import pytest
from support.waiting import until

from torpor import Sandbox, wire


@pytest.fixture
def lost(new_home):
    """A home with no process left, and its sandbox, whose replay will take two seconds."""
    home, sandbox = new_home(), Sandbox.create(recover=True)
    sandbox.exec("sleep 2; echo once >> log")
    home.crash_at("checkpoint-written")
    transport = httpx.HTTPTransport(uds=str(home.path / wire.SOCKET))
    # Not through the SDK, which would start another daemon if this one died before its reply.
    with httpx.Client(transport=transport, timeout=60) as once, contextlib.suppress(httpx.TransportError):
        once.post(f"http://torpor/v1/sandboxes/{sandbox.id}/pause", json={"wait": False})
    until(lambda: home.has_crashed() and home.pid is None)
    home.wipe_processes()
    return home, sandbox


def test_a_resume_during_the_replay_holds(lost):
    _, sandbox = lost
    assert sandbox.resume().state == "running"
    assert sandbox.exec("cat log").stdout == "once\n"
    assert sandbox.info().state == "running"


def test_a_crash_as_the_replay_ends_does_not_undo_the_pause(lost):
    home, sandbox = lost
    home.crash_at("guest-frozen")
    home.start_daemon()
    until(home.has_crashed, 120)
    until(lambda: list(sandbox.events(kinds=["recovered"])), 120)
    assert sandbox.info().state == "paused"
    sandbox.resume()
    assert sandbox.exec("cat log").stdout == "once\n"
