import asyncio

import pytest
from support.commands import out
from support.ordinary import OrdinaryHome
from support.threads import Threads
from support.waiting import refused, until

from torpor import AsyncVolume, Sandbox, TorporError, Volume


def read_only(sandbox, path="/data/new"):
    return "Read-only" in sandbox.exec(f"echo x >> {path}", user="root").stderr


def test_files_outlive_the_sandbox_and_belong_to_the_user(volume, writer):
    out(writer, "mkdir /data/a && echo one > /data/a/f && ln -s a/f /data/link && chmod 640 /data/a/f")
    writer.terminate()
    second = Sandbox.create(volumes={"/home/user/new/place/": volume.name})
    assert out(second, "cat new/place/link; stat -c '%U %a' new new/place/a/f") == "one\nuser 755\nuser 640"
    assert out(Sandbox.create(), "ls -A /.torpor/volumes") == ""


def test_one_writer_or_many_readers(volume, writer):
    out(writer, "echo one > /data/f")
    writer.pause(tier="disk")
    for use in (volume.name, f"{volume.name}:ro"):
        with refused("volume_in_use") as caught:
            Sandbox.create(volumes={"/data": use})
        assert writer.id in str(caught.value)
    writer.terminate()
    readers = [Sandbox.create(volumes={"/data": f"{volume.name}:RO"}) for _ in range(2)]
    assert [(out(each, "cat /data/f"), read_only(each)) for each in readers] == [("one", True)] * 2
    assert Volume.get(volume.name).readers == sorted(each.id for each in readers)
    with refused("volume_in_use"):
        Sandbox.create(volumes={"/data": volume})


def test_of_racing_writers_one_wins(volume):
    def create(_):
        try:
            return Sandbox.create(volumes={"/data": volume}).id
        except TorporError as error:
            return error.code

    with Threads(3) as threads:
        results = list(threads.map(create, range(3)))
    assert sorted(results) == [Volume.get(volume.name).writer, "volume_in_use", "volume_in_use"]


def test_root_in_a_guest_cannot_write_what_is_read_only(volume):
    reader = Sandbox.create(volumes={"/data": f"{volume.name}:ro"})
    for path in ("/data", "/.torpor/volumes", "/.torpor/agent", "/.torpor/python"):
        reader.exec(f"mount -o remount,bind,rw {path}", user="root")
        assert read_only(reader, f"{path}/new"), path


def test_a_fork_reads_along_and_a_promoted_one_writes(writer):
    (fork,) = writer.fork()
    out(writer, "echo later > /data/f")
    assert out(fork, "cat /data/f") == "later"
    assert read_only(fork) and not read_only(writer)
    fork.promote()
    assert not read_only(writer)


def test_a_copy_writes_only_when_asked_to(volume, writer):
    out(writer, "echo one > /data/f")
    saved, other = writer.checkpoint(volume.name), Volume.create(f"{volume.name}b")
    with refused("volume_in_use"):
        writer.fork(volumes={"/data": volume})
    (fork,) = writer.fork(volumes={"/data": other})
    assert out(fork, "touch /data/own; ls /data") == "own"
    writer.terminate()
    assert read_only(Sandbox.create(checkpoint=saved))
    assert not read_only(Sandbox.create(checkpoint=saved, volumes={"/data": volume}))
    assert out(Sandbox.create(checkpoint=saved, volumes={}), "ls -A /data") == ""


def test_a_rollback_never_rewinds_a_volume(writer):
    out(writer, "echo old | tee /data/f /data/gone own")
    saved = writer.checkpoint()
    out(writer, "echo new | tee /data/f /data/added own; rm /data/gone")
    writer.rollback(saved)
    assert out(writer, "cat own /data/f; ls /data").split() == ["old", "new", "added", "f"]


def test_a_volume_is_outside_the_files_that_a_stop_keeps(writer):
    out(writer, "head -c 8M /dev/urandom > /data/f")
    writer.pause(tier="disk")
    writer.stop()
    assert writer.checkpoints()[-1].size_bytes < 1 << 20
    writer.start()
    assert out(writer, "echo x >> /data/f; stat -c %s /data/f") == str((8 << 20) + 2)


