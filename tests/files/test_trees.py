"""The tar code that both ends of a transfer share, against GNU tar, `tarfile` and hostile input."""

import contextlib
import io
import os
import random
import stat
import subprocess
import tarfile

import pytest
from files.trees import describe, plant

from torpor.guest.streams import CallError
from torpor.guest.trees import layer, tar
from torpor.guest.trees.pack import pack
from torpor.guest.trees.place import IncomingFolder
from torpor.guest.trees.walk import finish


@pytest.fixture
def tree(tmp_path):
    return plant(tmp_path / "tree")


def unpack(data, target, step=1 << 20):
    folder = IncomingFolder(bytes(target))
    try:
        for start in range(0, len(data), step):
            folder.feed(data[start : start + step])
        finish(folder.commit())
    finally:
        finish(folder.discard())


def archive(*members):
    return b"".join(tar.encode(m) + b"x" * m.size + tar.padding(m.size) for m in members) + tar.END


def member(path, kind=tar.FILE, link=b"", **rest):
    return tar.Member(tuple(path.split(b"/")), kind, 0o777, link=link, size=int(kind == tar.FILE), **rest)


@pytest.mark.parametrize("step", [511, 1 << 20])
def test_a_tree_survives_however_the_stream_is_cut(tree, tmp_path, step):
    unpack(b"".join(pack(bytes(tree))), tmp_path / "a/copy", step)
    assert describe(tmp_path / "a/copy") == describe(tree)


@pytest.mark.parametrize("options", [["--format=pax", "--sparse"], ["--format=gnu"]])
def test_gnu_tars_are_read(tree, tmp_path, options):
    unpack(subprocess.check_output(["tar", "-cC", tree, *options, "."]), tmp_path / "copy")
    timeless = [{k: (v[0], v[2]) for k, v in describe(root).items()} for root in (tree, tmp_path / "copy")]
    assert timeless[0] == timeless[1]


def test_gnu_tar_and_tarfile_read_a_layer(tree, tmp_path):
    for name in ("image", "copy"):
        (tmp_path / name).mkdir()
    os.utime(tree / "empty")
    data = b"".join(layer.export(bytes(tree), [bytes(tmp_path / "image")]))
    assert len(data) < 1 << 20
    subprocess.run(["tar", "-xpC", tmp_path / "copy"], input=data, check=True, capture_output=True)
    assert describe(tmp_path / "copy") == describe(tree)
    with tarfile.open(fileobj=io.BytesIO(data)) as opened:
        assert {os.fsencode(name) for name in opened.getnames()} == {b".", *describe(tree)}
        assert opened.extractfile("sparse").read() == (tree / "sparse").read_bytes()


def test_a_layer_from_a_newer_torpor_is_refused_by_name(tmp_path):
    importer = layer.Importer(bytes(tmp_path), set())
    with contextlib.closing(importer), pytest.raises(CallError, match="layer format 2"):
        importer.feed(tar.encode_records(tar.GLOBAL, {b"TORPOR.layer": b"2"}))


def test_a_file_that_shrinks_while_it_is_packed_leaves_the_tar_sound(tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/a").write_bytes(b"a" * (3 << 20))
    (tmp_path / "tree/b").write_bytes(b"b")
    data = b""
    for piece in pack(bytes(tmp_path / "tree")):
        data += piece
        if len(piece) > 100_000:
            os.truncate(tmp_path / "tree/a", 0)
    unpack(data, tmp_path / "copy")
    assert (tmp_path / "copy/b").read_bytes() == b"b"


def attacks(outside):
    return {
        "dots": [member(b"../outside/secret")],
        "absolute": [member(outside + b"/secret")],
        "through a link": [member(b"l", tar.SYMLINK, outside), member(b"l/secret")],
        "folder, then link": [member(b"l", tar.FOLDER), member(b"l", tar.SYMLINK, outside)],
        "hard link out": [member(b"h", tar.HARD_LINK, b"../outside/secret")],
        "hard link by link": [member(b"l", tar.SYMLINK, outside), member(b"h", tar.HARD_LINK, b"l/secret")],
        "root as a link": [member(b".", tar.SYMLINK, outside)],
        "huge header": [member(b"a", records={b"junk": bytes(5 << 20)})],
    }


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/secret").write_text("mine")
    before = describe(tmp_path / "outside"), (tmp_path / "outside").stat().st_mode
    yield bytes(tmp_path / "outside")
    assert (describe(tmp_path / "outside"), (tmp_path / "outside").stat().st_mode) == before


@pytest.mark.parametrize("attack", attacks(b""))
def test_a_hostile_tar_is_refused_and_leaves_nothing(tmp_path, outside, attack):
    with pytest.raises(CallError) as raised:
        unpack(archive(member(b"first"), *attacks(outside)[attack]), tmp_path / "target")
    assert raised.value.code == "bad_archive"
    assert os.listdir(tmp_path) == ["outside"]


def test_links_from_an_earlier_download_are_not_followed(tmp_path, outside):
    target = tmp_path / "target"
    unpack(
        archive(member(b"d", tar.SYMLINK, outside), member(b"f", tar.SYMLINK, outside + b"/secret")), target
    )
    with pytest.raises(NotADirectoryError):
        unpack(archive(member(b"a"), member(b"d/secret")), target)
    unpack(archive(member(b"f")), target)
    assert sorted(os.listdir(target)) == ["d", "f"]
    assert not (target / "f").is_symlink()


def test_devices_owners_and_set_id_bits_stay_behind(tmp_path):
    program = tar.Member((b"program",), mode=0o6755, uid=12345)
    unpack(archive(program, member(b"disk", tar.BLOCK_DEVICE, device=(8, 0))), tmp_path / "target")
    assert os.listdir(tmp_path / "target") == ["program"]
    status = (tmp_path / "target/program").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_uid) == (0o755, os.geteuid())


def test_a_tar_that_is_cut_anywhere_changes_nothing(tmp_path):
    data = archive(member(b"a"), member(b"d/b"))
    for length in range(0, len(data) - len(tar.END) + 1, 128):
        with pytest.raises(CallError, match="cut short"):
            unpack(data[:length], tmp_path)
        assert os.listdir(tmp_path) == []


def test_random_tars_never_reach_outside(tmp_path, outside):
    chance, accepted = random.Random(3), 0
    names = [b"a", b"b", b"a/b", b"a/secret", b"b/a", b"a/b/secret"]
    links = [outside, outside + b"/secret", b"../outside", b"a", b"a/secret", b"b", b""]
    kinds = [tar.FILE, tar.FOLDER, tar.SYMLINK, tar.SYMLINK, tar.HARD_LINK, tar.FIFO]
    for number in range(600):
        members = [member(*map(chance.choice, (names, kinds, links))) for _ in range(chance.randint(1, 4))]
        with contextlib.suppress(CallError, OSError):
            unpack(archive(*members), tmp_path / f"target{number // 3}")
            accepted += 1
    assert accepted > 100
    assert not [name for name in describe(tmp_path) if b".torpor-" in name]
