"""A limit on the bytes in a folder, which every process that writes there charges before it writes.

The processes share a small ledger file. It holds the limit, and an upper bound on the use: the last count
plus all that has been charged since. Nobody reports what they free, so the folder is counted again when
the bound reaches the limit. The enclosure's helpers load this file, so it imports nothing of Torpor's.
"""

import contextlib
import errno
import fcntl
import os
import stat
import struct
from collections.abc import Callable, Iterable, Iterator

BLOCK = 4096  # sizes are rounded up to it, and each name takes at least one

_VERSION = 1
# The version, the limit (0 for none), the bound, and the boot in which that holds: a crash may lose charges.
_LEDGER = struct.Struct("<QQQ36s")
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

Statuses = Callable[[], Iterable[os.stat_result]]


class QuotaError(OSError):
    """The ENOSPC of a folder that is at its limit, as opposed to that of a full disk."""


def _rounded(size: int) -> int:
    return max(BLOCK, -(-size // BLOCK) * BLOCK)


def growth(size: int, end: int) -> int:
    """The charge for writing up to `end` in a file of `size` bytes."""
    return max(0, _rounded(end) - _rounded(size))


def _cost(status: os.stat_result) -> int:
    """The bytes that a file counts for. Holes count, since a mapping can fill them without a system call."""
    return max(_rounded(status.st_size), status.st_blocks * 512)


def count(root: str | os.PathLike[str]) -> int:
    """The bytes below a folder. It follows no link."""
    linked: set[int] = set()

    def inside(name: str | os.PathLike[str], parent: int | None) -> int:
        total, folder = 0, os.open(name, _FOLDER, dir_fd=parent)
        try:
            for each in os.listdir(folder):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    status = os.lstat(each, dir_fd=folder)
                    total += BLOCK if status.st_ino in linked else _cost(status)
                    if stat.S_ISDIR(status.st_mode):
                        total += inside(each, folder)
                    elif status.st_nlink > 1:
                        linked.add(status.st_ino)
        finally:
            os.close(folder)
        return total

    try:
        return inside(root, None)
    except RecursionError:
        raise OSError(errno.ELOOP, "its folders are nested too deeply to be counted") from None


@contextlib.contextmanager
def _locked(ledger: int) -> Iterator[None]:
    fcntl.flock(ledger, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(ledger, fcntl.LOCK_UN)


def set_limit(ledger: str | os.PathLike[str], limit: int | None) -> None:
    """Set a ledger's limit, making the ledger if need be. It takes effect at once. Blocks."""
    with open(os.open(ledger, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file, _locked(file.fileno()):
        wanted, found = _LEDGER.pack(_VERSION, limit or 0, 0, b""), file.read()
        if (len(found), found[:16]) != (len(wanted), wanted[:16]):
            os.pwrite(file.fileno(), wanted, 0)
            file.truncate(len(wanted))


def read_limit(ledger: str | os.PathLike[str]) -> int | None:
    """A ledger's limit, or None if it has none. Raises `ValueError` if the ledger is damaged."""
    with open(ledger, "rb") as file:
        found = file.read()
    if len(found) != _LEDGER.size or (fields := _LEDGER.unpack(found))[0] != _VERSION:
        raise ValueError("it is not a ledger")
    return int(fields[1]) or None


class Quota:
    def __init__(self, ledger: str | os.PathLike[str], root: str | os.PathLike[str]) -> None:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            self._boot = file.read(36)
        self._ledger, self._root = os.open(ledger, os.O_RDWR), root

    def close(self) -> None:
        os.close(self._ledger)

    def charge(self, size: int, held: Statuses = tuple, settle: Callable[[], None] = lambda: None) -> None:
        """Reserve `size` more bytes, or raise `QuotaError` if they do not fit. Blocks.

        Before a count, `settle` waits for the writes that have been charged. After it, `held` gives the
        files that are open, since deleted ones still take their space.
        """
        if size <= 0:
            return
        with _locked(self._ledger):
            _, limit, used, boot = _LEDGER.unpack(os.pread(self._ledger, _LEDGER.size, 0))
            if not limit:
                return
            if boot != self._boot or used + size > limit:
                settle()
                used = count(self._root)
                used += sum({each.st_ino: _cost(each) for each in held() if not each.st_nlink}.values())
            fits = used + size <= limit
            os.pwrite(self._ledger, _LEDGER.pack(_VERSION, limit, used + size * fits, self._boot), 0)
        if not fits:
            raise QuotaError(errno.ENOSPC, os.strerror(errno.ENOSPC))