@pytest.mark.parametrize(
    "path",
    [
        "data",
        "",
        "/",
        "//",
        "/proc/x",
        "/a/../dev",
        "/.torpor",
        "/etc",
        "/a\0",
        "/" + "x" * 256,
        "/etc/passwd",
    ],
)
def test_a_bad_path_is_refused_and_claims_nothing(volume, path):
    with refused("invalid_volume"):
        Sandbox.create(volumes={path: volume})
    assert Volume.get(volume.name).writer is None


def test_bad_names_and_uses(volume):
    for code, volumes in (
        ("volume_not_found", {"/data": "missing"}),
        ("invalid_name", {"/data": "../etc"}),
        ("invalid_volume", {"/data": f"{volume.name}:fast"}),
        ("invalid_volume", {"/a": volume, "/b": volume}),
        ("invalid_volume", {"/a": volume, "/a/b": "other"}),
    ):
        with refused(code):
            Sandbox.create(volumes=volumes)
    with refused("invalid_name"):
        Volume.create("a/b")
    with refused("name_taken"):
        Volume.create(volume.name)
    assert Volume.create(volume.name, if_exists="get").id == volume.id
    assert len({Volume.create("keyed", idempotency_key="volume").id for _ in range(2)}) == 1
    assert asyncio.run(AsyncVolume.get(volume.name)).id == volume.id


def test_the_command_line(home, tmp_path):
    (tmp_path / "kept").touch()
    folder = home.path / "volumes" / home.json("volume", "create", "cli")["id"]
    sandbox = Sandbox.get(home.json("create", "--volume", "/data=cli")["id"])
    out(sandbox, ["ln", "-s", str(tmp_path), "/data/link"])
    assert sandbox.id in home.cli("volume", "ls").stdout
    assert home.json("volume", "show", "cli")["writer"] == sandbox.id
    assert sandbox.id in home.cli("volume", "rm", "cli", check=False).stderr
    sandbox.terminate()
    home.cli("volume", "rm", "cli")
    assert "cli" not in [each["name"] for each in home.json("volume", "list")]
    assert not folder.exists() and (tmp_path / "kept").exists()


def test_a_deletion_that_a_crash_cut_short_is_finished(new_home):
    home = new_home()
    gone, kept = Volume.create("gone"), Volume.create("kept")
    home.crash_at("volume-deleted")
    gone.delete()
    assert home.has_crashed() and [each.name for each in Volume.list()] == ["kept"]
    until(lambda: [path.name for path in (home.path / "volumes").iterdir()] == [kept.id])


def test_files_have_owners_when_an_ordinary_user_runs_the_daemon(shared_home):
    with OrdinaryHome(like=shared_home) as home:
        volume = Volume.create("data")
        sandbox = Sandbox.create(volumes={"/data": volume})
        out(
            sandbox,
            "cd /data; mkdir -p a/b; echo 1 > a/f; echo 2 >> a/f; ln -s f a/l; cp -a a c; chmod 500 a",
        )
        out(sandbox, "touch /data/root /data/given; chown 7:8 /data/given", user="root")
        assert "Permission denied" in sandbox.exec("echo x > /data/root").stderr
        # The user cannot give a file to root, which matters where setuid works.
        for call in ("setxattr('/data/c/f', name, b'0:0')", "removexattr('/data/c/f', name)"):
            sandbox.exec(["python3", "-c", f"import os; name = 'user.torpor.owner'; os.{call}"])
        holder = sandbox.spawn("exec 3>> /data/a/f; touch ~/ready; read line; echo $line >&3; cat /data/a/f")
        until(lambda: sandbox.exec("test -e ready").exit_code == 0)
        (fork,) = sandbox.fork()
        assert read_only(fork, "/data/a/f")
        sandbox.pause(tier="disk")
        home.kill_daemon()
        sandbox.resume()
        holder.write("3\n")
        assert holder.wait(60).stdout == "1\n2\n3\n"
        assert out(sandbox, "cd /data; stat -c %u:%g a c/f root given").split() == ["1000:1000"] * 2 + [
            "0:0",
            "7:8",
        ]
        for each in (sandbox, fork):
            each.terminate()
        volume.delete()
        assert not any((home.path / "volumes").iterdir())
