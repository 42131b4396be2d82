"""Shares: the mounts that are a person's own folder or file, and not a volume.

On the host, what a guest makes there belongs to the share's owner, and is never setuid or setgid. To the
guest, all of a share has one owner, which a chown of its top folder sets. The enclosure's helpers load this
file, so it imports nothing of Torpor's.
"""

import contextlib
import ctypes
import errno
import os
import stat
import struct
from collections.abc import Iterator

PREFIX = ".mount-"  # of a share's name, which no volume can have
FILE = ".torpor-file"  # a share of one file is a folder with only this in it
UNAVAILABLE = "the host's folder cannot be mounted"

_OWNER_FILE = "owner"  # and the share's name: in an instance's folder, and in a checkpoint
_OWNER = struct.Struct("<II")
_UNCHANGED = 0xFFFFFFFF
_BIND, _REMOUNT, _READ_ONLY, _NOSUID, _NODEV, _NOEXEC = 4096, 32, 1, 2, 4, 8


def is_share(name: str) -> bool:
    return name.startswith(PREFIX)


def refuse_special_bits(mode: int) -> None:
    """Refuse a file's mode with which a user of the host could run the guest's code as another."""
    if mode & (stat.S_ISUID | stat.S_ISGID):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))


@contextlib.contextmanager
def opened(source: str) -> Iterator[str]:
    """A path that stays on `source`. It raises if a link leads there, since a guest may have made that."""
    descriptor = os.open(source, os.O_PATH)
    try:
        if os.readlink(pinned := f"/proc/self/fd/{descriptor}") != source:
            raise OSError(errno.ELOOP, "a symbolic link has taken its place")
        yield pinned
    finally:
        os.close(descriptor)


def bind(source: str, target: str, writable: bool) -> None:
    """Mount `source` at `target`, with its owners as they are, and with no devices."""
    libc = ctypes.CDLL(None, use_errno=True)
    kept = os.statvfs(source).f_flag & (_READ_ONLY | _NOEXEC)  # a user namespace may not drop them
    for flags in (_BIND, _BIND | _REMOUNT | _NOSUID | _NODEV | kept | (0 if writable else _READ_ONLY)):
        if libc.mount(os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(flags), None):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def add_owner(instance: str | os.PathLike[str], name: str) -> None:
    with open(f"{instance}/{_OWNER_FILE}{name}", "wb") as file:
        file.write(_OWNER.pack(0, 0))


def names(instance: str | os.PathLike[str]) -> list[str]:
    """The names of an instance's shares."""
    return [each.removeprefix(_OWNER_FILE) for each in os.listdir(instance) if each.startswith(_OWNER_FILE)]


def copy_owners(source: str | os.PathLike[str], target: str | os.PathLike[str], *, saving: bool) -> None:
    """Copy the owners of an instance's shares to a checkpoint, or back from one that has them."""
    for name in names(source if saving else target):
        if os.path.exists(path := f"{source}/{_OWNER_FILE}{name}"):
            mode = "wb" if saving else "r+b"  # a helper has the instance's file open
            with open(path, "rb") as former, open(f"{target}/{_OWNER_FILE}{name}", mode) as file:
                file.write(former.read(_OWNER.size))


class Owners(dict[str, int]):
    """Who owns each of an instance's shares, as its guest sees it. The values are descriptors."""

    def __init__(self, instance: str) -> None:
        super().__init__({n: os.open(f"{instance}/{_OWNER_FILE}{n}", os.O_RDWR) for n in names(instance)})

    def of(self, name: str) -> tuple[int, int]:
        uid, gid = _OWNER.unpack(os.pread(self[name], _OWNER.size, 0))
        return uid, gid

    def change(self, name: str, uid: int, gid: int) -> None:
        """As in chown, an id of -1 stays as it is."""
        given = uid & _UNCHANGED, gid & _UNCHANGED
        owner = (old if new == _UNCHANGED else new for old, new in zip(self.of(name), given, strict=True))
        os.pwrite(self[name], _OWNER.pack(*owner), 0)
