"""A copy of the image's C library, as an overlay layer of its own just above the image.

gVisor before release 20240930 maps a page of an EROFS image without the right to execute, if it is first
reached by an instruction that begins on the page before. The program then dies of SIGSEGV. That happens in a
forked child, beside the pages whose system calls gVisor has patched, and those are the C library's. With
Debian 12's, it breaks `git push` over HTTP. Pages of a tmpfs are mapped as they should be.
"""

from __future__ import annotations

import glob
import os

_FOLDERS = ("/lib", "/lib64", "/lib/*-linux-*", "/usr/lib", "/usr/lib64", "/usr/lib/*-linux-*")
_NAMES = ("libc.so.6", "ld-musl-*.so.1")
_MAX_BYTES = 32 << 20


def make(top: str) -> bool:
    """Fill the new folder `top`, while the image is the root. False if the image has no C library."""
    found = {os.path.realpath(p) for f in _FOLDERS for name in _NAMES for p in glob.glob(f"{f}/{name}")}
    files = [path for path in found if os.path.isfile(path) and os.path.getsize(path) <= _MAX_BYTES]
    folders = {path[: at + 1] for path in files for at, letter in enumerate(path) if letter == "/"}
    for path in files:
        os.makedirs(top + os.path.dirname(path), exist_ok=True)
        with open(path, "rb") as source, open(top + path, "wb") as target:
            target.write(source.read())
    for path in (*files, *folders):  # the overlay shows the attributes of its topmost layer
        status, copy = os.stat(path), top + path
        os.chown(copy, status.st_uid, status.st_gid)
        os.chmod(copy, status.st_mode)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    return bool(files)
