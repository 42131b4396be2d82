"""Tar streams, which guests, users and registries write, and the images made of them."""

import io
import os
import tarfile
import tempfile
from pathlib import Path

from fuzz.targets import target

from torpor.guest.streams import CallError
from torpor.guest.trees import tar
from torpor.guest.trees.errors import explained
from torpor.guest.trees.place import IncomingFolder
from torpor.guest.trees.walk import finish
from torpor.images import archives, erofs, layers


def _tar(form, *members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as archive:
        for name, fields in members:
            info = tarfile.TarInfo(name)
            for field, value in fields.items():
                setattr(info, field, value)
            archive.addfile(info, io.BytesIO(b"x" * info.size))
        return file.getvalue() + bytes(1024)


def _sparse():
    body = b"1\n4\n2\n".ljust(512, b"\0") + b"hi"
    head = tar.encode(tar.Member((b"holes",), size=len(body), sparse_size=9))
    return head + body + tar.padding(len(body)) + tar.END


TARS = (
    _tar(
        tarfile.USTAR_FORMAT,
        ("a", {"type": tarfile.DIRTYPE, "mode": 0o755}),
        ("a/f", {"size": 3}),
        ("s", {"type": tarfile.SYMTYPE, "linkname": "../outside"}),
        ("h", {"type": tarfile.LNKTYPE, "linkname": "a/f"}),
        ("p", {"type": tarfile.FIFOTYPE}),
    ),
    _tar(
        tarfile.PAX_FORMAT, ("é", {"mtime": 1.5, "uid": 1 << 30, "pax_headers": {"SCHILY.xattr.user.a": "b"}})
    ),
    _tar(tarfile.GNU_FORMAT, ("n" * 120, {"size": 1}), (".wh.gone", {})),
    _sparse(),
)


def _with_checksums(data):
    blocks = [data[start : start + 512] for start in range(0, len(data), 512)]
    for index, block in enumerate(blocks):
        if len(block) == 512 and block[257:262] == b"ustar":
            total = sum(block[:148]) + 8 * 32 + sum(block[156:])
            blocks[index] = block[:148] + b"%06o\0 " % total + block[156:]
    return b"".join(blocks)


def _remove(folder):
    """Whatever modes the tar gave its folders."""
    os.chmod(folder, 0o700)
    for entry in list(os.scandir(folder)):
        _remove(entry.path) if entry.is_dir(follow_symlinks=False) else os.unlink(entry.path)
    os.rmdir(folder)


@target(*TARS, refusal=CallError)
def transfer_tar(data):
    data, top = _with_checksums(data), os.fsencode(tempfile.mkdtemp())
    os.mkdir(top + b"/outside")
    folder = IncomingFolder(top + b"/target")
    try:
        with explained(top):
            for start in range(0, len(data), 700):
                folder.feed(data[start : start + 700])
            finish(folder.commit())
    finally:
        finish(folder.discard())
        beside = {*os.listdir(top), *os.listdir(top + b"/outside")}
        _remove(top)
        assert beside <= {b"outside", b"target"}


@target(*TARS)
def image_archive(data):
    """An archive that is taken becomes an image that reads back with the same names."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "archive")).write_bytes(_with_checksums(data))
        tree, _ = archives.from_archive(source, None, layers.Budget(Path(folder), 1 << 20))
        erofs.write(tree, image := Path(folder, "image"))
        names = [sorted(parts for parts, _ in each.root.walk()) for each in (tree, erofs.read(image))]
        assert names[0] == names[1]
