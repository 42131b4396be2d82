"""Checks of the host's free space, so that the guest agent's reads and writes never use it up.

gVisor keeps a guest's disk in a sparse file on the host, which its kernel maps. If the host cannot supply
a page of that mapping, the kernel dies of SIGBUS, and the guest with it. That happens when it reuses the
pages that a failed write left, and on tmpfs also when it reads a page of zeros.
"""

from __future__ import annotations

import os

from ..streams import CallError

_FOLDER = b"/.torpor/volumes"  # one of the host's, which every guest has
_MARGIN = 1 << 20

# From the daemon: `in_memory` if its home is a tmpfs, and `root` if it may use a disk's reserved blocks.
# Empty on a caller's machine, where nothing is checked.
config: dict[str, bool] = {}


def has_space(size: int = 0, folder: bytes = _FOLDER) -> bool:
    if not config:
        return True
    try:
        found = os.statvfs(folder)
    except OSError:
        return True
    free = found.f_bfree if config["root"] else found.f_bavail
    return not found.f_blocks or free * found.f_frsize >= size + _MARGIN


def require_space(size: int = 0, folder: bytes = _FOLDER) -> None:
    """Raise unless the host has space for `size` bytes on the guest's disk, or on the volume at `folder`."""
    if not has_space(size, folder):
        message = "the host's disk is full; free some space under TORPOR_HOME, then try again"
        raise CallError("host_disk_full", message, "UnavailableError")


def pread(descriptor: int, count: int, offset: int) -> bytes:
    """`os.pread`, for Torpor's own reading of a guest's files."""
    if config.get("in_memory"):
        require_space(count + 8 * _MARGIN)  # the daemon is storing what was read before
    return os.pread(descriptor, count, offset)
