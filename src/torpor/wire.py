"""What the daemon and its clients must agree on, beyond JSON. Standard library only."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

SOCKET, LOCK = "daemon.sock", "daemon.lock"
AS_AGENT = "torpor-as-agent"  # the header by which an admin acts in the agent role
_MAX_SOCKET_PATH = 100

# A process's output travels as records: kind (1) | offset (8) | length (4) | payload.
RECORD = struct.Struct("<BQI")
INFO, STDOUT, STDERR, END, ERROR = range(5)  # INFO and END hold the process as JSON, ERROR an error


@contextlib.contextmanager
def short_path(path: Path) -> Iterator[str]:
    """A name for a Unix socket that fits in an address, however deep its folder is."""
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def daemon_pid(home: Path) -> int | None:
    """The process that listens on the home's socket, if one does."""
    with (
        contextlib.suppress(OSError),
        socket.socket(socket.AF_UNIX) as probe,
        short_path(home / SOCKET) as name,
    ):
        probe.connect(name)
        pid, _, _ = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return int(pid) or -1  # -1: it runs in another PID namespace
    return None
