from support.commands import out
from support.waiting import refused, until

from torpor import Sandbox

HOLD = "import time; held = b'x' * ({} << 20); print(flush=True); time.sleep(600)"


def grow(sandbox, megabytes):
    next(sandbox.spawn(["python3", "-c", HOLD.format(megabytes)]).output())
    return sandbox


def test_sandboxes_count_by_what_they_hold_and_not_by_their_limit(new_home):
    new_home(TORPOR_MEMORY_BUDGET="400M")
    assert [out(Sandbox.create(memory_mb=8192), "echo hi") for _ in range(3)] == ["hi"] * 3


def test_resting_sandboxes_make_way_oldest_first(new_home):
    new_home(TORPOR_MEMORY_BUDGET="620M", TORPOR_MEMORY_TIER_TIME="1h")
    second, first, third = (Sandbox.create() for _ in range(3))
    for each in (first, second):
        grow(each, 200).pause()
    assert (first.info().tier, second.info().tier) == ("memory", "memory")
    grow(third, 220)
    until(lambda: first.info().tier == "disk")
    assert second.info().tier == "memory"
    first.resume()
    assert second.info().tier == "disk"


def test_a_full_host_refuses_until_there_is_room(new_home):
    new_home(TORPOR_MEMORY_BUDGET="256M")
    resting = Sandbox.create()
    resting.pause(tier="disk")
    big = grow(Sandbox.create(), 256)
    for attempt in (Sandbox.create, resting.resume, big.fork):
        with refused("host_full") as caught:
            attempt()
        assert caught.value.retryable
    assert [each.info().state for each in Sandbox.list()] == ["paused", "running"]
    big.terminate()
    assert resting.resume().state == "running"


def test_the_hosts_own_free_memory_counts(new_home):
    new_home(TORPOR_MEMORY_RESERVE="1024T")
    with refused("host_full"):
        Sandbox.create()
