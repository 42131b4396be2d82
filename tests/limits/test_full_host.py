"""A host whose disk is full says so, and costs no guest its life or its files."""

import os
import signal

import pytest
from support.commands import out
from support.disks import fill, on_a_small_disk
from support.waiting import refused, until

from torpor import Sandbox, Volume

# Pages that the guest's disk has given to a file, and that the host cannot supply.
HOLES = "import mmap; f = open('holes', 'w+b'); f.truncate(64 << 20); mmap.mmap(f.fileno(), 0)[::1 << 16]"


@pytest.mark.slow
def test_every_call_on_a_full_tmpfs_fails_by_name_and_leaves_the_guest_running(new_home, tmp_path):
    (tmp_path / "file").write_bytes(os.urandom(3 << 20))
    home = new_home(like=None, TORPOR_DISK_TIER_MIN_FREE="0", TORPOR_AUTOSAVE="2")
    with on_a_small_disk(home) as folder:
        sandbox = Sandbox.create(volumes={"/data": Volume.create("data")})
        before, instance = sandbox.checkpoint(), sandbox.info().instance_id
        out(sandbox, "echo hours > work")
        (resting := Sandbox.create()).pause(tier="disk")
        fill(folder, leave=0)
        assert sandbox.exec(["python3", "-c", HOLES]).exit_code == 128 + signal.SIGBUS
        assert sandbox.exec("head -c 20M /dev/zero").truncated
        for call in (
            lambda: sandbox.files.upload(tmp_path / "file", "file"),
            lambda: sandbox.files.upload(tmp_path / "file", "/data/file"),
            lambda: sandbox.files.upload(tmp_path, "folder"),
            lambda: sandbox.checkpoint(memory=False),
            lambda: sandbox.diff(before),
            sandbox.stop,
            sandbox.pause,
            sandbox.fork,
            Sandbox.create,
            resting.resume,
        ):
            with refused("host_disk_full") as caught:
                call()
            assert caught.value.retryable and "remove some files" not in str(caught.value)
        until(lambda: "host's disk is full" in (sandbox.info().warning or ""))
        assert (sandbox.files.read("work"), sandbox.info().instance_id) == (b"hours\n", instance)

        (folder / "filler").unlink()
        resting.resume()
        sandbox.stop()
        sandbox.start()
        assert out(sandbox, "cat work; wc -c < holes").split() == ["hours", str(64 << 20)]
