"""Turns changed paths into frames. Of a file that the host has, it sends only the blocks that differ."""

from __future__ import annotations

import array
import base64
import contextlib
import errno
import hashlib
import math
import os
import stat
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import system
from ..streams import CallError
from ..trees import host_disk, layer, tar
from ..trees.pack import read_xattrs
from ..trees.tar import Parts
from ..trees.unpack import Cursor
from ..trees.walk import GONE, closing, names, open_file, try_lstat, walk
from . import wire
from .changes import UPPER, Change, Changes
from .wire import BLOCK_BYTES, DIGEST_BYTES, block_count

_ZEROS = bytes(BLOCK_BYTES)
_SMALL_BLOCKS = 16  # a file with at most this many is always read whole
_CHECKED_BLOCKS = 4096  # blocks read between checks that a large file still exists
_CLOCK_SLACK = 50_000_000  # nanoseconds by which a file's times may lag the clock


@dataclass
class Copy:
    """What the host has of one file."""

    attributes: int = 0  # a hash
    size: int = 0  # how far its blocks have been read
    hashes: dict[int, int] = field(default_factory=dict)  # of each block that is not all zeros
    rewritten: bool = False  # whether it has ever changed anywhere but at its end
    hot: set[int] = field(default_factory=set)  # the blocks that were seen to change during this save


def fingerprint(block: bytes) -> int | None:
    """Python's keyed 64-bit hash, which is three times as quick as a digest. None for zeros."""
    return None if _ZEROS.startswith(block) else hash(block)


