"""The file system that holds a folder of the home: its kind, and whether it is full."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from torpor.errors import TorporError
from torpor.units import MIB

_MARGIN = 4 * MIB
_UNEXPLAINED = ("launch_failed", "boot_failed", "restore_failed", "sandbox_died")


@functools.cache
def in_memory(folder: Path) -> bool:
    """Whether it is a tmpfs, where even reading a hole through a mapping takes a page."""
    device = folder.stat().st_dev
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    number = b"%d:%d" % (os.major(device), os.minor(device))
    return any(mount[2] == number and mount[mount.index(b"-") + 1] == b"tmpfs" for mount in mounts)


def has_room(folder: Path, size: int = 0) -> bool:
    try:
        return shutil.disk_usage(folder).free >= size + _MARGIN
    except FileNotFoundError:
        return True


def require_room(folder: Path, size: int = 0) -> None:
    if not has_room(folder, size):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


@contextlib.contextmanager
def blamed_if_full(folder: Path) -> Iterator[None]:
    """Around a guest's start, which on a full disk fails in other words, such as "bad address"."""
    try:
        yield
    except TorporError as error:
        if error.code in _UNEXPLAINED:
            require_room(folder)
        raise
