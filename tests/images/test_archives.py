"""Archives become trees, and trees become EROFS files, without a sandbox."""

import bz2
import gzip
import lzma
import os
import random
import stat
import subprocess
import tarfile

import pytest
import zstandard
from support.archives import docker_save, entry, folder, hardlink, oci, symlink, tar

from torpor.errors import TorporError
from torpor.images import archives, erofs, flatten
from torpor.images.layers import Budget
from torpor.images.tree import split


@pytest.fixture
def unpack(tmp_path):
    def unpack(data, tag=None, limit=1 << 30):
        (path := tmp_path / "archive").write_bytes(data)
        return archives.from_archive(path, tag, Budget(tmp_path, limit))

    return unpack


def files(tree):
    return {b"/".join(parts).decode(): node.read() for parts, node in tree.root.walk() if not node.is_folder}


def facts(tree):
    return [(p, n.mode, n.uid, n.gid, n.mtime, n.device, n.xattrs, n.read()) for p, n in tree.root.walk()]


def refused(code, call, *args, **options):
    with pytest.raises(TorporError) as caught:
        call(*args, **options)
    assert caught.value.code == code, caught.value
    return str(caught.value)


def test_whiteouts_hide_lower_layers_only(unpack):
    lower = tar(*(entry(name, b"old") for name in ("gone", "tree/a/b", "opaque/old", "kept/old", "again")))
    upper = tar(
        entry("opaque/early", b"new"),
        entry("again", b"new"),
        *map(entry, (".wh.gone", ".wh.tree", "opaque/.wh..wh..opq", ".wh.again", "no/.wh.such")),
        folder("kept", 0o700),
        entry(".wh.real", b"file", pax_headers={"TORPOR.kind": "literal"}),
    )
    tree, _ = unpack(oci([lower, upper]))
    assert files(tree) == {"opaque/early": b"new", "again": b"new", "kept/old": b"old", ".wh.real": b"file"}
    assert stat.S_IMODE(tree.find(split("kept")).mode) == 0o700


def test_a_folder_that_replaces_a_link_leaves_the_target_alone(unpack):
    lower = tar(entry("real/a", b"1"), symlink("link", "real"))
    tree, _ = unpack(oci([lower, tar(folder("link"), entry("link/.wh..wh..opq"), entry("link/b", b"2"))]))
    assert files(tree) == {"real/a": b"1", "link/b": b"2"}


def test_replacing_one_name_of_a_hard_link_keeps_the_other(unpack):
    lower = tar(entry("a", b"1"), hardlink("b", "a"))
    tree, _ = unpack(oci([lower, tar(entry("a", b"2"), hardlink("c", "./b"))]))
    assert files(tree) == {"a": b"2", "b": b"1", "c": b"1"}
    assert tree.find(split("b")) is tree.find(split("c"))


def test_nothing_leaves_the_root(unpack, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("host")
    climb = "../" * 20 + str(outside)
    tree, _ = unpack(
        tar(symlink("a", str(outside)), symlink("b", climb), entry("a/x"), entry("b/y"), entry("/z"))
    )
    assert {f"{outside}/x"[1:], f"{outside}/y"[1:], "z"} < files(tree).keys()
    refused("archive_unsafe", unpack, tar(entry(f"{climb}/x")))
    refused("archive_unsafe", unpack, tar(hardlink("x", f"{climb}/secret")))
    refused("archive_invalid", unpack, tar(hardlink("x", f"{outside}/secret")))
    refused("archive_invalid", unpack, tar(symlink("a", "b"), symlink("b", "a"), entry("a/x")))
    refused("archive_invalid", unpack, tar(entry("x" * 256)))
    assert os.listdir(outside) == ["secret"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress, zstandard.compress])
