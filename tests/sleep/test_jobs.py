"""Idle sleep strands no job, and wakes for nothing else."""

import time

import pytest
from support.waiting import until

from torpor import Approval, Sandbox


def events(sandbox, kind):
    return [event for event in sandbox.events() if event.kind == kind]


def asleep(sandbox):
    return until(lambda: (info := sandbox.info()).state == "sleeping" and info)


def test_a_client_that_waits_keeps_a_job_going_but_not_a_question(sandbox, threads):
    process = sandbox.spawn("read go; torpor ask Well?; echo done")
    waited = threads.submit(process.wait, 240)
    until(lambda: sandbox.info().awake_because == "a pending wait")
    sandbox.update(idle_timeout=1)
    time.sleep(3)
    assert not events(sandbox, "slept")
    process.write("go\n")
    (asked,) = until(lambda: [each for each in Approval.list() if each.sandbox_id == sandbox.id])
    asleep(sandbox)
    sandbox.exec("true")
    asleep(sandbox)
    asked.approve()
    assert waited.result(120).stdout.endswith("done\n")


@pytest.mark.parametrize("start", ["spawn", "exec"])
def test_a_job_finishes_with_no_client_and_then_causes_no_wake(new_home, start):
    home, sandbox = new_home(TORPOR_MEMORY_TIER_TIME="0.2"), Sandbox.create()
    job = "sleep 9; touch done"
    sandbox.spawn(job) if start == "spawn" else sandbox.exec(f"({job}) > /dev/null 2>&1 &")
    sandbox.update(idle_timeout=1)
    until(lambda: (info := sandbox.info()).tier == "disk" or (info.saved and info.wake_at is None))
    home.kill_daemon()
    until(lambda: (info := sandbox.info()).state == "sleeping" and info.wake_at is None, 120)
    assert {event.data["why"] for event in events(sandbox, "woke")} == {"job"}
    assert sandbox.files.exists("done")


def test_the_wakes_grow_apart_and_an_explicit_sleep_ends_them(sandbox):
    sandbox.spawn("sleep 3600")
    sandbox.update(idle_timeout=1)
    waits = {}

    def planned():
        if (info := sandbox.info()).wake_at:
            waits[info.wake_at] = info.wake_at - info.changed_at
        return max(waits.values(), default=0) > 5

    until(planned, 120)
    assert list(waits.values()) == sorted(waits.values()) and 2 <= len(waits) <= 4
    assert sandbox.sleep().wake_at is None
    assert sandbox.sleep(wake_after=999).wake_at == sandbox.sleep().wake_at is not None


def test_a_job_of_many_steps_begins_the_schedule_again_at_each(sandbox):
    sandbox.spawn(["python3", "-uc", "import time\nfor n in range(4): time.sleep(3); print(n)"])
    sandbox.update(idle_timeout=1)
    waits = []

    def is_over():
        info = sandbox.info()
        waits.extend([info.wake_at - info.changed_at] if info.wake_at else [])
        return info.state == "sleeping" and not info.wake_at

    until(is_over, 120)
    assert waits and max(waits) < 8


def test_services_daemons_and_idle_shells_cause_no_wake(sandbox):
    sandbox.spawn("sleep 3600", service=True)
    sandbox.spawn(pty=True)
    sandbox.exec("setsid sleep 3600 > /dev/null 2>&1 &")
    sandbox.update(idle_timeout=2)
    assert asleep(sandbox).wake_at is None


def test_torpor_awake_lasts_as_long_as_its_command(sandbox):
    assert sandbox.exec("torpor awake -- sh -c 'exit 7'").exit_code == 7
    assert [sandbox.exec(f"torpor awake {rest}").exit_code for rest in ("", "-- missing")] == [2, 127]
    process = sandbox.spawn("torpor awake -- sh -c 'echo go; sleep 3600'")
    next(process.output())
    sandbox.update(idle_timeout=1)
    until(lambda: "torpor awake -- sh" in (sandbox.info().awake_because or ""))
    time.sleep(2)
    assert not events(sandbox, "slept")
    process.kill()
    assert asleep(sandbox).wake_at is None


def test_idle_postgresql_and_redis_fall_asleep(home, tools):
    sandbox = Sandbox.create(image=tools)
    sandbox.exec("pg_ctlcluster 15 main start && redis-server --daemonize yes", user="root", check=True)
    sandbox.update(idle_timeout=5)
    assert asleep(sandbox).wake_at is None
