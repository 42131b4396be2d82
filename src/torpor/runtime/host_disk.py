"""The file system that holds a folder of the home: its kind, and whether it is full."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from torpor import durable
from torpor.errors import TorporError

_UNEXPLAINED = ("launch_failed", "boot_failed", "restore_failed", "sandbox_died")


@functools.cache
def in_memory(folder: Path) -> bool:
    """Whether the folder is on a tmpfs, where even reading a hole through a mapping takes a page."""
    device = folder.stat().st_dev
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    number = b"%d:%d" % (os.major(device), os.minor(device))
    return any(mount[2] == number and mount[mount.index(b"-") + 1] == b"tmpfs" for mount in mounts)


@contextlib.contextmanager
def blamed_if_full(folder: Path) -> Iterator[None]:
    """Report a failed start as a full disk, if the disk is full.

    The runtime's own message would mislead, as "bad address" does.
    """
    try:
        yield
    except TorporError as error:
        if error.code in _UNEXPLAINED:
            durable.require_room(folder)
        raise
