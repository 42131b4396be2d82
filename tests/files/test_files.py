import asyncio
import io
import os
import threading

import pytest
from files.trees import NAMES, describe, plant
from support.waiting import refused, until

from torpor import AsyncSandbox, Sandbox, TorporError


@pytest.fixture(scope="module")
def shared(shared_home):
    with Sandbox.create() as sandbox:
        yield sandbox


@pytest.fixture
def sb(shared):
    """A sandbox whose home folder is empty."""
    shared.exec("find /home/user -mindepth 1 -delete", user="root", check=True)
    return shared


def names(sb, path="."):
    return sb.exec(["ls", "-A", path], check=True).stdout.split()


def test_write_read_list_stat_move_remove(sb):
    made = sb.files.write("a/b/note.txt", "héllo")
    assert (made.path, made.size, made.mode, made.type) == ("/home/user/a/b/note.txt", 6, 0o644, "file")
    assert sb.exec("stat -c %U:%G a a/b a/b/note.txt").stdout.split() == ["user:user"] * 3
    assert sb.files.read("~/a/b/note.txt") == "héllo".encode()
    assert sb.files.read("a/b/note.txt", offset=3, length=2) == b"ll"
    assert [each.path for each in sb.files.list("a", depth=2)] == ["/home/user/a/b", made.path]
    assert sb.files.stat("a").is_dir
    assert sb.files.move("a/b/note.txt", "c/moved").name == "moved"
    assert not sb.files.exists("a/b/note.txt") and sb.files.read_text("c/moved") == "héllo"
    assert sb.files.mkdir("d/e", mode=0o700).mode == 0o700
    sb.files.remove("a")
    assert names(sb) == ["c", "d"]
    assert sb.files.write("/etc/mine", b"", user="root").owner == "root"
    assert sb.files.read("/etc/mine") == b""
    assert b"MemTotal" in sb.files.read("/proc/meminfo")


@pytest.mark.parametrize("name", NAMES)
def test_awkward_names_survive(sb, name):
    assert sb.files.write(name, b"x").name == name
    assert [each.name for each in sb.files.list()] == [name]
    sb.files.move(name, f"in/{name}")
    assert sb.files.mkdir(name).name == name
    assert sb.files.read(f"in/{name}") == b"x"
    sb.files.remove(f"in/{name}")
    assert sb.files.list("in") == []


def test_data_of_every_form(sb):
    large = os.urandom(5 << 20)
    for data in (large, bytearray(large), io.BytesIO(large), iter([large[:9], b"", large[9:]])):
        assert sb.files.write("f", data).size == len(large)
        assert sb.files.read("f") == large == b"".join(sb.files.stream("f"))
    sb.files.write("f", io.StringIO("é"))
    for wrong in (None, 5, [1]):
        with refused("invalid_argument"):
            sb.files.write("f", wrong)
    assert sb.files.read_text("f") == "é"


def test_a_replaced_file_keeps_its_mode_and_its_links(sb):
    sb.files.write("run", "old", mode=0o750)
    sb.exec("ln -s run link", check=True)
    sb.files.write("link", "new")
    assert (sb.files.stat("run").mode, sb.files.read("run")) == (0o750, b"new")
    assert sb.files.stat("link").link == "run"


def test_a_reader_never_sees_half_a_write(sb):
    sb.files.write("f", b"a" * 300_000)
    reader = sb.spawn(
        ["python3", "-c", "import os, time\nfor _ in range(2000):\n"
         " d = open('f', 'rb').read(); time.sleep(.005)\n"
         " assert len(d) == 300000 and len(set(d[::999])) == 1\n if d[0] == 122: break"]
    )  # fmt: skip
    for letter in b"bcdefghijklmnopqrstuvwxyz":
        sb.files.write("f", bytes([letter]) * 300_000)
    assert reader.wait(60).exit_code == 0


def test_a_failed_upload_leaves_the_old_file(sb):
    def breaking():
        yield os.urandom(3 << 20)
        raise RuntimeError("the source broke")

    sb.files.write("kept", "old")
    for path in ("kept", "new/folder/file"):
        with pytest.raises(RuntimeError):
            sb.files.write(path, breaking())
    until(lambda: names(sb) == ["kept"])
    assert sb.files.read("kept") == b"old"


def test_a_folder_goes_up_and_comes_down_the_same(sb, tmp_path):
    (tmp_path / "tree").mkdir()
    tree, seen = plant(tmp_path / "tree"), []
    os.utime(tree / "empty", (1, 1))  # gVisor garbles a time before 1970
    sb.files.upload(tree, "deep/tree", progress=lambda done, total: seen.append(done))
    assert seen[-1] > 5 << 20
    assert sb.exec("find deep ! -user user").stdout == ""
    sb.files.download("deep/tree", tmp_path / "back/again")
    assert describe(tmp_path / "back/again") == describe(tree)


def test_a_file_keeps_its_mode_and_time_but_comes_down_without_set_id(sb, tmp_path):
    (local := tmp_path / "tool").write_bytes(b"#!/bin/sh\necho ran")
    local.chmod(0o4751)
    made = sb.files.upload(local, "bin/")
    assert (made.name, made.mtime_ns) == ("tool", local.stat().st_mtime_ns)
    assert sb.exec("bin/tool").stdout == "ran\n"
    sb.files.download("bin/tool", f"{tmp_path}/out/")
    assert (tmp_path / "out/tool").stat().st_mode & 0o7777 == 0o751


