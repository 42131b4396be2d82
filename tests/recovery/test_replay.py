"""A dead guest comes back with all that its callers were told."""

import os
import sqlite3
import time
from contextlib import closing

from support.counter import add, start_counter
from support.storing import files_in, flip
from support.waiting import refused, until

from torpor import Sandbox, Volume


def events(sandbox, kind):
    return [event.data for event in sandbox.events() if event.kind == kind]


def journal(home, sandbox):
    with closing(sqlite3.connect(home.path / "records.db")) as records:
        return records.execute("SELECT count(*) FROM journal WHERE sandbox_id = ?", [sandbox.id]).fetchone()[
            0
        ]


def test_commands_input_and_files_are_replayed_on_the_latest_checkpoint(home, sandbox):
    _, who = start_counter(sandbox)
    add(sandbox, 3)
    sandbox.exec("echo one >> log")
    sandbox.checkpoint()
    assert journal(home, sandbox) == 0
    add(sandbox, 4)
    sandbox.checkpoint(memory=False)
    large = os.urandom(3 << 20)
    sandbox.files.write("large", large)
    sandbox.files.move("large", "moved")
    sandbox.spawn("sleep 0.5; echo two >> log").wait()
    sandbox.exec(f"cat >> log #{'a long command' * 30_000}", stdin="three\n")
    sandbox.files.stat("log")
    with refused("file_not_found"):
        sandbox.files.remove("absent")
    sleeper, doomed = sandbox.spawn("sleep 600"), sandbox.spawn("sleep 600")
    doomed.kill()

    for _ in range(2):
        home.kill_guest(sandbox)
        assert sandbox.files.read("log") == b"one\ntwo\nthree\n"
    assert sandbox.files.read("moved") == large and not sandbox.files.exists("large")
    assert add(sandbox, 1) == (8, who)
    assert (sleeper.info().state, sleeper.info().pid, doomed.info().state) == (
        "running",
        sleeper.pid,
        "exited",
    )
    assert b"recovered" in b"".join(chunk.data for chunk in sandbox.process("counter").output(follow=False))
    assert len(events(sandbox, "recovered")) == 2 and not events(sandbox, "diverged")
    sandbox.terminate()
    until(lambda: not files_in(home.path / "journal"))
    assert journal(home, sandbox) == 0


def test_an_update_turns_recovery_on_and_off(home):
    sandbox = Sandbox.create(env={"WORD": "one"})
    _, who = start_counter(sandbox)
    add(sandbox, 3)
    assert sandbox.update(recover=True).applied == ["recover"]
    sandbox.exec("echo $WORD >> log")
    sandbox.update(env={"WORD": "two"})
    sandbox.exec("echo $WORD >> log")
    add(sandbox, 4)
    home.kill_guest(sandbox)
    assert sandbox.files.read_text("log") == "one\ntwo\n" and add(sandbox, 0) == (7, who)
    sandbox.update(recover=False)
    assert journal(home, sandbox) == 0
    home.kill_guest(sandbox)
    until(lambda: sandbox.info().state == "failed")


def test_callers_in_mid_call_see_a_delay(home, sandbox, meanwhile):
    script = "echo before; touch began-$0; until [ -e go ]; do sleep 0.05; done; echo $0 >> log; echo after"
    sandbox.exec("true")
    running = meanwhile(sandbox.exec, ["sh", "-c", script, "exec"])
    waiting = meanwhile(sandbox.spawn(["sh", "-c", script, "spawn"]).wait)
    until(lambda: sandbox.files.exists("began-exec") and sandbox.files.exists("began-spawn"))
    home.kill_guest(sandbox)
    sandbox.files.write("go", b"")
    assert (running.result(60).stdout, running.result().stderr) == ("before\nafter\n", "")
    assert (waiting.result(60).stdout, waiting.result().stderr) == (
        "before\nafter\n",
        "[torpor: recovered]\n",
    )
    assert sorted(sandbox.files.read("log").split()) == [b"exec", b"spawn"]


def test_the_interpreter_comes_back_with_its_variables(home, sandbox, meanwhile):
    sandbox.run_code("import os, time; x = 40")
    cell = "x += 1; print('a', flush=True); open('began', 'w')\n"
    cell += "while not os.path.exists('go'): time.sleep(0.05)\nx"
    running = meanwhile(sandbox.run_code, cell)
    until(lambda: sandbox.files.exists("began"))
    home.kill_guest(sandbox)
    sandbox.files.write("go", b"")
    assert (running.result(60).text, running.result().stdout) == ("41", "a\n")
    home.kill_guest(sandbox)
    assert sandbox.run_code("x + 1").text == "42"


