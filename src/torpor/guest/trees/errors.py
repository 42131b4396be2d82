"""Turns OS errors into Torpor's, in the same words inside a sandbox and on the caller's machine."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

from ..streams import CallError
from . import host_disk

_MEANINGS = {
    errno.EISDIR: ("is_a_folder", "InvalidError", "is a folder, where a file was meant"),
    errno.ENOTDIR: ("not_a_folder", "InvalidError", "is not a folder, or lies below something that is not"),
    errno.ENXIO: (
        "not_a_file",
        "InvalidError",
        "is a FIFO, socket or device; use a command to read or write it",
    ),
    errno.EEXIST: ("file_exists", "ConflictError", "exists already"),
    errno.ENOTEMPTY: ("folder_not_empty", "ConflictError", "is a folder that is not empty"),
    errno.EBUSY: ("path_busy", "ConflictError", "is or holds a mount point, such as a volume"),
    errno.ENOSPC: ("disk_full", "LimitError", "does not fit: its disk or volume is full; remove some files"),
    errno.EDQUOT: ("disk_full", "LimitError", "does not fit: the quota is used up; remove some files"),
    errno.EROFS: ("read_only", "ForbiddenError", "is read-only"),
    errno.EACCES: ("permission_denied", "ForbiddenError", "may not be used that way: permission denied"),
    errno.EPERM: ("permission_denied", "ForbiddenError", "may not be used that way: not permitted"),
    errno.ELOOP: ("bad_path", "InvalidError", "leads through a loop of symbolic links"),
    errno.ENAMETOOLONG: ("bad_path", "InvalidError", "is too long: a name has 255 bytes and a path 4095"),
}


@contextlib.contextmanager
def explained(path: bytes, missing: str = "file", where: str = "") -> Iterator[None]:
    """Turn an OSError into a CallError. `missing` says whether `path` was meant to be a file or a folder."""
    try:
        yield
    except OSError as error:
        named = error.filename2 or error.filename
        if isinstance(named, bytes) and named.startswith(b"/") and b"/.torpor-" not in named:
            path = named
        subject = f"{where}{path[:1000].decode(errors='replace')!r}"
        if error.errno == errno.ENOENT:
            raise CallError(
                f"{missing}_not_found", f"there is no {missing} {subject}", "NotFoundError"
            ) from error
        if error.errno == errno.ENOSPC:
            host_disk.require_space()
        other = ("file_error", "ConflictError", f"cannot be used: {os.strerror(error.errno or errno.EIO)}")
        code, kind, meaning = _MEANINGS.get(error.errno or 0, other)
        raise CallError(code, f"{subject} {meaning}", kind) from error
