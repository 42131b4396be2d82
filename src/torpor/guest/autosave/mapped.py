"""Finds the files of the writable layer that a running process can change with no inotify event.

A write through a mapping raises none, and under gVisor leaves the file's times alone. It needs a descriptor
that is open for both reading and writing, or a shared mapping that has outlived one. Nor is there an event
when gVisor empties a file as it opens it, or for a write through a name that has been removed.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Generator, Iterator

from .. import system
from ..agent import STATE
from ..paths import unescape
from ..streams import CallError
from ..trees.layer import is_kept
from ..trees.tar import Parts
from ..trees.unpack import Cursor
from ..trees.walk import closing, open_folder, try_lstat, walk
from .changes import UPPER

_PROC = os.fsencode(f"{STATE}/proc")
_SHARED = re.compile(rb"^\S+ ...s \S+ \S+ \d+ +(/.*)$", re.MULTILINE)
_FLAGS = re.compile(rb"^flags:\s+([0-7]+)", re.MULTILINE)
_DELETED = b" (deleted)"

_links: dict[int, Parts | None] = {}  # by inode, a remaining link to a file whose opened name is gone


def mount_proc() -> None:
    """Mount a private /proc for these scans, unless there is one, as in a microVM.

    gVisor's own would remember each process that was looked at, at some 80 KB in every later checkpoint.
    """
    if not os.path.exists(_PROC):
        os.mkdir(_PROC, 0o700)
        system.mount("proc", os.fsdecode(_PROC), "proc", options="dentry_cache_limit=0")


def mappable() -> Iterator[Parts | None]:
    """Yield each such file at least once. None is a chance to let other calls run."""
    binds, nameless = _binds(), set[int]()
    with contextlib.closing(Cursor(UPPER)) as cursor:
        for pid in (name for name in os.listdir(_PROC) if name.isdigit() and name != b"1"):
            process = b"%s/%s" % (_PROC, pid)
            # It may have ended. While its folder is open, gVisor does not build that anew for each path.
            with contextlib.suppress(OSError), closing(open_folder(process)):
                folder, maps = _living_thread(process)
                for path in set(_SHARED.findall(maps)):
                    for spelling in {path, path.replace(b"\\012", b"\n")}:
                        parts = _in_layer(spelling, binds)
                        yield parts if _status(cursor, parts) else None
                for number in os.listdir(folder + b"/fd"):
                    with contextlib.suppress(OSError):  # it has been closed
                        yield _opened(folder, number, cursor, binds, nameless)
            yield None
        yield from _other_names(cursor, nameless)


def _living_thread(process: bytes) -> tuple[bytes, bytes]:
    """A thread's folder in /proc, and its maps. The first thread has none if it ended before the others."""
    maps = _read(process + b"/maps")
    for thread in () if maps else os.listdir(process + b"/task"):
        if maps := _read((folder := b"%s/task/%s" % (process, thread)) + b"/maps"):
            return folder, maps
    return process, maps


def _opened(
    folder: bytes, number: bytes, cursor: Cursor, binds: list[tuple[bytes, bytes]], nameless: set[int]
) -> Parts | None:
    path = os.readlink(link := b"%s/fd/%s" % (folder, number))
    parts = _in_layer(path, binds)
    status = _status(cursor, parts)
    if not status and not (parts and path.endswith(_DELETED)):
        return None
    flags = _FLAGS.search(_read(b"%s/fdinfo/%s" % (folder, number)))
    access = int(flags[1], 8) & os.O_ACCMODE if flags else os.O_RDWR
    if access == os.O_RDONLY:
        return None
    if status:
        return parts if access == os.O_RDWR or not status.st_size else None
    if (opened := os.stat(link)).st_nlink and stat.S_ISREG(opened.st_mode):
        nameless.add(opened.st_ino)
    return None


def _other_names(cursor: Cursor, inodes: set[int]) -> Generator[Parts | None, None, None]:
    """Yield the remaining hard links to these inodes. Finding them takes a scan, so they are cached."""
    for inode, parts in list(_links.items()):
        if inode not in inodes or (parts and getattr(_status(cursor, parts), "st_ino", None) != inode):
            del _links[inode]
    if wanted := inodes - _links.keys():
        found: dict[int, Parts | None] = dict.fromkeys(wanted)
        for node in walk(UPPER, enter=lambda node: is_kept(node.parts)):
            if node.status.st_ino in wanted and stat.S_ISREG(node.status.st_mode) and is_kept(node.parts):
                found[node.status.st_ino] = node.parts
            yield None
        _links.update(found)
    yield from list(_links.values())


def _read(path: bytes) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _binds() -> list[tuple[bytes, bytes]]:
    """Each place where a part of the root overlay is mounted, and that part. The deepest comes first."""
    rows = [line.split(b" ") for line in _read(b"/proc/self/mountinfo").splitlines()]
    devices = {row[2] for row in rows if row[4] == b"/"}
    pairs = ((unescape(row[4]), unescape(row[3])) for row in rows if row[2] in devices)
    return sorted(((place.rstrip(b"/"), part.rstrip(b"/")) for place, part in pairs), reverse=True)


def _in_layer(path: bytes, binds: list[tuple[bytes, bytes]]) -> Parts | None:
    """Translate a path to its place in the writable layer, if it has one."""
    for place, part in binds:
        if (path + b"/").startswith(place + b"/"):
            parts = tuple((part + path[len(place) :]).split(b"/")[1:])
            return parts if is_kept(parts[:1]) and is_kept(parts) else None
    return None


def _status(cursor: Cursor, parts: Parts | None) -> os.stat_result | None:
    """The status of a regular file of the layer, or None."""
    with contextlib.suppress(OSError, CallError):  # the path leads nowhere
        status = try_lstat(parts[-1], cursor.go(parts[:-1])) if parts else None
        return status if status and stat.S_ISREG(status.st_mode) else None
    return None
