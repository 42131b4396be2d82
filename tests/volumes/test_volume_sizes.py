"""A volume holds no more than its size, whoever writes and however."""

import contextlib
import sqlite3

import pytest
from support.commands import out
from support.ordinary import OrdinaryHome
from support.volumes import FULL, check_size, on_host
from support.waiting import refused, until

from torpor import Sandbox, Volume

MIB = 1 << 20

# Each way of taking space goes on until it fails, or has taken four times the volume's size.
WAYS = """
import errno, mmap, os, shutil
MIB, held = 1 << 20, []
def new(n): return os.open(f"w/{n}", os.O_RDWR | os.O_CREAT)
def closed(use):
    def step(n):
        file = new(n)
        try: use(file)
        finally: os.close(file)
    return step
def mapped(file):
    os.ftruncate(file, MIB)
    if not os.fstat(file).st_size: raise OSError(errno.ENOSPC, "gVisor drops this call's error")
    with mmap.mmap(file, 0) as view: view[:] = b"x" * MIB
def deleted(n):
    held.append(new(n)); os.unlink(f"w/{n}"); os.write(held[-1], bytes(MIB))
def append(n):
    with open("w/0", "ab", 0) as file: file.write(bytes(MIB))
ways = {
    "vectors": (16, closed(lambda file: os.writev(file, [bytes(MIB // 2), bytes(MIB // 2)]))),
    "allocate": (16, closed(lambda file: os.posix_fallocate(file, 0, MIB))),
    "far": (16, closed(lambda file: os.pwrite(file, b"x", MIB))),
    "mapped": (16, closed(mapped)),
    "deleted": (16, deleted),
    "append": (16, append),
    "empty": (4096, closed(id)),
    "folders": (4096, lambda n: os.mkdir(f"w/{n}")),
    "symlinks": (4096, lambda n: os.symlink("x", f"w/{n}")),
    "links": (4096, lambda n: os.link("w/0", f"w/{n}") if n else os.close(new(n))),
}
for name, (most, step) in ways.items():
    os.mkdir("w")
    try:
        for n in range(most): step(n)
    except OSError as error:
        print(name, errno.errorcode[error.errno], round(n / most * 16))
    while held: os.close(held.pop())
    shutil.rmtree("w")
"""


def test_a_full_volume_can_be_cleaned_and_grown(home):
    volume = Volume.create("small", size_mb=8)
    check_size(home, volume, Sandbox.create(volumes={"/data": volume}))


def test_it_holds_for_an_ordinary_user_and_while_no_daemon_runs(shared_home):
    with OrdinaryHome(like=shared_home) as home:
        volume = Volume.create("small", size_mb=8)
        check_size(home, volume, sandbox := Sandbox.create(volumes={"/data": volume}))
        folder = home.path / "volumes" / volume.id
        sandbox.spawn(
            "cd /data; rm *; touch done; until [ -e go ]; do sleep 0.1; done;"
            "for i in 1 2 3 4; do head -c 30M /dev/zero > $i & done; wait; rm done"
        )
        until((folder / "done").exists)
        home.kill_daemon()
        (folder / "go").touch()
        until(lambda: not (folder / "done").exists())
        assert 15 * MIB < on_host(home, volume) <= 16 * MIB


def test_every_way_of_taking_space_is_counted(home):
    sandbox = Sandbox.create(volumes={"/data": Volume.create("ways", size_mb=4)})
    ends = [line.split() for line in out(sandbox, ["python3", "-c", WAYS], cwd="/data").splitlines()]
    assert len(ends) == 10 and all(error == "ENOSPC" and mib in "34" for _, error, mib in ends), ends


@pytest.mark.parametrize("volumes", [None, {}])
def test_a_forks_private_copy_is_bounded(volume, volumes):
    source = Sandbox.create(disk_mb=16, volumes={"/data": volume})
    holder = source.spawn("exec 3> /data/f; echo; read _; head -c 64M /dev/zero >&3")
    next(holder.output())
    copy = source.fork(volumes=volumes)[0].fork()[0].process(holder.id)
    copy.write("\n")
    assert FULL in copy.wait(60).stderr
    assert volume.used_bytes() == 4096


def test_a_volume_from_before_sizes_has_none_until_it_is_given_one(new_home):
    home = new_home()
    assert Volume.create("old").size_mb == 10240
    home.stop_daemon()
    with contextlib.closing(sqlite3.connect(home.path / "records.db")) as records, records:
        records.execute("ALTER TABLE volumes DROP COLUMN size_mb")
        records.execute("DELETE FROM alembic_version WHERE version_num='volume_sizes'")
        records.execute("DELETE FROM applied_revisions")
    sandbox = Sandbox.create(volumes={"/data": "old"})
    assert Volume.get("old").size_mb is None
    out(sandbox, "cd /data; truncate -s 11G sparse; echo kept > f")
    home.cli("volume", "update", "old", "--size", "1G")
    assert "1.0 GiB" in home.cli("volume", "ls").stdout
    assert home.json("volume", "usage", "old")["used_bytes"] == (11 << 30) + 4096
    assert FULL in sandbox.exec("touch /data/more").stderr
    assert out(sandbox, "cd /data; mv f g; rm sparse; touch more; cat g") == "kept"


def test_bad_sizes_and_stale_handles(volume):
    for size in (0, -1, 1.5, 1 << 40, None, "big"):
        with refused("invalid_size"):
            Volume.create("bad", size_mb=size)
        with refused("invalid_size"):
            volume.update(size_mb=size)
    volume.delete()
    newer = Volume.create(volume.name)
    with refused("volume_not_found"):
        volume.delete()
    assert Volume.get(volume.name).id == newer.id
