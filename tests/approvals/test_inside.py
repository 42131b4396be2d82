"""`torpor ask`, through forks, rollbacks and crashes."""

import pytest
from support.asking import asks, falls_asleep, kinds, pending
from support.threads import Threads
from support.waiting import until

from torpor import Approval, Sandbox

COUNTED = "-- sh -c 'echo ran >> runs'"


def runs(sandbox):
    return sandbox.exec("cat runs").stdout.count("ran")


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_the_same_process_goes_on(sandbox, tier):
    script = "x=$RANDOM; echo $x; torpor ask 'Go?' -- sh -c 'echo inside; exit 7'; echo $? $x"
    with Threads() as pool:
        running = pool.submit(sandbox.exec, ["bash", "-c", script])
        asked = pending(sandbox)
        assert (sandbox.info().state, asked.command[0], asked.cwd) == ("sleeping", "sh", "/home/user")
        sandbox.sleep(tier=tier)
        asked.approve("fine ✓")
        number, *rest = running.result(60).stdout.splitlines()
    assert rest == ["fine ✓", "inside", f"7 {number}"]
    assert asked.refresh().exit_code == 7
    trail = [kind for kind in kinds(sandbox) if kind not in ("created", "sank")]
    expected = [
        "exec",
        "asked",
        "slept",
        "approved",
        "woke",
        "approval_delivered",
        "approval_finished",
        "exited",
    ]
    assert trail == expected


def test_a_sandbox_that_was_woken_sleeps_again_though_its_exec_still_waits(sandbox):
    with Threads() as pool:
        running = pool.submit(sandbox.exec, "torpor ask Go?")
        asked = pending(sandbox)
        try:
            sandbox.exec("true")
            sandbox.update(idle_timeout=1)
            falls_asleep(sandbox)
            sandbox.update(idle_timeout=None)
        finally:
            asked.approve()
        assert running.result(60).exit_code == 0


def test_exit_codes(sandbox):
    sandbox.exec("echo one > plan")
    process, asked = asks(sandbox, f"No? {COUNTED}")
    asked.deny("too risky")
    assert (process.wait(60).exit_code, process.wait().stdout) == (10, "too risky\n")

    process, asked = asks(sandbox, f"Stale? --guard plan {COUNTED}")
    sandbox.exec("echo two > plan")
    asked.approve()
    assert (process.wait(60).exit_code, asked.wait(60).status) == (12, "stale")

    assert sandbox.exec(f"torpor ask Late? --expires-in 0.5 {COUNTED}").exit_code == 11
    process, asked = asks(sandbox, "Missing? -- no-such-program")
    asked.approve()
    assert (process.wait(60).exit_code, runs(sandbox)) == (127, 0)


def test_a_key_names_one_approval_whose_command_runs_once(sandbox):
    line = f"torpor ask Go? --key k --no-wait {COUNTED}"
    assert [sandbox.exec(line).exit_code for _ in range(2)] == [13, 13]
    assert sandbox.info().state == "running"
    pending(sandbox).approve()
    assert sandbox.exec("torpor ask Go? --key k -- touch other").exit_code == 12
    assert [sandbox.exec(line).exit_code for _ in range(2)] == [0, 0]
    sandbox.stop()
    sandbox.start()
    assert (sandbox.exec(line).exit_code, runs(sandbox), len(Approval.list(None, sandbox))) == (0, 1, 1)
    assert sandbox.exec("test -e other").exit_code == 1


def test_waiting_on_a_key_sleeps_and_checks_the_files_at_each_delivery(sandbox):
    line = "torpor ask Go? --key k --guard plan"
    assert sandbox.exec(f"echo one > plan; {line} --no-wait").exit_code == 13
    process = sandbox.spawn(line)
    falls_asleep(sandbox)
    pending(sandbox).approve()
    assert process.wait(60).exit_code == 0
    assert sandbox.exec(f"echo two > plan; {line}").exit_code == 12


