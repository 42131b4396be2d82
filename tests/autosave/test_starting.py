"""Which files a failed sandbox starts with, and what it is told."""

import time

import pytest
from support.autosaves import crash_and_start, saved, saved_since
from support.gvisor import other_warning
from support.waiting import refused, until

from torpor import Sandbox


def fail(home, sandbox):
    home.kill_guest(sandbox)
    until(lambda: sandbox.info().state == "failed")


def test_by_default_a_power_cut_keeps_quiet_files_and_start_says_how_far_back_they_go(new_home):
    home, sandbox = new_home(), Sandbox.create()
    assert sandbox.info().files_saved_at is None
    sandbox.exec("echo work > work.txt", check=True)
    saved_since(sandbox, time.time())
    moment = sandbox.info().files_saved_at
    assert sandbox.checkpoints() == [] and other_warning(sandbox.info()) is None

    home.wipe_processes()
    said = home.cli("start", sandbox.id)
    info, (event,) = sandbox.info(), sandbox.events(kinds=["started"])
    assert sandbox.files.read_text("work.txt") == "work\n"
    assert time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(moment)) in info.warning
    assert event.data == {"files_saved_at": moment, "warning": other_warning(info)}
    assert said.stderr == f"warning: {info.warning}\n"

    sandbox.stop()
    assert other_warning(sandbox.start()) is None and sandbox.events(kinds=["started"])[-1].data == {}


def test_an_empty_disk_is_not_handed_back_in_silence(home, sandbox):
    assert "before any of its files were saved" in crash_and_start(home, sandbox).warning


def test_a_newer_checkpoint_wins_over_an_autosave(new_home):
    home, sandbox = new_home(), Sandbox.create()
    sandbox.files.write("note", "autosaved")
    saved(sandbox)
    sandbox.files.write("note", "checkpointed")
    point = sandbox.checkpoint()
    assert sandbox.info().files_saved_at == point.created_at
    assert "UTC" in crash_and_start(home, sandbox).warning
    assert sandbox.files.read_text("note") == "checkpointed"


def test_files_that_a_rollback_gave_up_do_not_come_back(home, sandbox):
    sandbox.files.write("note", "first")
    saved(sandbox)
    point = sandbox.checkpoint()
    sandbox.files.write("note", "second")
    sandbox.files.write("other", "second")
    saved(sandbox)
    sandbox.rollback(point.id)
    crash_and_start(home, sandbox)
    assert sandbox.files.read_text("note") == "first"

    sandbox.rollback(point.id)
    saved(sandbox)  # on top of the chain that holds the other files
    crash_and_start(home, sandbox)
    assert sandbox.files.read_text("note") == "first" and not sandbox.files.exists("other")


def test_rolling_a_failed_sandbox_back_keeps_its_autosave_to_undo_with(home, sandbox, tmp_path):
    point = sandbox.checkpoint()
    sandbox.files.write("note", "later")
    saved(sandbox)
    fail(home, sandbox)
    sandbox.rollback(point.id)
    assert not sandbox.files.exists("note")
    (undo,) = [each for each in sandbox.checkpoints() if each.kind == "undo"]
    home.cli("export", undo.id, "-o", tmp_path / "undo.torpor")
    assert Sandbox.import_(tmp_path / "undo.torpor").files.read_text("note") == "later"
    sandbox.rollback(undo.id)
    assert sandbox.files.read_text("note") == "later"


def test_files_are_saved_again_when_the_checkpoint_that_held_them_is_deleted(home, sandbox):
    sandbox.files.write("note", "work")
    saved(sandbox)
    point = sandbox.checkpoint("only")
    home.cli("checkpoint", sandbox.id, "--delete", "only")
    saved_since(sandbox, point.created_at)
    crash_and_start(home, sandbox)
    assert sandbox.files.read_text("note") == "work"


def test_a_failed_sandbox_falls_back_on_its_autosave_when_its_checkpoint_is_deleted(home, sandbox):
    sandbox.files.write("note", "work")
    saved(sandbox)
    point = sandbox.checkpoint()
    fail(home, sandbox)
    point.delete()
    sandbox.start()
    assert sandbox.files.read_text("note") == "work"


def test_a_recovery_that_fails_does_not_cost_the_files_from_before_it(home):
    sandbox = Sandbox.create(recover=True)
    sandbox.exec("echo first > note")
    sandbox.exec("sleep 3; echo work > note")
    saved_since(sandbox, time.time())
    for _ in range(4):  # each replay gets as far as the first command, and has the time to save that
        if (info := sandbox.info()).state != "failed":
            home.kill_guest(sandbox)
            until(lambda info=info: sandbox.info().instance_id != info.instance_id)
            time.sleep(1.5)
    assert "recoveries in a row" in sandbox.info().reason
    sandbox.start()
    assert sandbox.files.read_text("note") == "work\n"


def test_saves_go_on_after_a_rest_a_new_daemon_and_in_a_fork(home, sandbox):
    moves = (lambda: sandbox.sleep(), lambda: sandbox.sleep("disk"), home.kill_daemon)
    for number, move in enumerate(moves):
        sandbox.files.write(f"before-{number}", "")
        move()
        sandbox.files.write(f"after-{number}", "")
        saved(sandbox)
    (fork,) = sandbox.fork()
    fork.files.write("forked", "")
    saved(fork)
    for each in (sandbox, fork):
        crash_and_start(home, each)
    names = sorted(f"{when}-{number}" for when in ("before", "after") for number in range(3))
    assert sandbox.exec("ls").stdout.split() == names
    assert fork.exec("ls").stdout.split() == [*names, "forked"]


@pytest.mark.parametrize(("point", "kept"), [("autosave-written", "old"), ("autosave-recorded", "new")])
def test_a_power_cut_in_the_middle_of_a_save_leaves_one_whole_save(home, sandbox, point, kept):
    sandbox.exec("printf old > note; printf new > next", check=True)
    saved_since(sandbox, time.time())
    sandbox.update(labels={"a": "b"})  # waits for the lock, which that save holds until its last crash point
    home.crash_at(point)
    sandbox.files.move("next", "note")  # one step, so that no save can hold a part of the change
    until(home.has_crashed)
    home.wipe_processes()
    until(lambda: sandbox.info().state == "failed")
    assert len(list((home.path / "checkpoints").iterdir())) == 1
    sandbox.start()
    assert sandbox.files.read_text("note") == kept


def damage(home):
    for data in (home.path / "checkpoints").glob("cp*/*.data"):
        with data.open("r+b") as file:
            file.write(b"damage")


def test_a_damaged_autosave_is_never_run_or_built_on(home, sandbox):
    sandbox.files.write("note", "work")
    saved_since(sandbox, time.time())
    damage(home)
    saved(sandbox)
    crash_and_start(home, sandbox)
    assert sandbox.files.read_text("note") == "work"

    saved(sandbox)
    fail(home, sandbox)
    damage(home)
    with refused("checkpoint_damaged"):
        sandbox.start()
    assert sandbox.info().state == "failed"
