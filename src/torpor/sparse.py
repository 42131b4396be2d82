"""Copying and clearing parts of files that have holes. Everything here blocks."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from torpor import durable

_BLOCK = 1 << 20
_PUNCH_HOLE = 3  # with FALLOC_FL_KEEP_SIZE, which it needs

_libc = ctypes.CDLL(None, use_errno=True)


def extents(descriptor: int, start: int = 0, stop: int = 1 << 62) -> Iterator[tuple[int, int]]:
    """The ranges between `start` and `stop` that hold data."""
    while start < stop and (data := durable.next_data(descriptor, start)) is not None and data < stop:
        yield data, min(stop, start := os.lseek(descriptor, data, os.SEEK_HOLE))


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def clear(descriptor: int, start: int, end: int) -> None:
    """Make a range read as zeros, by a hole where the file system can punch one."""
    for begin, stop in list(extents(descriptor, start, end)):
        if _libc.fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(begin), ctypes.c_int64(stop - begin)):
            for offset in range(begin, stop, _BLOCK):
                write_at(descriptor, bytes(min(_BLOCK, stop - offset)), offset)


def copy_range(source: int, target: int, start: int, end: int, to: int | None = None) -> None:
    """Copy a range to the offset `to`, or to the same. Where the file system has reflinks, it uses them."""
    shift = 0 if to is None else to - start
    while start < end:
        try:
            count = os.copy_file_range(source, target, end - start, start, start + shift)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
                raise
            count = os.pwrite(target, os.pread(source, min(_BLOCK, end - start), start), start + shift)
        if not count:
            raise OSError(errno.EIO, "a file was cut short while it was copied")
        start += count


def copy_file(source: Path, target: Path) -> None:
    """Copy a file, keeping its holes."""
    with source.open("rb", buffering=0) as old, target.open("wb", buffering=0) as new:
        new.truncate(os.fstat(old.fileno()).st_size)
        for start, end in extents(old.fileno()):
            copy_range(old.fileno(), new.fileno(), start, end)


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file that never changes a second name, or else make a flushed copy of it."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EMLINK, errno.EPERM):
            raise
        copy_file(source, target)
        durable.sync(target)