def test_bad_input_from_inside(sandbox):
    for code, arguments in [
        ("guard_not_found", "Q --guard missing"),
        ("question_too_large", "$(printf %09000d 0)"),
        ("invalid_host", "Q --allow '*:443' -- true"),
        ("invalid_host", "Q --allow example.test -- true"),
        ("invalid_argument", "Q --allow example.test:443"),
        ("invalid_duration", "Q --expires-in soon"),
    ]:
        result = sandbox.exec(f"torpor ask {arguments}")
        assert (result.exit_code, f"[{code}]" in result.stderr) == (1, True), result.stderr
    assert Approval.list(None, sandbox) == []


def test_a_killed_asker_withdraws_its_question(sandbox):
    process, asked = asks(sandbox, "Go?")
    process.kill()
    assert asked.wait(60).status == "cancelled"


def test_a_fork_and_a_promoted_source_ask_anew(sandbox):
    process, first = asks(sandbox, f"Go? {COUNTED}")
    fork, other = sandbox.fork(2)
    assert fork.exec("sleep 1; echo usable").stdout == "usable\n"
    second = pending(fork)
    assert (second.previous_id, second.from_sandbox_id, second.may_have_run) == (first.id, sandbox.id, False)
    falls_asleep(other)
    pending(other).approve()
    assert other.process(process.id).wait(60).exit_code == 0
    assert (runs(other), first.refresh().status, second.refresh().status) == (1, "pending", "pending")
    other.terminate()

    fork.promote()
    third = pending(sandbox)
    assert (first.refresh().status, second.refresh().status) == ("cancelled", "cancelled")
    assert third.id not in (first.id, second.id) and third.from_sandbox_id == fork.id
    third.approve()
    assert (sandbox.process(process.id).wait(60).exit_code, runs(sandbox)) == (0, 1)


def test_a_rollback_to_before_the_delivery_asks_again(sandbox):
    before = sandbox.checkpoint()
    process, first = asks(sandbox, f"Go? {COUNTED}")
    sandbox.rollback(first.checkpoint_id)
    falls_asleep(sandbox)
    assert pending(sandbox) == first  # nothing had been delivered
    first.approve()
    assert sandbox.process(process.id).wait(60).exit_code == 0

    sandbox.rollback(first.checkpoint_id)
    second = pending(sandbox)
    assert (second.may_have_run, second.previous_id, runs(sandbox)) == (True, first.id, 0)
    assert "may already have run" in second.note

    sandbox.rollback(before.id)
    assert second.wait(60).status == "cancelled"
    assert asks(sandbox, f"Go? {COUNTED}")[1].may_have_run


def test_a_second_question_lets_an_approved_command_finish(sandbox):
    process, asked = asks(sandbox, "One? -- sh -c 'until [ -e go ]; do sleep 0.1; done'")
    asked.approve()
    until(lambda: asked.refresh().delivered_at)
    asks(sandbox, "Two?")
    assert sandbox.info().state == "running"
    with Threads() as pool:
        ending = pool.submit(process.wait, 60)
        sandbox.spawn("sleep 1; touch go")
        falls_asleep(sandbox)
        sandbox.resume()
        assert ending.result().exit_code == 0


def test_it_survives_a_daemon_kill_and_a_reboot(new_home):
    home = new_home()
    sandbox = Sandbox.create()
    process, asked = asks(sandbox, f"Go? {COUNTED}")
    for mishap in (home.kill_daemon, home.wipe_processes):
        mishap()
        assert (pending(sandbox), Approval.get(asked.id).url, sandbox.info().state) == (
            asked,
            asked.url,
            "sleeping",
        )
    asked.approve("later")
    assert (process.wait(60).stdout, runs(sandbox)) == ("later\n", 1)


@pytest.mark.slow
def test_a_crash_at_any_step_runs_the_command_once(new_home):
    home = new_home()
    sandbox = Sandbox.create()
    points = [
        "checkpoint-sealed",
        "approval-asked",
        "approval-decided",
        "wake-recorded",
        "approval-delivered",
    ]
    for count, point in enumerate(points, 1):
        home.crash_at(point)
        process, asked = asks(sandbox, f"{point}? {COUNTED}")
        falls_asleep(sandbox)
        asked.approve()
        assert (process.wait(60).exit_code, home.has_crashed()) == (0, True), point
        assert (runs(sandbox), len(Approval.list(None, sandbox))) == (count, count), point