def test_a_link_from_one_download_does_not_lead_the_next_outside(sb, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    sb.exec(f"mkdir one two two/door && ln -s {outside} one/door && echo x > two/door/planted", check=True)
    sb.files.download("one", tmp_path / "target")
    with refused("not_a_folder"):
        sb.files.download("two", tmp_path / "target")
    assert os.listdir(outside) == [] and os.listdir(tmp_path / "target") == ["door"]


def test_bad_input_has_its_own_codes(sb, tmp_path):
    sb.exec("mkdir folder && touch file folder/x && mkfifo fifo && ln -s loop loop", check=True)
    files = sb.files
    for code, attempt in [
        ("file_not_found", lambda: files.read("nope")),
        ("file_not_found", lambda: files.stat("nope")),
        ("file_not_found", lambda: files.remove("nope")),
        ("file_not_found", lambda: files.move("nope", "made/x")),
        ("file_not_found", lambda: files.upload(tmp_path / "nope", "x")),
        ("file_not_found", lambda: files.download("nope", tmp_path / "x")),
        ("folder_not_found", lambda: files.list("nope")),
        ("folder_not_found", lambda: files.watch("nope")),
        ("is_a_folder", lambda: files.read("folder")),
        ("is_a_folder", lambda: files.write("folder", bytes(8 << 20))),
        ("is_a_folder", lambda: files.download("file", tmp_path)),
        ("not_a_folder", lambda: files.list("file")),
        ("not_a_folder", lambda: files.write("file/below", "x")),
        ("not_a_folder", lambda: files.upload(tmp_path, "file")),
        ("not_a_file", lambda: files.read("fifo")),
        ("folder_not_empty", lambda: files.remove("folder", recursive=False)),
        ("file_exists", lambda: files.mkdir("file")),
        ("user_not_found", lambda: files.write("x", "x", user="nobody-here")),
        ("path_busy", lambda: files.remove("/")),
        ("read_only", lambda: files.write("/.torpor/x", "x")),
        ("invalid_argument", lambda: files.write("x", "x", mode=-1)),
        *(
            ("bad_path", lambda p=p: files.write(p, "x"))
            for p in ("", "a\0b", "x" * 256, "x/" * 9000, "loop", 5)
        ),
    ]:
        with refused(code):
            attempt()
    assert names(sb) == ["fifo", "file", "folder", "loop"] and os.listdir(tmp_path) == []


def test_a_repeated_key_has_one_effect(sb):
    first = sb.files.write("f", "one", idempotency_key=f"w{sb.id}")
    moved = sb.files.move("f", "g", idempotency_key=f"m{sb.id}")
    assert sb.files.write("f", "one", idempotency_key=f"w{sb.id}") == first
    assert sb.files.move("f", "g", idempotency_key=f"m{sb.id}") == moved
    with refused("idempotency_key_reused"):
        sb.files.write("f", "two", idempotency_key=f"w{sb.id}")
    assert names(sb) == ["g"]


def test_a_watch_sees_changes_and_lasts_through_a_pause(sb):
    with sb.files.watch(".", recursive=True, timeout=120) as watch:
        sb.files.write("a", "1")
        assert [(each.type, each.name) for each in (next(watch), next(watch))] == [
            ("create", "a"),
            ("write", "a"),
        ]
        sb.pause(tier="disk")
        sb.resume()
        sb.exec("mkdir -p x/y && echo > x/y/z", check=True)
        assert any(each.path == "/home/user/x/y/z" for each in watch)
        sb.files.remove("a")
        assert any((each.type, each.name) == ("remove", "a") for each in watch)
    assert list(sb.files.watch(".", timeout=0.1)) == []


def test_an_upload_goes_on_after_a_pause_to_disk(sb):
    half = os.urandom(2 << 20)

    def pieces():
        yield half
        until(lambda: names(sb))
        sb.pause(tier="disk")
        threading.Timer(0.2, sb.resume).start()
        yield half

    sb.files.write("f", pieces())
    assert sb.files.read("f") == half * 2


def test_files_wake_a_sleeping_sandbox_and_not_a_paused_one(sandbox):
    sandbox.sleep()
    sandbox.files.write("f", "x")
    sandbox.pause()
    with pytest.raises(TorporError, match="paused"):
        sandbox.files.read("f")


def test_the_asynchronous_form(sb, tmp_path):
    async def main():
        files = (await AsyncSandbox.get(sb.id)).files
        (tmp_path / "in").mkdir()
        (tmp_path / "in/f").write_bytes(data := os.urandom(3 << 20))
        async with files.watch(timeout=60) as watch:
            await files.upload(tmp_path / "in", "d")
            assert (await anext(watch)).name == "d"
        await files.download("d", tmp_path / "out")
        await files.download("d/f", tmp_path / "f")
        assert (tmp_path / "out/f").read_bytes() == (tmp_path / "f").read_bytes() == data
        assert await files.read("d/f") == data

    asyncio.run(main())


def test_cp(sb, shared_home, tmp_path):
    cli = shared_home.cli
    (tmp_path / "src").mkdir()
    (tmp_path / "src/-a: b").write_text("text")
    assert "MiB" not in cli("cp", tmp_path / "src", f"{sb.id}:").stdout
    assert "4/4" in cli("cp", "--progress", f"{sb.id}:src/-a: b", tmp_path).stderr
    assert (tmp_path / "-a: b").read_text() == "text"
    cli("cp", f"{tmp_path}/src/.", f"{sb.id}:~")
    cli("cp", "-", f"{sb.id}:piped", input="piped text")
    assert cli("cp", f"{sb.id}:piped", "-").stdout == "piped text"
    assert [each.name for each in sb.files.list()] == ["-a: b", "piped", "src"]
    assert shared_home.json("cp", f"{sb.id}:src", tmp_path / "copy")["path"] == str(tmp_path / "copy")
    assert "SANDBOX:PATH" in cli("cp", "a", "b", check=False).stderr