def test_compressed_cut_off_and_oversized_archives(unpack, compress):
    noise = random.Random(1).randbytes(300_000)
    data = compress(tar(entry("a", noise), entry("b", noise[::-1]), entry("zeros", bytes(2 << 20))))
    assert files(unpack(data)[0])["a"] == noise
    refused("archive_damaged", unpack, data[: len(data) * 2 // 3])
    refused("image_too_large", unpack, data, limit=1 << 20)


def test_an_archive_cut_between_entries_is_not_taken_for_whole(unpack):
    data = tar(entry("a", bytes(512)), entry("b", b"2"))
    for broken in (data[:1024], data[:1100], data[:1024] + b"x" * 512 + data[1536:]):
        refused("archive_damaged", unpack, broken)


def test_sparse_files_count_at_their_full_size(unpack, tmp_path):
    with (tmp_path / "holey").open("wb") as file:
        file.seek(8 << 20)
        file.write(b"end")
    data = subprocess.check_output(["tar", "--sparse", "--format=posix", "-C", tmp_path, "-cf-", "holey"])
    assert files(unpack(data)[0])["holey"] == bytes(8 << 20) + b"end"
    refused("image_too_large", unpack, data, limit=1 << 20)


def test_damage_anywhere_is_a_coded_error_or_harmless(unpack):
    data = oci([tar(entry("a", b"1"), symlink("b", "a"))], Env=["A=b"]).rstrip(b"\0") + bytes(2048)
    chance, codes = random.Random(2), set()
    for _ in range(300):
        changed = bytearray(data)
        changed[chance.randrange(len(data))] = chance.randrange(256)
        try:
            tree, config = unpack(changed)
        except TorporError as error:
            codes.add(error.code)
        else:
            assert (files(tree), config.env) == ({"a": b"1", "b": b"a"}, {"A": "b"})
    assert codes == {"archive_damaged", "archive_invalid"}


@pytest.mark.slow  # it needs skopeo
def test_skopeo_and_docker_forms_agree(unpack, tmp_path):
    settings = {
        "Env": ["A=b=c"],
        "WorkingDir": "/app",
        "User": "7:8",
        "Cmd": ["x"],
        "ExposedPorts": {"80/tcp": {}},
    }
    (source := tmp_path / "oci.tar").write_bytes(oci([tar(entry("a", b"1")), tar(entry("b"))], **settings))
    saved = tmp_path / "saved.tar"
    subprocess.run(
        ["skopeo", "copy", "-q", f"oci-archive:{source}", f"docker-archive:{saved}:x:1"], check=True
    )
    for path in (source, saved):
        tree, config = unpack(path.read_bytes())
        assert files(tree) == {"a": b"1", "b": b""}
        assert (config.env, config.workdir, config.user, config.ports) == (
            {"A": "b=c"},
            "/app",
            "7:8",
            ["80/tcp"],
        )


def test_a_tag_chooses_among_several_images(unpack):
    data = docker_save({"one:latest": [tar(entry("1"))], "two:v2": [tar(entry("2"))]})
    assert "one:latest, two:v2" in refused("archive_ambiguous", unpack, data)
    assert list(files(unpack(data, "one")[0])) == ["1"]
    assert list(files(unpack(data, "two:v2")[0])) == ["2"]
    refused("image_not_found", unpack, data, "three")


def test_the_wrong_architecture_is_named(unpack):
    elf = b"\x7fELF\x02\x02".ljust(18, b"\0") + (22).to_bytes(2, "big")
    for data in (oci([], "s390x"), oci([], "s390x", index=True), tar(entry("bin/sh", elf))):
        assert "linux/s390x" in refused("wrong_architecture", unpack, data)


def test_what_is_no_archive(unpack):
    for data in (b"", b"hello", b"PK\3\4" + bytes(2000), gzip.compress(b"text" * 500)):
        refused("archive_invalid", unpack, data)


@pytest.mark.slow  # it needs erofs-utils
def test_erofs_round_trip_and_fsck(unpack, tmp_path):
    chance = random.Random(3)
    plain = [
        entry(f"many/{chance.choice('!+-.az')}{index}{'x' * chance.randrange(100)}", chance.randbytes(size))
        for index, size in enumerate([0, 1, 4095, 4096, 4097, 3 << 20] + [5] * 600)
    ]
    special = [
        entry(
            "own/é",
            b"x",
            mode=0o4750,
            uid=100_000,
            gid=7,
            mtime=1234,
            pax_headers={"SCHILY.xattr.user.a": "b"},
        ),
        hardlink("own/again", "own/é"),
        symlink("own/link", "é"),
        entry("own/tty", kind=tarfile.CHRTYPE, devmajor=4, devminor=300),
        entry("own/pipe", kind=tarfile.FIFOTYPE),
    ]
    tree, _ = unpack(tar(*plain, *special))
    image = tmp_path / "image"
    assert flatten.save(tree, image) == []
    loaded = flatten.load(image)
    assert facts(loaded) == facts(tree)
    assert loaded.find(split("own/again")) is loaded.find(split("own/link"))
    assert loaded.find(split("own/tty")).device == os.makedev(4, 300)
    flatten.save(loaded, tmp_path / "second")
    assert (tmp_path / "second").read_bytes() == image.read_bytes()
    subprocess.run(["fsck.erofs", "--extract", image], check=True)

    flatten.save(unpack(tar(*plain))[0], image)
    subprocess.run(["fsck.erofs", f"--extract={tmp_path / 'out'}", image], check=True)
    assert all((tmp_path / "out" / member.name).read_bytes() == data for member, data in plain)


@pytest.mark.slow  # it needs erofs-utils
@pytest.mark.parametrize("options", [[], ["-E", "noinline_data"], ["-T0"]])
def test_reads_what_mkfs_writes(tmp_path, options):
    (root := tmp_path / "root").mkdir()
    expected = {f"file-{size}": random.Random(size).randbytes(size) for size in range(0, 12_000, 37)}
    for name, data in expected.items():
        (root / name).write_bytes(data)
    (root / "link").symlink_to("file-0")
    subprocess.run(["mkfs.erofs", "--quiet", "-x-1", *options, tmp_path / "image", root], check=True)
    assert files(erofs.read(tmp_path / "image")) == expected | {"link": b"file-0"}
