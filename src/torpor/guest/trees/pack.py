"""Packs files into a tar stream."""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Generator, Iterable, Iterator

from . import host_disk, tar
from .walk import GONE, Node, closing, walk

CHUNK = 1 << 20
# What a write in progress is called until it is complete. "new" says that it replaces nothing.
UNFINISHED = re.compile(rb"\.torpor-(new|put)-[0-9a-f]{16}")

_HOLE = bytes(64 << 10)


class Packer:
    """Turns nodes into tar. An empty piece is a chance to let other calls run.

    A file that changes while it is read keeps the length that it had when it was opened, so the
    tar around it stays sound.
    """

    def __init__(self, *, exact: bool) -> None:
        self._exact = exact  # with xattrs, holes and devices
        self._linked: dict[tuple[int, int, int], bytes] = {}

    def add(self, node: Node, records: dict[bytes, bytes] | None = None) -> Iterator[bytes]:
        kind = tar.KINDS.get(stat.S_IFMT(node.status.st_mode))
        if kind is None or (kind in (tar.CHARACTER, tar.BLOCK_DEVICE) and not self._exact):
            return
        member = tar.Member(node.parts, kind, records=records or {})
        try:
            if kind == tar.SYMLINK:
                member.link = os.readlink(node.name, dir_fd=node.parent)
            descriptor = node.open() if kind in (tar.FILE, tar.FOLDER) else None
        except OSError as error:
            if error.errno in (*GONE, errno.EINVAL, errno.ENXIO):
                return
            raise
        if descriptor is None:
            yield from self._add(member, node.status, -1)
        else:
            with closing(descriptor):
                if tar.KINDS.get(stat.S_IFMT((status := os.fstat(descriptor)).st_mode)) == kind:
                    yield from self._add(member, status, descriptor)

    def _add(self, member: tar.Member, status: os.stat_result, descriptor: int) -> Iterator[bytes]:
        member.mode, member.mtime_ns = stat.S_IMODE(status.st_mode), status.st_mtime_ns
        member.uid, member.gid = status.st_uid, status.st_gid
        if member.kind in (tar.CHARACTER, tar.BLOCK_DEVICE):
            member.device = (os.major(status.st_rdev), os.minor(status.st_rdev))
        if member.kind != tar.FOLDER and status.st_nlink > 1:
            path = b"/".join(member.parts)
            first = self._linked.setdefault((status.st_dev, status.st_ino, status.st_mtime_ns), path)
            if first != path:
                member.kind, member.link = tar.HARD_LINK, first
        if self._exact and descriptor >= 0 and member.kind != tar.HARD_LINK:
            member.xattrs = read_xattrs(descriptor)
        if member.kind != tar.FILE:
            yield tar.encode(member)
            return
        extents = [(0, status.st_size)]
        if self._exact and status.st_size > len(_HOLE):
            extents = yield from _extents(descriptor, status.st_size)
        yield tar.encode_file(member, status.st_size, extents)
        for start, end in extents:
            while start < end:
                count = min(CHUNK, end - start)
                data = host_disk.pread(descriptor, count, start) or bytes(count)
                start += len(data)
                yield data
        yield tar.padding(member.size)


def read_xattrs(file: int | bytes) -> dict[bytes, bytes]:
    try:
        keys = [os.fsencode(key) for key in os.listxattr(file)]
        return {key: os.getxattr(file, key) for key in keys if not key.startswith(b"trusted.overlay.")}
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.ENODATA):
            return {}
        raise


def _extents(descriptor: int, size: int) -> Generator[bytes, None, list[tuple[int, int]]]:
    """The ranges that hold more than zeros. gVisor has no SEEK_HOLE, and its st_blocks counts holes."""
    extents: list[tuple[int, int]] = []
    for offset in range(0, size, CHUNK):
        data = host_disk.pread(descriptor, min(CHUNK, size - offset), offset)
        for at in range(0, len(data), len(_HOLE)):
            if not data.startswith(_HOLE, at):
                start = extents.pop()[0] if extents and extents[-1][1] == offset + at else offset + at
                extents.append((start, offset + min(at + len(_HOLE), len(data))))
        yield b""
    return extents


def pack(path: bytes, skip: tuple[tar.Parts, ...] = ()) -> Generator[bytes, None, None]:
    """A folder's contents as tar, with the folder itself as "."."""

    def wanted(node: Node) -> bool:
        return node.parts not in skip and not UNFINISHED.fullmatch(node.name)

    packer = Packer(exact=False)
    for node in walk(path, enter=wanted):
        if wanted(node):
            yield from packer.add(node)
    yield tar.END


def gather(pieces: Iterable[bytes], size: int = CHUNK // 4) -> Generator[bytes, None, None]:
    """Join small pieces, since each one sent has a cost. Empty pieces still mark the steps."""
    held = bytearray()
    for piece in pieces:
        if len(held) >= size or (held and len(piece) >= size):
            yield bytes(held)
            held.clear()
        if len(piece) >= size:
            yield piece
        else:
            held += piece
            yield b""
    yield bytes(held)
