"""The file system that holds a folder of the home: its kind, and whether it is full."""

from __future__ import annotations

import errno
import functools
import os
import shutil
from pathlib import Path

from torpor.units import MIB

_MARGIN = 4 * MIB


@functools.cache
def in_memory(folder: Path) -> bool:
    """Whether it is a tmpfs, where even reading a hole through a mapping takes a page."""
    device = folder.stat().st_dev
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    number = b"%d:%d" % (os.major(device), os.minor(device))
    return any(mount[2] == number and mount[mount.index(b"-") + 1] == b"tmpfs" for mount in mounts)


def require_room(folder: Path, size: int = 0) -> None:
    if shutil.disk_usage(folder).free < size + _MARGIN:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
