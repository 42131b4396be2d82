"""A process that intercepts gVisor's writes to volumes, to enforce their size limits and keep files' owners.

gVisor writes a volume's files with the host's own system calls. Each call that can take space is charged to
the volume's `quota` first, and fails with ENOSPC if it does not fit. The supervisor lives in the enclosure,
so this holds while no daemon runs. The launcher loads this file, so it imports nothing of Torpor's.
"""

import contextlib
import errno
import json
import os
import stat
import struct
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

QUOTAS = "quotas.json"  # in the instance's folder: by name, the ledger and folder of each writable mount
COPIES = ""  # the name there for a fork's private copies, which are all that it can write on other volumes

_VOLUMES = "/.torpor/volumes/"
_WRITES = ("pwrite64", "pwritev", "pwritev2", "ftruncate", "fallocate")
# Those that make a name, by the position of their folder. A rename is free, but must not confuse a count.
_NAMES = {"openat": 0, "mkdirat": 0, "mknodat": 0, "symlinkat": 1, "linkat": 2, "renameat": 2, "renameat2": 2}
# gVisor's kernel inherits the files behind the guest's own disks among these descriptors, so writes to them
# are not checked. No file of a volume can get one: runsc's two processes have taken them all before the guest
# runs, and none is given out again, even if the guest makes gVisor close it.
_INHERITED = range(3, 16)
# Those that set a file's mode, by its position.
_MODES = {"openat": 3, "mknodat": 2, "fchmod": 1, "fchmodat": 2, "fchmodat2": 2}
_PUNCH_HOLE, _MAX_VECTORS, _EMPTY_PATH = 2, 1024, 0x1000
_WRITE_SECONDS, _NAME_SECONDS = 60, 0.05  # how long a count waits for a call that is under way


def _volume_of(path: str) -> str | None:
    """The volume of the file that a /proc link names, or None.

    A path that is too long to read raises, so that a guest cannot hide a file there.
    """
    try:
        _, found, rest = os.readlink(path).partition(_VOLUMES)
    except FileNotFoundError:
        return None
    return rest.partition("/")[0] if found else None


def _end_of(thread: int, call: str, arguments: Sequence[int]) -> int:
    """The offset up to which a call writes."""
    _, first, second, third, *_ = arguments
    if call == "ftruncate":
        return first
    if call == "fallocate":
        return second + third
    if call == "pwrite64":
        return third + second
    with open(f"/proc/{thread}/mem", "rb", 0) as memory:
        vectors = os.pread(memory.fileno(), 16 * min(second, _MAX_VECTORS), first)
    return third + sum(int(length) for _, length in struct.iter_unpack("PN", vectors))


def _is_working(thread: int) -> bool:
    with open(f"/proc/{thread}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] in (b"R", b"D")


def _open_files(volume: str) -> Iterator[os.stat_result]:
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    if _volume_of(path := f"/proc/{pid}/fd/{number}") == volume:
                        yield os.stat(path)


class WriteGuard:
    """Charges each intercepted call to its volume's quota."""

    def __init__(self) -> None:
        self._quota: Any = __import__("quota")
        self._quotas: dict[str, Any] = {}
        self._granted: dict[int, tuple[str, int]] = {}  # by thread: the file, and the size that it will have

    def open(self) -> None:
        with open(QUOTAS) as file:
            found = json.load(file).items()
        self._quotas = {name: ledger and self._quota.Quota(ledger, root) for name, (ledger, root) in found}

    def handle(self, thread: int, call: str, arguments: Sequence[int]) -> bool:
        self._granted.pop(thread, None)
        path = f"/proc/{thread}/fd/{arguments[_NAMES.get(call, 0)] & 0xFFFFFFFF}"
        if (volume := _volume_of(path)) is None:
            return False
        if (quota := self._quotas.get(volume, self._quotas[COPIES])) is None:  # a share has no limit
            return False
        end = 0
        if call in _WRITES:
            size = self._quota.growth(os.stat(path).st_size, end := _end_of(thread, call, arguments))
        elif call == "fsetxattr":
            size = self._quota.BLOCK + arguments[3]
        else:
            size = 0 if call.startswith("rename") else self._quota.BLOCK
        quota.charge(size, lambda: _open_files(volume), self._settle)
        if size or call not in _WRITES:
            self._granted[thread] = path, end
        return False

    def _settle(self) -> None:
        """Wait until what has been granted shows in the folder. Nothing more is granted meanwhile."""
        began = time.monotonic()
        while self._granted:
            thread, (path, end) = self._granted.popitem()
            deadline = began + (_WRITE_SECONDS if end else _NAME_SECONDS)
            with contextlib.suppress(OSError):
                while not 0 < end <= os.stat(path).st_size and _is_working(thread):
                    if time.monotonic() > deadline:
                        break
                    time.sleep(0.001)


class ShareGuard:
    """Applies the rules of `shares`, and hands every other call on."""

    CALLS = (*_MODES, "fstat", "statx", "fchownat", "fsetxattr", "fremovexattr")

    def __init__(self, others: Mapping[str, Callable[[int, str, Sequence[int]], bool]]) -> None:
        self._shares: Any = __import__("shares")
        self._stat: Callable[..., bool] = __import__("owners").answer_stat
        self._others = others

    def open(self) -> None:
        self._owners = self._shares.Owners(".")

    def handle(self, thread: int, call: str, arguments: Sequence[int]) -> bool:
        path = f"/proc/{thread}/fd/{arguments[0] & 0xFFFFFFFF}"
        name = (_volume_of(path) or "").removesuffix(" (deleted)")
        if name in self._owners:
            if call in ("fstat", "statx"):
                return self._stat(thread, call, arguments, self._owners.of(name))
            if call == "fchownat":  # gVisor names a link or a socket through its folder
                if arguments[4] & _EMPTY_PATH and "/" not in os.readlink(path).partition(_VOLUMES)[2]:
                    self._owners.change(name, *arguments[2:4])
                return True
            if call not in _MODES:  # an extended attribute can give a program capabilities
                raise OSError(errno.EOPNOTSUPP, "")
            if call != "fchmod" or not stat.S_ISDIR(os.stat(path).st_mode):
                self._shares.refuse_special_bits(arguments[_MODES[call]])
        return call in self._others and self._others[call](thread, call, arguments)


def start() -> None:
    """Supervise this process and all that it starts from now on."""
    owners, seccomp, writes = __import__("owners"), __import__("seccomp"), WriteGuard()
    handlers = dict.fromkeys((*_WRITES, *_NAMES, "fsetxattr"), writes.handle)
    if owners.needed():
        handlers |= dict.fromkeys(owners.CALLS, owners.handle)
        handlers["fsetxattr"] = lambda thread, call, arguments: bool(
            owners.names_the_owner(thread, arguments) or writes.handle(thread, call, arguments)
        )
    guards: list[WriteGuard | ShareGuard] = [writes]
    if __import__("shares").names("."):
        guards.append(shared := ShareGuard(dict(handlers)))
        handlers |= dict.fromkeys(shared.CALLS, shared.handle)
    inherited = _INHERITED if seccomp.can_reserve() else range(0)
    exempt = {call: [seccomp.within(0, inherited)] for call in _WRITES}
    exempt["pwritev2"].append(seccomp.minus_one(3))  # no offset: a stream, such as the channel
    exempt["fallocate"].append(seccomp.flag(1, _PUNCH_HOLE, on=True))  # how the guest's memory is freed
    exempt["openat"] = [seccomp.flag(2, os.O_CREAT, on=False)]
    seccomp.supervise(handlers, lambda: [guard.open() for guard in guards], exempt, inherited)
