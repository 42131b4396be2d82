"""A machine's checkpoints share its memory and its disk, and hold only what has changed since."""

import random
import subprocess

import pytest
from support.counter import add, start_counter
from support.damage import disk_used
from support.layered import layered, listing
from support.machines import EMULATED, create

from torpor import Sandbox
from torpor.runtime.microvm import qcow2

MIB = 1 << 20


def digest(sandbox):
    script = (
        "sync; echo 3 > /proc/sys/vm/drop_caches; md5sum /home/user/*"  # so that it is read from the disk
    )
    return sandbox.exec(script, user="root", check=True, timeout=300).stdout


def test_later_checkpoints_and_forks_cost_what_changed(new_home, machines_home):
    home = new_home(like=machines_home, **EMULATED, TORPOR_AUTOSAVE="off")  # whose writes would count
    sandbox, made = create(), []
    _, who = start_counter(sandbox)
    for script in (
        "head -c 64M /dev/urandom > large; head -c 2M /dev/urandom > small",
        "dd if=/dev/urandom of=large bs=64K count=2 seek=9 conv=notrunc; rm small",
        "dd if=/dev/zero of=large bs=64K count=3 seek=10 conv=notrunc",
    ):
        sandbox.exec(f"{script}; sync", check=True, timeout=300)
        add(sandbox, 1)
        made.append(sandbox.checkpoint())
    content = digest(sandbox)
    assert made[0].added_bytes > 64 * MIB and max(each.added_bytes for each in made[1:]) < 8 * MIB
    sandbox.rollback(made[2])
    made[0].delete()
    before = disk_used(home, "checkpoints", "mapped", "instances")
    (fork,) = sandbox.fork()
    assert disk_used(home, "checkpoints", "mapped", "instances") - before < 24 * MIB
    assert (add(fork, 0), digest(fork)) == ((3, who), content)
    fork.exec("head -c 32M /dev/urandom > more; truncate -s 40M large", check=True, timeout=300)
    content = digest(fork)
    fork.pause("archive")
    fork.resume()
    assert (add(fork, 0), digest(fork)) == ((3, who), content)


@pytest.mark.long
def test_a_machine_unpacks_the_layer_that_gvisor_mounts(home):
    source = layered(runtime="gvisor", disk_mb=256, memory_mb=256)
    source.exec(
        "rm -r many/[1-9]* /usr/share/misc; ln many/0/1 linked; ln -s many link", user="root", check=True
    )
    sandbox = Sandbox.create(checkpoint=source.checkpoint(memory=False), runtime="microvm")
    assert listing(sandbox, "/home/user", "/usr/share/misc") == listing(source)


@pytest.mark.slow
def test_qemu_agrees_with_the_images_that_are_written_and_read(tmp_path):
    (source := tmp_path / "source").write_bytes(data := random.Random(1).randbytes(3 * qcow2.CLUSTER))
    size, path = 20 << 30, tmp_path / "disk"
    with source.open("rb") as file:
        places = {0: 2, 5: None, 8191: 0, 8192: 1, (size // qcow2.CLUSTER) - 1: 0}
        qcow2.write(
            path,
            size,
            {n: at if at is None else (file.fileno(), at * qcow2.CLUSTER) for n, at in places.items()},
        )
    subprocess.run(["qemu-io", "-c", "write -P 7 1G 64K", path], check=True)
    subprocess.run(["qemu-img", "check", path], check=True)
    subprocess.run(["qemu-img", "convert", "-O", "qcow2", path, tmp_path / "again"], check=True)
    with (tmp_path / "again").open("rb") as file:
        found = {number: qcow2.read(each) for number, each in qcow2.Image(file).clusters.items()}
    written = {n: data[at * qcow2.CLUSTER :][: qcow2.CLUSTER] for n, at in places.items() if at is not None}
    assert found == written | {16384: b"\7" * qcow2.CLUSTER}
    with source.open("rb") as file, pytest.raises(ValueError, match="not the qcow2"):
        qcow2.Image(file)
