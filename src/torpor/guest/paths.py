"""Resolves the paths that callers give, and describes files."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import stat
from typing import Any

from . import users
from .streams import CallError
from .trees import tar
from .trees.pack import read_xattrs
from .trees.place import os_error

_TYPES = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "symlink",
    stat.S_IFIFO: "fifo",
    stat.S_IFSOCK: "socket",
}
_MAX_XATTR_BYTES = 16 << 10


def text(path: bytes) -> str:
    return path.decode(errors="surrogateescape")


def raw(path: str) -> bytes:
    return path.encode(errors="surrogateescape")


def locate(path: str, user: users.User) -> bytes:
    """An absolute path without "." and "..". Its last part is left as it is, link or not."""
    if path == "~" or path.startswith("~/"):
        path = user.home + path[1:]
    if not path.startswith("/"):
        path = os.path.join(users.working_folder(user), path)
    found = b"/"
    for name in raw(path).split(b"/"):
        if name == b"..":  # the folder above a link is the one above its target
            found = os.path.dirname(os.path.realpath(found))
        elif name not in (b"", b"."):
            found = os.path.join(found, name)
    if any(len(name) > 255 for name in found.split(b"/")):
        raise CallError("bad_path", f"{path[:300]!r} has a name of more than 255 bytes")
    return found


def resolve_parents(path: bytes) -> bytes:
    """Resolve every symbolic link in `path` but its last part."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def check_changeable(real: bytes) -> None:
    if (real + b"/").startswith(b"/.torpor/"):
        raise os_error(errno.EROFS, real)


def check_movable(path: bytes) -> None:
    check_changeable(real := resolve_parents(path))
    parts = tar.split(real.lstrip(b"/"))
    if any(mount[: len(parts)] == parts for mount in mounts()):
        raise os_error(errno.EBUSY, path)


def mounts() -> set[tar.Parts]:
    """Every mount point but the root."""
    with open("/proc/self/mounts", "rb") as file:
        escaped = [line.split(b" ")[1] for line in file]
    return {tar.split(unescape(path).lstrip(b"/")) for path in escaped} - {()}


def unescape(path: bytes) -> bytes:
    """Undo the octal escapes in a path from /proc's list of mounts."""
    return re.sub(rb"\\([0-7]{3})", lambda found: bytes([int(found[1], 8)]), path)


class Describer:
    """Describes files. It remembers the names of owners, so keep one for no longer than a call."""

    def __init__(self) -> None:
        self._owner = functools.cache(lambda uid: users.resolve(str(uid)).name)
        self._group = functools.cache(users.group_name)

    def __call__(self, path: bytes, status: os.stat_result | None = None) -> dict[str, Any]:
        status = status or os.lstat(path)
        entry: dict[str, Any] = {
            "name": text(os.path.basename(path)) or "/",
            "path": text(path),
            "type": type_of(status.st_mode),
            "size": status.st_size,
            "mode": stat.S_IMODE(status.st_mode),
            "uid": status.st_uid,
            "gid": status.st_gid,
            "owner": self._owner(status.st_uid),
            "group": self._group(status.st_gid),
            "mtime_ns": status.st_mtime_ns,
        }
        with contextlib.suppress(OSError):  # a link to nothing, or a file that has just gone
            if entry["type"] == "symlink":
                entry["link"] = text(os.readlink(path))
                entry["target"] = text(os.path.realpath(path))
                entry["target_type"] = type_of(os.stat(path).st_mode)
            xattrs = {k: v for k, v in read_xattrs(path).items() if k.startswith(b"user.")}
            if xattrs and sum(len(k) + len(v) for k, v in xattrs.items()) <= _MAX_XATTR_BYTES:
                entry["xattrs"] = {text(key): text(value) for key, value in xattrs.items()}
        return entry


def type_of(mode: int) -> str:
    return _TYPES.get(stat.S_IFMT(mode), "device")
