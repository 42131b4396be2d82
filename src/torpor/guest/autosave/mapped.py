"""The files of the writable layer that a process has mapped for writing, or could map at any moment.

A write through a mapping raises no event, and under gVisor leaves the file's times alone. It needs a
descriptor that is open for both reading and writing, or a shared mapping that has outlived one.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterator

from ..paths import unescape
from ..trees.layer import is_kept
from ..trees.tar import Parts
from ..trees.walk import look
from .changes import UPPER

_SHARED = re.compile(rb"^\S+ ...s \S+ \S+ \d+ +(/.*)$", re.MULTILINE)
_FLAGS = re.compile(rb"^flags:\s+([0-7]+)", re.MULTILINE)


def mappable() -> Iterator[Parts | None]:
    """Each such file, once or more. None marks a step."""
    binds = _binds()
    for pid in (name for name in os.listdir(b"/proc") if name.isdigit() and name != b"1"):
        with contextlib.suppress(OSError):  # it has ended
            for path in set(_SHARED.findall(_read(b"/proc/%s/maps" % pid))):
                yield _in_layer(path.replace(b"\\012", b"\n"), binds)
            for number in os.listdir(b"/proc/%s/fd" % pid):
                with contextlib.suppress(OSError):  # it has been closed
                    parts = _in_layer(os.readlink(b"/proc/%s/fd/%s" % (pid, number)), binds)
                    flags = parts and _FLAGS.search(_read(b"/proc/%s/fdinfo/%s" % (pid, number)))
                    yield parts if flags and int(flags[1], 8) & os.O_ACCMODE == os.O_RDWR else None
        yield None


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
    for place, part in binds:
        if (path + b"/").startswith(place + b"/"):
            path = part + path[len(place) :]
            parts = tuple(path.split(b"/")[1:])
            status = look(UPPER + path) if is_kept(parts[:1]) else None
            return parts if status and stat.S_ISREG(status.st_mode) and status.st_size else None
    return None
