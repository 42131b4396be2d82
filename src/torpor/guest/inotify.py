"""The inotify calls and events, which the standard library lacks."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterator

from .trees.place import os_error

MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x4, 0x8, 0x40, 0x80, 0x100, 0x200
DELETE_SELF, MOVE_SELF, OVERFLOW, IGNORED = 0x400, 0x800, 0x4000, 0x8000
EXCL_UNLINK, IS_FOLDER = 0x4000000, 0x40000000
EVENT = struct.Struct("iIII")

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, path: bytes) -> int:
    if result < 0:
        raise os_error(ctypes.get_errno(), path)
    return result


def open_queue(path: bytes) -> int:
    """Open a non-blocking inotify descriptor. `path` is for the error message."""
    return _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), path)


def add_watch(queue: int, path: bytes, mask: int) -> int:
    return _checked(_libc.inotify_add_watch(queue, path, mask), path)


def remove_watch(queue: int, number: int) -> None:
    _libc.inotify_rm_watch(queue, number)


def events(data: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """The watch number, mask, cookie and name of each event in what was read."""
    start = 0
    while start < len(data):
        number, mask, cookie, length = EVENT.unpack_from(data, start)
        start += EVENT.size + length
        yield number, mask, cookie, data[start - length : start].rstrip(b"\0")
