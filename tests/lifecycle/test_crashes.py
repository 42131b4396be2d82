"""The daemon dies between each pair of steps. The SDK starts another and repeats its call."""

import os
from pathlib import Path

import pytest
from support.counter import add, start_counter
from support.waiting import refused, until

from torpor import Sandbox

STARTING = ["guest-restored", "guest-kept", "guest-recorded"]
SAVING = ["checkpoint-written", "checkpoint-sealed"]
PAUSING = ["guest-frozen", *SAVING, "rest-recorded"]


def assert_nothing_stray(home):
    """What is on the host is exactly what the records name, and nothing once all is terminated."""

    def tidy():
        found = Sandbox.list()
        instances = {each.last_info.instance_id for each in found} - {None}
        checkpoints = {checkpoint.id for each in found for checkpoint in each.checkpoints()}
        on_disk = (
            {path.name for path in home.path.glob("instances/*/*")},
            set(os.listdir(home.path / "checkpoints")),
        )
        return set(home.keepers()) == instances and on_disk == (instances, checkpoints)

    assert home.has_crashed()
    until(tidy, 20)
    for each in Sandbox.list():
        each.terminate()
    until(tidy, 20)
    assert not home.keepers()
    assert str(home.path) not in Path("/proc/self/mounts").read_text()


def kinds(sandbox):
    return [event.kind for event in sandbox.events()]


@pytest.fixture
def home(new_home):
    return new_home(TORPOR_AUTOSAVE="off")  # a background save is a folder that no history lists


@pytest.fixture
def counting(home):
    sandbox = Sandbox.create()
    _, who = start_counter(sandbox)
    add(sandbox, 5)
    return sandbox, who


@pytest.mark.slow
@pytest.mark.parametrize("point", STARTING)
def test_create(home, point):
    home.crash_at(point)
    sandbox = Sandbox.create()
    assert Sandbox.list() == [sandbox]
    assert sandbox.exec("torpor id").stdout == f"{sandbox.id}\n"
    assert_nothing_stray(home)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tier", "point"), [*(("disk", point) for point in PAUSING), ("memory", "rest-recorded")]
)
def test_pause(home, counting, tier, point):
    sandbox, who = counting
    home.crash_at(point)
    sandbox.pause(tier=tier)
    info = sandbox.info()
    assert (info.state, info.tier, info.saved, kinds(sandbox).count("paused")) == ("paused", tier, True, 1)
    sandbox.resume()
    assert add(sandbox, 1) == (6, who)
    assert_nothing_stray(home)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tier", "point"), [*(("disk", point) for point in STARTING), ("memory", "wake-recorded")]
)
def test_resume(home, counting, tier, point):
    sandbox, who = counting
    sandbox.pause(tier=tier)
    home.crash_at(point)
    sandbox.resume()
    assert (add(sandbox, 1), kinds(sandbox).count("resumed")) == ((6, who), 1)
    assert_nothing_stray(home)


@pytest.mark.slow
@pytest.mark.parametrize("point", [*SAVING, "fork-checkpointed", *STARTING])
def test_fork(home, counting, point):
    sandbox, who = counting
    home.crash_at(point)
    forks = sandbox.fork(2)
    assert Sandbox.list() == [sandbox, *forks]
    assert [add(each, 1) for each in (sandbox, *forks)] == [(6, who)] * 3
    assert [each.kind for each in sandbox.checkpoints()] == ["fork"]
    assert_nothing_stray(home)


@pytest.mark.slow
def test_terminate(home, counting):
    home.crash_at("terminate-recorded")
    assert counting[0].terminate().state == "terminated"
    assert_nothing_stray(home)


@pytest.mark.parametrize("ending", ["stop_daemon", "kill_daemon"])
def test_sandboxes_outlive_the_daemon(home, ending):
    made = {
        tier: Sandbox.create(name=f"in-{tier}", labels={"tier": str(tier)}, idle_timeout=77)
        for tier in (None, "memory", "disk")
    }
    before = {}
    for tier, sandbox in made.items():
        _, who = start_counter(sandbox)
        before[tier] = who, (sandbox.pause(tier=tier) if tier else sandbox.info())
    first = home.pid
    getattr(home, ending)()
    assert len(home.keepers()) == 2
    for tier, (who, info) in before.items():
        sandbox = Sandbox.get(f"in-{tier}")
        assert vars(sandbox.info()) | {"awake_because": None} == vars(info) | {"awake_because": None}
        sandbox.resume()
        assert add(sandbox, 1) == (1, who)
    assert home.pid != first


def test_after_a_reboot_the_saved_go_on_and_the_others_say_why_not(home, counting):
    (resting, who), running = counting, Sandbox.create()
    start_counter(running)
    checkpoint = running.checkpoint()
    resting.pause()
    home.wipe_processes()
    assert [(each.last_info.state, each.last_info.tier) for each in Sandbox.list()] == [
        ("paused", "disk"),
        ("failed", None),
    ]
    resting.resume()
    assert add(resting, 1) == (6, who)
    with refused("sandbox_failed") as caught:
        running.exec("true")
    assert running.info().reason in str(caught.value)
    running.rollback(checkpoint)
    assert add(running, 2)[0] == 2


def test_a_guest_that_dies_fails_at_once_and_ends_its_calls(home, counting):
    sandbox, _ = counting
    output = sandbox.process("counter").output()
    next(output)
    home.kill_guest(sandbox)
    with refused("sandbox_failed"):
        list(output)
    assert sandbox.info().state == "failed"
    sandbox.start()
    assert sandbox.exec("echo again").stdout == "again\n"