class Copier:
    """Tracks what the host has of each file, across saves. `begin` starts each save."""

    def __init__(self, changes: Changes) -> None:
        self.copies: dict[int, Copy] = {}  # by inode, for large files and those that are written in place
        self.deadline = math.inf  # past it, work is left for the next round
        self.partly_read: dict[int, tuple[Parts, set[int]]] = {}  # by inode: its path, and the blocks read
        self.updated: set[int] = set()  # the inodes whose copies this save has changed
        self._changes = changes
        self._read_whole: set[int] = set()
        self._known: dict[bytes, bytes] = {}
        self._audited_at = 0
        self._visited = array.array("q")  # a hash of inode and change time, for each visit since the audit

    def begin(self, digests: bytes) -> None:
        """Note the digests of blocks that the host already has."""
        for start in range(0, len(digests), DIGEST_BYTES):
            self._learn(digests[start : start + DIGEST_BYTES])

    def end(self, *, saved: bool) -> None:
        for inode in self.updated:
            if saved and inode in self.copies:
                self.copies[inode].hot.clear()
            else:
                self.copies.pop(inode, None)
        self.partly_read, self.updated, self._read_whole, self._known = {}, set(), set(), {}

    def _learn(self, digest: bytes) -> bool:
        """Remember a digest, and return whether it is new. A set would take five times the memory."""
        if digest in (bucket := self._known.get(digest[:1], b"")):
            return False
        self._known[digest[:1]] = bucket + digest
        return True

    def audit(self) -> Iterator[None]:
        """Mark the files that have changed with no event under their name, and forget those that are gone.

        That is how a write through a hard link looks once the link has been removed.
        """
        since, began, visited = self._audited_at, time.time_ns() - _CLOCK_SLACK, set(self._visited)
        pending, living = self._changes.pending, set()
        for node in walk(UPPER, enter=lambda node: layer.is_kept(node.parts) and not pending.get(node.parts)):
            if stat.S_ISREG(node.status.st_mode) and layer.is_kept(node.parts):
                if node.status.st_ino in self.copies:
                    living.add(node.status.st_ino)
                if node.status.st_ctime_ns >= since and _version(node.status) not in visited:
                    self._changes.mark(node.parts)
            yield
        self.copies = {inode: self.copies[inode] for inode in living}
        self._audited_at, self._visited = began, array.array("q")

    def copy(self, paths: dict[Parts, Change]) -> Iterator[bytes]:
        """Yield the frames for these paths. An empty one is a chance to let other calls run."""
        queue = dict(sorted(paths.items(), reverse=True))  # so that a folder leaves it before what it holds
        with contextlib.closing(Cursor(UPPER)) as cursor:
            while queue and time.monotonic() < self.deadline:
                parts, change = queue.popitem()
                try:
                    yield from self._visit(cursor, parts, change, queue)
                except (OSError, CallError) as error:  # the second is for a path that leads through a file
                    if isinstance(error, OSError) and error.errno not in (*GONE, errno.EINVAL, errno.ENXIO):
                        raise
                    if isinstance(error, CallError) and error.code == "host_disk_full":
                        raise
                    yield b"" if change is Change.LISTED else _record(parts, {})
        for parts, change in queue.items():
            self._changes.mark(parts, min(change, Change.REPLACED))

    def _visit(
        self, cursor: Cursor, parts: Parts, change: Change, queue: dict[Parts, Change]
    ) -> Iterator[bytes]:
        parent, name = cursor.go(parts[:-1]), parts[-1] if parts else b"."
        status = os.lstat(name, dir_fd=parent)
        kind = tar.KINDS.get(stat.S_IFMT(status.st_mode))
        if layer.is_whiteout(status) and _in_image(parts):
            yield _record(parts, {"whiteout": True})
        elif kind is None or layer.is_whiteout(status):  # gVisor marks every removed path
            raise FileNotFoundError(errno.ENOENT, "nothing to keep")
        elif kind not in (tar.FILE, tar.FOLDER):
            link = os.readlink(name, dir_fd=parent) if kind == tar.SYMLINK else b""
            yield _record(
                parts, _describe(status) | {"link": link.decode("latin-1"), "device": status.st_rdev}
            )
        else:
            with closing(open_file(name, parent)) as descriptor:
                if kind == tar.FILE:
                    yield from self._file(parts, descriptor, change)
                    return
                if change:
                    self._changes.watch(parts, descriptor)
                    inside = ((*parts, each) for each in reversed(names(descriptor)))
                    queue.update((each, Change.LISTED) for each in inside if layer.is_kept(each))
                own = {"opaque": bool(parts) and layer.is_opaque(descriptor), "patch": not change}
                yield _record(parts, _describe(os.fstat(descriptor), descriptor) | own)

    def _file(self, parts: Parts, descriptor: int, change: Change) -> Iterator[bytes]:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise FileNotFoundError(errno.ENOENT, "it has been replaced")
        inode, count = status.st_ino, block_count(status.st_size)
        self._visited.append(_version(status))
        self.partly_read.pop(inode, None)
        if change:  # the number may be that of a former file
            self.copies.pop(inode, None)
        copy = self.copies.get(inode)
        blocks: Iterable[int] = range(count)
        if copy and count > _SMALL_BLOCKS and (inode in self._read_whole or not copy.rewritten):
            tail = range(min(copy.size, status.st_size) // BLOCK_BYTES, count)
            blocks = [*sorted(index for index in copy.hot if index < tail.start), *tail]
            self.partly_read[inode] = parts, set()
        elif count > _SMALL_BLOCKS:
            self._read_whole.add(inode)
        if not (yield from self.update(parts, descriptor, status, blocks, remember=not change)):
            self._changes.mark(parts)

    def update(
        self,
        parts: Parts,
        descriptor: int,
        status: os.stat_result,
        blocks: Iterable[int],
        *,
        remember: bool = True,
    ) -> Generator[bytes, None, bool]:
        """Send those of a file's `blocks` that differ, and its record. False if the deadline came first."""
        inode, count, done = status.st_ino, block_count(status.st_size), True
        former = self.copies.get(inode)
        copy, runs, end = former or Copy(), list[tuple[int, bytearray]](), -1
        if remember or count > 1:
            self.copies[inode] = copy
            self.updated.add(inode)
        if status.st_size < copy.size:
            copy.size, copy.hashes = status.st_size, {k: v for k, v in copy.hashes.items() if k < count}
        read = self.partly_read[inode][1] if inode in self.partly_read else None
        for index in blocks:
            if index and time.monotonic() > self.deadline:
                done = False
                break
            if index and not index % _CHECKED_BLOCKS and not os.fstat(descriptor).st_nlink:
                break  # it has been removed, as an event says
            start = index * BLOCK_BYTES
            length = min(BLOCK_BYTES, status.st_size - start)
            data = host_disk.pread(descriptor, length, start).ljust(length, b"\0")
            if (new := fingerprint(data)) != copy.hashes.get(index):
                digest = (
                    wire.HOLE if new is None else hashlib.blake2b(data, digest_size=DIGEST_BYTES).digest()
                )
                if new is None:
                    del copy.hashes[index]
                else:
                    copy.hashes[index] = new
                    yield wire.block(digest, data) if self._learn(digest) else b""
                if index != end:
                    runs.append((index, bytearray()))
                runs[-1][1].extend(digest)
                end = index + 1
                if start + BLOCK_BYTES <= copy.size:
                    copy.rewritten = True
                    copy.hot.add(index)
            copy.size = max(copy.size, start + length)
            if read is not None:
                read.add(index)
            yield b""
        described = _describe(status, descriptor) | {"size": status.st_size}
        before, copy.attributes = copy.attributes, hash(repr(described))
        if runs or before != copy.attributes:
            described["blocks"] = [(index, base64.b64encode(run).decode()) for index, run in runs]
            yield _record(parts, described | {"patch": True} if former else described)
        return done


def _version(status: os.stat_result) -> int:
    return hash((status.st_ino, status.st_ctime_ns))


def _in_image(parts: Parts) -> bool:
    try:
        return any(try_lstat(b"/".join((top, *parts))) for top in system.lowers)
    except OSError:  # such as a path that is too long; a needless whiteout does no harm
        return True


def _describe(status: os.stat_result, descriptor: int | None = None) -> dict[str, Any]:
    described: dict[str, Any] = {"inode": status.st_ino, "mode": status.st_mode, "mtime": status.st_mtime_ns}
    described |= {"uid": status.st_uid, "gid": status.st_gid}
    if descriptor is not None and (xattrs := read_xattrs(descriptor)):
        described["xattrs"] = {
            key.decode("latin-1"): value.decode("latin-1") for key, value in xattrs.items()
        }
    return described


def _record(parts: Parts, fields: dict[str, Any]) -> bytes:
    return wire.message(wire.RECORD, {"path": b"/".join(parts).decode("latin-1"), **fields})