def test_a_command_that_ends_otherwise_is_reported(home, sandbox):
    command = "exit $(($(date +%s) % 200))"
    first = sandbox.exec(command).exit_code
    sandbox.exec("sleep 1.1")
    home.kill_guest(sandbox)
    until(lambda: events(sandbox, "recovered"))
    (diverged,) = events(sandbox, "diverged")
    assert (diverged["command"], diverged["expected_exit_code"]) == (command, first)
    assert diverged["exit_code"] not in (first, None)


def test_a_rollback_or_a_stop_begins_a_new_journal(home, sandbox):
    sandbox.exec("echo one >> log")
    point = sandbox.checkpoint()
    sandbox.exec("echo undone >> log")
    sandbox.rollback(point)
    home.kill_guest(sandbox)
    sandbox.exec("echo two >> log")
    sandbox.stop()
    sandbox.start()
    sandbox.exec("echo three >> log")
    (fork,) = sandbox.fork()
    fork.exec("echo fork >> log")
    home.kill_guest(sandbox)
    home.kill_guest(fork)
    assert sandbox.files.read("log") == b"one\ntwo\nthree\n"
    assert fork.files.read("log") == b"one\ntwo\nthree\nfork\n"


def test_three_failed_recoveries_leave_it_failed_with_its_checkpoints(home, sandbox):
    good = sandbox.checkpoint()
    bad = sandbox.checkpoint()
    sizes = files_in(home.path / "checkpoints" / bad.id)
    flip(max(sizes, key=sizes.get))
    home.kill_guest(sandbox)
    with refused("sandbox_failed"):
        sandbox.exec("true")
    assert "3 recoveries" in sandbox.info().reason and "damaged" in sandbox.info().reason
    assert len(events(sandbox, "recovery_failed")) == 3
    assert [each.id for each in sandbox.checkpoints()] == [good.id, bad.id]
    sandbox.rollback(good)
    home.kill_guest(sandbox)
    assert sandbox.exec("echo back").stdout == "back\n"


def test_a_command_that_its_guest_never_survives_is_given_up(home, sandbox, meanwhile):
    running = meanwhile(sandbox.exec, "touch began; sleep 600")
    for _ in range(4):
        until(lambda: sandbox.files.exists("began"))
        home.kill_guest(sandbox)
    with refused("sandbox_failed"):
        running.result(60)


def test_the_daemon_may_die_at_any_step(new_home):
    home = new_home()
    sandbox = Sandbox.create(recover=True)
    for point in ("call-journalled", "completion-journalled"):
        home.crash_at(point)
        sandbox.exec(f"echo {point} >> log")
        assert home.has_crashed()
    for point in ("guest-recorded", "entry-replayed", "journal-replayed"):
        home.crash_at(point)
        home.kill_guest(sandbox)
        assert sandbox.files.read("log") == b"call-journalled\ncompletion-journalled\n"
        assert home.has_crashed()
    assert len(home.keepers()) == 1


def test_background_checkpoints_follow_change_and_trim_the_journal(new_home):
    home = new_home(TORPOR_RECOVERY_CHECKPOINT_AGE="0.5")
    sandbox, untouched = Sandbox.create(recover=True), Sandbox.create(recover=True)
    sandbox.spawn("while :; do echo tick >> log; sleep 0.2; done")
    first = until(lambda: sandbox.info().checkpoint_id)
    until(lambda: sandbox.info().checkpoint_id != first)
    assert journal(home, sandbox) == 0 and [each.kind for each in sandbox.checkpoints()] == ["auto"]
    assert not untouched.checkpoints()

    def stands_still():
        before = untouched.info().checkpoint_id
        time.sleep(3)
        return before and untouched.info().checkpoint_id == before

    start_counter(untouched)
    until(stands_still)

    home = new_home(TORPOR_RECOVERY_JOURNAL_SIZE="1M")
    sandbox = Sandbox.create(recover=True)
    sandbox.files.write("large", bytes(2 << 20))
    until(lambda: sandbox.checkpoints() and not files_in(home.path / "journal"), 45)


def test_only_read_only_volumes_are_taken(home):
    volume = Volume.create("not-replayed")
    with refused("recover_with_writable_volume"):
        Sandbox.create(recover=True, volumes={"/data": volume.name})
    with Sandbox.create(recover=True, volumes={"/data": f"{volume.name}:ro"}) as sandbox:
        home.kill_guest(sandbox)
        assert sandbox.exec("ls /data").exit_code == 0
    volume.delete()
