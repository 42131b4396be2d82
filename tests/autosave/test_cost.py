"""A save writes what changed, and what it keeps is bounded."""

import time

from support.autosaves import crash_and_start, saved, saved_since
from support.programs import shell
from support.waiting import until

from torpor import Sandbox
from torpor.checkpoints import manifest
from torpor.units import MIB


def stored(home):
    """The size of each file among the checkpoints, by its inode and time."""

    def look():
        try:
            found = [path.stat() for path in (home.path / "checkpoints").glob("*/*")]
        except FileNotFoundError:  # a superseded save is being removed
            return None
        return {(each.st_ino, each.st_mtime_ns): each.st_size for each in found} | {None: 0}

    return until(look)


def written_by(home, sandbox, command):
    before = stored(home)
    shell(sandbox, command)
    saved(sandbox)
    return sum(size for key, size in stored(home).items() if key not in before)


def test_a_save_writes_only_what_changed(home, sandbox):
    fill = "mkdir tree; head -c 20M /dev/urandom > big; head -c 6M /dev/urandom | split -b 20K - tree/"
    assert written_by(home, sandbox, fill) > 26 * MIB
    poke = "echo x | dd of=big bs=1 seek=7000000 conv=notrunc; echo y >> $(ls */aa)"
    for command in (poke, "mv tree moved; cp big copy"):
        assert written_by(home, sandbox, command) < 300_000
    (fork,) = sandbox.fork()
    assert written_by(home, fork, poke) < 300_000
    sandbox.stop()
    sandbox.start()
    assert written_by(home, sandbox, poke) < 21 * MIB  # the one file that has left the layer
    assert written_by(home, sandbox, poke) < 300_000


def test_a_guest_that_changes_nothing_costs_no_writes(home, sandbox):
    shell(sandbox, "head -c 2M /dev/urandom > held")
    sandbox.run_code("import mmap; file = open('held', 'r+b'); mapping = mmap.mmap(file.fileno(), 0)")
    saved(sandbox)
    time.sleep(1)
    before = sandbox.info().files_saved_at, stored(home)
    shell(sandbox, "cat held > /dev/null; ls -R /etc > /dev/null; sleep 2")
    assert (sandbox.info().files_saved_at, stored(home)) == before


def test_saves_leave_nothing_behind_in_later_checkpoints(home):
    def kernel_state():
        text = (home.path / "checkpoints" / sandbox.checkpoint().id / manifest.NAME).read_bytes()
        return manifest.parse(text).files["checkpoint.img"].size

    sandbox = Sandbox.create(idle_timeout=None)
    saved(sandbox)
    before = kernel_state()
    shell(sandbox, "for n in $(seq 30); do sleep 3 & done; sleep 1; echo > note; wait")
    saved(sandbox)
    assert kernel_state() - before < 500_000


def test_rewritten_files_leave_no_garbage_past_the_bound_and_none_after_the_end(home):
    sandbox = Sandbox.create(disk_mb=16)
    for _ in range(6):
        shell(sandbox, "head -c 12M /dev/urandom > big")
        saved_since(sandbox, time.time())
        until(lambda: sum(stored(home).values()) < 2 * 16 * MIB + 8 * MIB)
    digest = shell(sandbox, "sha256sum big")
    crash_and_start(home, sandbox)
    assert shell(sandbox, "sha256sum big") == digest
    saved(sandbox)
    sandbox.terminate()
    until(lambda: not any((home.path / "checkpoints").iterdir()))


def test_the_archive_takes_a_resting_sandbox_and_not_its_autosave(home, sandbox):
    saved(sandbox)
    sandbox.pause("archive")
    until(lambda: not any((home.path / "checkpoints").iterdir()))
    sandbox.resume()
    sandbox.files.write("note", "work")
    saved(sandbox)
    crash_and_start(home, sandbox)
    assert sandbox.files.read_text("note") == "work" and sandbox.files.exists("/tmp/mark")
