"""Checkpoints on their way to a bucket that does not answer."""

from urllib.parse import urlsplit

import pytest
from support.counter import add, start_counter
from support.threads import Threads
from support.waiting import until

pytestmark = pytest.mark.slow


def silent_bucket(fleet):
    return fleet["a"].cut_off_from(urlsplit(fleet.bucket.variables["AWS_ENDPOINT_URL"]).port)


def uploads(fleet, sandbox):
    return [
        each for each in fleet["a"].call("GET", "/archive")["transfers"] if each["sandbox_id"] == sandbox.id
    ]


def saved_in_vain(sandbox):
    return "save_failed" in [event.kind for event in sandbox.events()]


def test_a_pause_is_not_acknowledged_before_its_checkpoint_is_shared(fleet):
    _, who = start_counter(sandbox := fleet.create_on("a"))
    sandbox.checkpoint()  # which stores the image
    with Threads(1) as pool:
        with silent_bucket(fleet):
            pausing = pool.submit(sandbox.pause)
            until(lambda: uploads(fleet, sandbox))
            assert not pausing.done() and not sandbox.info().saved
        assert pausing.result(120).saved
    assert sandbox.resume() and add(sandbox, 1) == (1, who)


def test_a_wake_does_not_wait_for_a_save_in_the_background(fleet):
    _, who = start_counter(sandbox := fleet.create_on("a"))
    kept = sandbox.checkpoint()
    with silent_bucket(fleet):
        sandbox.sleep(tier="disk", wait=False)
        until(lambda: uploads(fleet, sandbox))
        assert add(sandbox, 1) == (1, who)
        until(lambda: not uploads(fleet, sandbox))
        assert not saved_in_vain(sandbox) and [each.id for each in sandbox.checkpoints()] == [kept.id]
        sandbox.sleep(tier="disk", wait=False)
    until(lambda: sandbox.info().tier == "disk", 120)
    assert add(sandbox, 1) == (2, who)


def test_calls_made_during_an_upload_are_recovered_once(fleet):
    fleet["a"].stop()
    fleet["a"].start(TORPOR_RECOVERY_JOURNAL_SIZE="1MiB")
    sandbox = fleet.create_on("a", recover=True)
    with silent_bucket(fleet):
        for _ in range(500):
            sandbox.files.write("/tmp/filler", bytes(16 << 10))
            if uploads(fleet, sandbox):
                break
        else:
            until(lambda: uploads(fleet, sandbox))
        sandbox.exec("echo during >> /tmp/log", check=True)
        assert uploads(fleet, sandbox) and not saved_in_vain(sandbox)
    until(sandbox.checkpoints, 120)
    fleet["a"].home.kill_guest(sandbox)
    until(lambda: "recovered" in [event.kind for event in sandbox.events()])
    assert sandbox.files.read_text("/tmp/log") == "during\n"
