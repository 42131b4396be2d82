"""What a kernel of its own adds, and how QEMU is confined."""

import os
import shutil
from pathlib import Path

import pytest
from support.commands import out
from support.machines import EMULATED, create
from support.mounts import check_writable, make_project
from support.ordinary import OrdinaryHome
from support.volumes import FULL, check_size

from torpor import Volume

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

EXAMPLE = Path(__file__).parents[2] / "examples/own_kernel.sh"


def test_setuid_cgroups_mounts_and_a_container(sandbox):
    sandbox.files.write("own_kernel.sh", EXAMPLE.read_text())
    assert sandbox.exec("sh own_kernel.sh", timeout=600, check=True).stdout.splitlines() == [
        "setuid: running as uid 0",
        "cgroup: /small allows 33554432 bytes",
        "mount: tmpfs",
        "container: pid 1 on box sees only lo",
    ]


def confinement(home, sandbox):
    pid = keeper = home.keepers()[sandbox.info().instance_id]
    while children := Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        (pid,) = children
    status = dict(line.split(":\t", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    assert status["Name"].startswith("qemu-system") and status["Uid"].split()[0] != "0"
    assert (int(status["CapEff"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")
    for kind in ("mnt", "net", "ipc", "uts"):
        assert os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/{keeper}/ns/{kind}")
    assert sorted(os.listdir(f"/proc/{pid}/root")) == ["dev", "lib", "lib64", "program", "run"]


def use_a_volume():
    volume = Volume.create("data")
    writer = create(volumes={"/data": volume})
    made = "mkdir a; echo one > a/f; ln -s a/f link; chmod 640 a/f; touch -d @5 a/f; mv a b; mv b a"
    out(writer, f"cd /data; set -e; {made}")
    assert out(writer, "cd /data; seq 200000 > n; exec 3< n; rm n; wc -l <&3") == "200000"
    holder = writer.spawn("exec 3> /data/log; echo first >&3; echo; read _; echo second >&3")
    next(holder.output())
    writer.pause("disk")
    (reader,) = writer.fork(1)
    writer.resume()
    holder.write("\n")
    assert holder.wait(120).exit_code == 0
    seen = out(reader, "cd /data; ls; cat link log; stat -c '%U %a %Y' a/f")
    assert seen.split("\n") == ["a", "link", "log", "one", "first", "second", "user 640 5"]
    assert "Read-only" in reader.exec("touch /.torpor/volumes/data/new", user="root").stderr
    return writer


def test_volumes_and_confinement(home):
    confinement(home, use_a_volume())


def test_a_folder_of_the_host(home, tmp_path):
    project = make_project(tmp_path, owner=4321)
    sandbox = create(mounts={"/work": f"{project}:rw"})
    assert sandbox.update(mounts=sandbox.info().mounts | {"/etc/one": tmp_path / "outside"}).pending == []
    assert out(sandbox, "cat /etc/one") == "not shared"
    check_writable(sandbox, project)


@pytest.mark.long
def test_a_volume_keeps_to_its_size(home):
    volume = Volume.create("small", size_mb=8)
    check_size(home, volume, sandbox := create(volumes={"/data": volume}))
    assert FULL in sandbox.exec("truncate -s 1G /data/again").stderr


def test_volumes_and_confinement_for_a_user_with_no_privilege(home):
    with OrdinaryHome(like=home, **EMULATED) as user:
        shutil.copytree(home.path / "booted", user.path / "booted")
        for path in (user.path / "booted", *(user.path / "booted").rglob("*")):
            user.give(path)
        confinement(user, use_a_volume())
