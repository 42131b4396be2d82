"""Owners for files on volumes, in a user namespace that has only one uid.

There the kernel refuses every chown, and so a guest's ordinary user could not even create a file. The
`supervisor` hands the runtime's `CALLS` to this module, which keeps the owner in an extended
attribute instead. The launcher loads this file, so it imports nothing of Torpor's.
"""

import ctypes
import os
import struct
from collections.abc import Sequence

CALLS = ("fchownat", "fstat", "statx", "fremovexattr")

_ATTRIBUTE = "user.torpor.owner"
# The size of `struct stat`, and the offset of its st_uid.
_STAT_SIZE, _STAT_UID = {"x86_64": (144, 28), "aarch64": (128, 24)}[os.uname().machine]
_STATX, _STATX_SIZE, _STATX_UID = {"x86_64": 332, "aarch64": 291}[os.uname().machine], 256, 20
_CWD, _EMPTY_PATH, _UNCHANGED = -100, 0x1000, 0xFFFFFFFF

_libc = ctypes.CDLL(None, use_errno=True)


def needed() -> bool:
    with open("/proc/self/uid_map") as file:
        return sum(int(line.split()[2]) for line in file) == 1


def handle(thread: int, call: str, arguments: Sequence[int]) -> bool:
    descriptor, _, second, third, fourth, _ = arguments
    path = f"/proc/{thread}/fd/{descriptor & 0xFFFFFFFF}"
    if call in ("fstat", "statx"):
        return (owner := _owner(path)) is not None and answer_stat(thread, call, arguments, owner)
    if call == "fremovexattr":
        return names_the_owner(thread, arguments)
    return bool(fourth & _EMPTY_PATH) and _chown(path, second & _UNCHANGED, third & _UNCHANGED)


def names_the_owner(thread: int, arguments: Sequence[int]) -> bool:
    """Whether a call on an extended attribute is for the owner's.

    Such a call succeeds and does nothing. Otherwise a guest's user could give root a setuid program.
    """
    with open(f"/proc/{thread}/mem", "rb", 0) as memory:
        return os.pread(memory.fileno(), len(_ATTRIBUTE) + 1, arguments[1]) == f"{_ATTRIBUTE}\0".encode()


def _owner(path: str) -> tuple[int, int] | None:
    try:
        uid, gid = map(int, os.getxattr(path, _ATTRIBUTE).split(b":"))
    except (OSError, ValueError):
        return None
    return uid & _UNCHANGED, gid & _UNCHANGED


def stored(path: str) -> tuple[int, int]:
    return _owner(path) or (0, 0)


def store(path: str, uid: int, gid: int) -> None:
    os.setxattr(path, _ATTRIBUTE, f"{uid}:{gid}".encode())


def answer_stat(thread: int, call: str, arguments: Sequence[int], owner: tuple[int, int]) -> bool:
    """Do a thread's `fstat` or `statx`, but give the file this owner. False leaves the call to the kernel."""
    descriptor, first, flags, mask, fourth, _ = arguments
    path = f"/proc/{thread}/fd/{descriptor & 0xFFFFFFFF}".encode()
    if call == "fstat":
        address, size, offset = first, _STAT_SIZE, _STAT_UID
        failed = _libc.stat(path, status := ctypes.create_string_buffer(size))
    else:
        address, size, offset = fourth, _STATX_SIZE, _STATX_UID
        status = ctypes.create_string_buffer(size)
        failed = not flags & _EMPTY_PATH or _libc.syscall(_STATX, _CWD, path, 0, ctypes.c_uint(mask), status)
    if failed:
        return False
    struct.pack_into("II", status, offset, *owner)
    here, there = (struct.pack("PN", each, size) for each in (ctypes.addressof(status), address))
    one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return bool(_libc.process_vm_writev(thread, here, one, there, one, none) == size)


def _chown(path: str, uid: int, gid: int) -> bool:
    if "/.torpor/volumes/" not in os.readlink(path):
        return False
    if os.path.isfile(path) or os.path.isdir(path):  # a symbolic link cannot have the attribute
        old_uid, old_gid = stored(path)
        store(path, old_uid if uid == _UNCHANGED else uid, old_gid if gid == _UNCHANGED else gid)
    return True
