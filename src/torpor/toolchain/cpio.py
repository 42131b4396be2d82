"""The archive format that Linux unpacks as its first file system. Several may follow one another."""

from __future__ import annotations

import stat
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import BinaryIO


def write(target: BinaryIO, files: Iterable[tuple[str, bytes | PurePosixPath]]) -> None:
    """Write an archive of these files, and of the folders above them. A path in place of bytes is a link.

    All are root's, and anybody may run them.
    """
    folders = {"."}
    for path, data in files:
        for folder in map(str, reversed(PurePosixPath(path).parents)):
            if folder not in folders:
                folders.add(folder)
                _entry(target, folder, stat.S_IFDIR | 0o755, b"")
        if isinstance(data, bytes):
            _entry(target, path, stat.S_IFREG | 0o755, data)
        else:
            _entry(target, path, stat.S_IFLNK | 0o777, bytes(data))
    _entry(target, "TRAILER!!!", 0, b"")


def _entry(target: BinaryIO, path: str, mode: int, data: bytes) -> None:
    name = path.encode() + b"\0"
    # inode, mode, uid, gid, links, time, size, two device numbers in two halves, the name's size, checksum
    fields = (0, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name), 0)
    for part in (b"070701" + b"".join(b"%08x" % field for field in fields) + name, data):
        target.write(part + bytes(-len(part) % 4))
