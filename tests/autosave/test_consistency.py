"""Each background save is one moment of every kind of file, and no program notices it."""

import os
import time

import pytest
from support import autosaves
from support.autosaves import QUICK, crash_and_start, saved, saved_since
from support.ordinary import OrdinaryHome
from support.programs import shell

from torpor import Sandbox


@pytest.mark.parametrize("seed", range(2))
def test_random_changes_come_back_exactly(home, sandbox, seed):
    autosaves.survives_random_changes(home, sandbox, seed, rounds=6)


def test_writers_that_never_stop_are_saved_at_one_moment_and_notice_nothing(shared_home):
    with OrdinaryHome(like=shared_home, **QUICK) as home:
        # With fewer CPUs than it uses, this daemon would freeze the guest to hold it to them.
        autosaves.survives_writers_that_never_stop(home, Sandbox.create(cpus=len(os.sched_getaffinity(0))))


def test_a_saves_own_work_does_not_get_a_guest_frozen_for_using_too_much_cpu(new_home):
    new_home(TORPOR_LIMITS="poll")
    sandbox = Sandbox.create(cpus=0.5)
    shell(sandbox, "truncate -s 6G holes")  # no work to make, and seconds to read
    saved(sandbox)
    used = sandbox.usage()
    assert used.frozen_seconds < used.cpu_seconds / 4  # at half a CPU, the two would be alike


def test_git_is_sound_after_a_crash_in_a_run_of_commits(home, sandbox):
    shell(sandbox, "git init -q repo && git -C repo config user.name a && git -C repo config user.email a@b")
    commits = "for n in $(seq 5000); do echo $n > $((n % 9)); git add .; git commit -qm $n; done"
    sandbox.spawn(f"cd repo; {commits}")
    for _ in range(3):
        saved(sandbox)
    crash_and_start(home, sandbox)
    shell(sandbox, "git -C repo fsck --strict")
    assert shell(sandbox, "git -C repo log -1 --format=%s") == shell(
        sandbox, "git -C repo rev-list --count @"
    )


SILENT_CHANGES = {
    "emptied": ("", "kept = open('file', 'wb')", b""),
    "written by a removed name": (
        "kept = open('file', 'ab', 0); os.link('file', 'b'); os.unlink('file'); os.link('b', 'file')",
        "kept.write(b'er')",
        b"older",
    ),
    "mapped by a removed name": (
        "os.link('file', 'b'); f = open('b', 'r+b'); kept = mmap.mmap(f.fileno(), 0); os.unlink('b')",
        "kept[:] = b'new'",
        b"new",
    ),
}


@pytest.mark.parametrize("case", SILENT_CHANGES)
def test_a_change_that_raises_no_event_is_saved(home, sandbox, case):
    prepare, change, content = SILENT_CHANGES[case]
    sandbox.files.write("file", "old")
    assert sandbox.run_code(f"import mmap, os\n{prepare}").error is None
    saved(sandbox)
    time.sleep(1)
    began = time.time()
    assert sandbox.run_code(change).error is None
    saved_since(sandbox, began)
    crash_and_start(home, sandbox)
    assert sandbox.files.read("file") == content


def test_a_save_leaves_access_times_alone(sandbox):
    shell(sandbox, "echo work > file; touch -a -d @1000000000 file")
    saved(sandbox)
    assert shell(sandbox, "stat -c %X file") == "1000000000"


@pytest.mark.parametrize(
    "write",
    [
        "kept[-1:] = b'!'",
        "m = mmap.mmap(held.fileno(), 0); m[-1:] = b'!'; m.close()",
        "f = open('loose', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[-1:] = b'!'; m.close(); f.close()",
    ],
    ids=["a mapping that outlived its descriptor", "a descriptor that outlives its mapping", "neither"],
)
def test_a_write_through_a_mapping_is_saved(home, sandbox, write):
    shell(sandbox, "for name in kept held loose; do yes | head -c 3000000 > $name; done")
    sandbox.run_code(
        "import ctypes, mmap, os\n"
        "libc, descriptor, held = ctypes.CDLL(None), os.open('kept', os.O_RDWR), open('held', 'r+b')\n"
        "libc.mmap.restype = ctypes.c_void_p\n"
        "address = libc.mmap(None, ctypes.c_size_t(3000000), 3, 1, descriptor, ctypes.c_long(0))\n"
        "kept = memoryview((ctypes.c_char * 3000000).from_address(address)).cast('B')\n"
        "kept[-1:] = b'?'; os.close(descriptor)"
    )
    saved(sandbox)
    time.sleep(1)  # so that the write below is the only thing to save
    began = time.time()
    assert sandbox.run_code(write).error is None
    saved_since(sandbox, began)
    crash_and_start(home, sandbox)
    assert shell(sandbox, "tail -qc1 kept held loose").count("!") == 1
