import time

import pytest
from support.counter import add, start_counter
from support.waiting import refused, until

from torpor import Sandbox


@pytest.mark.long
def test_ten_rounds_through_both_tiers(home):
    sandbox = Sandbox.create(name="rounds", labels={"team": "a"}, env={"GREETING": "hi"}, idle_timeout=900)
    _, who = start_counter(sandbox)
    for number in range(1, 11):
        tier = "disk" if number % 2 else "memory"
        assert add(sandbox, 1) == (number, who)
        sandbox.exec(f"echo {number} > newest", check=True)
        instance = sandbox.info().instance_id
        info = sandbox.pause(tier=tier)
        assert (info.state, info.tier, info.saved) == ("paused", tier, True)
        assert (instance in home.keepers()) == (tier == "memory")
        assert sandbox.resume().state == "running"
        assert sandbox.exec("cat newest; echo $GREETING").stdout == f"{number}\nhi\n"
    assert add(sandbox, 0) == (10, who)
    info = Sandbox.get("rounds").info()
    assert (info.id, info.labels, info.idle_timeout) == (sandbox.id, {"team": "a"}, 900)
    assert [each.kind for each in sandbox.checkpoints()] == ["pause"]  # the other nine were superseded


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_the_first_reading_of_the_clock_is_right(sandbox, tier):
    reader = sandbox.spawn(["python3", "-c", "import time; print(flush=True); input(); print(time.time())"])
    next(reader.output())
    sandbox.pause(tier=tier)
    time.sleep(2)
    before = time.time()
    sandbox.resume()
    reader.write("\n")
    assert before - 0.1 < float(reader.wait().stdout) < time.time() + 0.1


def test_a_paused_sandbox_answers_no_call_and_is_not_metered(sandbox):
    sandbox.pause()
    with refused("sandbox_paused") as caught:
        sandbox.exec("true")
    assert sandbox.id in str(caught.value) and not caught.value.retryable
    first = sandbox.usage()
    time.sleep(0.3)
    second = sandbox.usage()
    assert 0 < first.active_seconds == second.active_seconds
    assert second.resting_seconds >= first.resting_seconds + 0.3
    sandbox.resume()
    time.sleep(0.3)
    assert sandbox.usage().active_seconds >= first.active_seconds + 0.25


def test_pausing_again_writes_no_new_checkpoint(sandbox):
    first = sandbox.pause().checkpoint_id
    assert sandbox.pause().checkpoint_id == first
    info = sandbox.pause(tier="disk")
    assert (info.checkpoint_id, info.tier) == (first, "disk")


def test_pause_without_waiting_then_resume_at_once(sandbox):
    _, who = start_counter(sandbox)
    for number, tier in enumerate(["memory", "disk", "memory", "disk"], 1):
        assert sandbox.pause(tier=tier, wait=False).state == "paused"
        assert sandbox.resume().state == "running"
        assert add(sandbox, 1) == (number, who)
    assert not sandbox.pause(tier="disk", wait=False).saved
    until(lambda: sandbox.info().tier == "disk")
    assert sandbox.info().saved
    sandbox.resume()
    assert add(sandbox, 0) == (4, who)


def test_it_sinks_to_disk_with_age(new_home):
    home = new_home(TORPOR_MEMORY_TIER_TIME="1s")
    sandbox = Sandbox.create()
    _, who = start_counter(sandbox)
    assert sandbox.pause().tier == "memory"
    until(lambda: sandbox.info().tier == "disk" and not home.keepers())
    sandbox.resume()
    assert add(sandbox, 1) == (1, who)
    kinds = [event.kind for event in sandbox.events()]
    assert [kind for kind in kinds if kind in ("created", "paused", "sank", "resumed")] == [
        "created",
        "paused",
        "sank",
        "resumed",
    ]


def test_ttl_ends_a_sandbox_resting_or_not(home):
    running, paused, spared = Sandbox.create(ttl=1), Sandbox.create(), Sandbox.create(ttl="1h")
    paused.pause(tier="disk")
    paused.update(ttl=1)
    assert spared.update(ttl=None).expires_at is None
    until(lambda: running.info().state == paused.info().state == "terminated")
    assert "ttl" in paused.info().reason
    assert spared.info().state == "running"
