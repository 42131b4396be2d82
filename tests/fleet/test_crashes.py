"""A host's daemon dies between the steps of a pause or of a move."""

import signal

import httpx
import pytest
from support.counter import add, start_counter
from support.waiting import until

pytestmark = pytest.mark.slow

# The lease outlasts a restart, and no background save reaches a point first.
PATIENT = {"TORPOR_LEASE": "300", "TORPOR_AUTOSAVE": "1h"}


def crash(member, point, path):
    member.home.crash_at(point)
    with pytest.raises(httpx.TransportError):
        member.call("POST", path, {})
    assert member.daemon.wait(60) == -signal.SIGKILL and member.home.has_crashed()


def test_a_sandbox_goes_on_once_and_on_one_host(fleet):
    a, b = fleet["a"], fleet["b"]
    a.stop(signal.SIGKILL)
    a.start(**PATIENT)
    sandbox = fleet.through("b", fleet.create_on("a"))
    _, who = start_counter(sandbox)

    crash(a, "checkpoint-shared", f"/sandboxes/{sandbox.id}/pause")
    a.start(**PATIENT)
    assert (sandbox.info().state, sandbox.checkpoints(), add(sandbox, 1)) == ("running", [], (1, who))

    crash(a, "move-saved", "/hosts/a/drain")
    a.start(**PATIENT)
    until(lambda: sandbox.info().state == "running")
    assert (sandbox.info().host, add(sandbox, 1)) == ("a", (2, who))

    crash(a, "move-recorded", "/hosts/a/drain")
    until(b.home.keepers)  # with no word from the host that it left
    assert (add(sandbox, 1), sandbox.info().host) == ((3, who), "b")
    a.start(**PATIENT)
    assert not a.home.keepers() and [event.kind for event in sandbox.events()].count("moved") == 1
