"""Background saves that cannot be made, and a daemon that dies in the middle of a stall."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support.autosaves import QUICK, crash_and_start, saved
from support.gvisor import other_warning
from support.homes import descendants
from support.programs import shell
from support.waiting import until

from torpor import Sandbox


def test_a_save_that_fails_is_told_of_keeps_the_former_one_and_is_tried_again(root, new_home):
    home, sandbox = new_home(**QUICK), Sandbox.create()
    sandbox.files.write("note", "old")
    saved(sandbox)
    folder = home.path / "checkpoints"
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "small", folder], check=True)
    try:
        sandbox.files.write("note", "new")
        assert "the host's disk is full" in until(lambda: other_warning(sandbox.info()))
        (event,) = until(lambda: sandbox.events(kinds=["save_failed"]))
        assert event.data["code"] == "host_disk_full"
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
    until(lambda: other_warning(sandbox.info()) is None)
    crash_and_start(home, sandbox)
    assert sandbox.files.read_text("note") == "new"


def test_programs_go_on_when_the_daemon_dies_in_a_stall(home, sandbox):
    def stalled():
        states = []
        for pid in descendants(keeper):
            with contextlib.suppress(OSError):
                states.append(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0])
        return states.count("T") > 1

    def caught_in_a_stall():
        os.kill(daemon, signal.SIGSTOP)
        time.sleep(0.01)
        if stalled():
            return True
        os.kill(daemon, signal.SIGCONT)
        return False

    keeper, daemon = home.keepers()[sandbox.info().instance_id], home.pid
    sandbox.spawn("timeout 100 sh -c 'while :; do echo > a; echo > b; done'")
    until(caught_in_a_stall, every=0.01)
    home.kill_daemon()
    until(lambda: not stalled())
    assert shell(sandbox, "rm a; until [ -e a ]; do sleep 0.1; done; echo written") == "written"


def test_off_saves_nothing(new_home):
    home, sandbox = new_home(TORPOR_AUTOSAVE="Off"), Sandbox.create()
    shell(sandbox, "echo work > note; sleep 5")
    assert "before any of its files were saved" in crash_and_start(home, sandbox).warning


@pytest.mark.parametrize("value", ["0", "soon"])
def test_a_bad_period_is_refused_by_name(new_home, value):
    said = new_home(TORPOR_AUTOSAVE=value).cli("ls", check=False)
    assert said.returncode and "bad setting TORPOR_AUTOSAVE" in said.stderr


def test_checkpoints_that_are_taken_in_the_middle_of_saves_restore(sandbox):
    """The channel is then full of a save's blocks, in both directions."""
    sandbox.spawn("for n in $(seq 200); do head -c 8M /dev/urandom > noise; sleep 0.1; done")
    for _ in range(6):
        time.sleep(0.3)
        with Sandbox.create(checkpoint=sandbox.checkpoint().id) as copy:
            assert shell(copy, "echo alive") == "alive"
    saved(sandbox)
