"""The CPU time and memory of host processes, cheap enough to read many times a second."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

_BUSY_SECONDS = 0.0005
_IDLE_SHARE = 0.025  # of a CPU: gVisor's own timers take over half of this in a guest that does nothing
_STALE_SECONDS = 3.0
_RUNNING = (b"R", b"D")
_BETWEEN_LOOKS = 0.00005  # which leaves this CPU to the threads that are waited for


def cpu_seconds(pid: int) -> float | None:
    try:
        return time.clock_gettime(~pid << 3 | 2)  # the id that clock_getcpuclockid would give
    except OSError:
        return None


def is_running(pid: int) -> bool:
    """Whether a process runs, or waits for a CPU or the disk."""
    return _state_of(pid) in _RUNNING


def is_stopped(pid: int) -> bool:
    return _state_of(pid) == b"T"


def comes_to_rest(pid: int, looks: int) -> bool:
    """Whether one of a few quick looks finds all of a process's threads asleep at the same moment."""
    with contextlib.ExitStack() as stack:
        threads, stats = os.listdir(f"/proc/{pid}/task"), []
        for thread in threads:
            stats.append(os.open(f"/proc/{pid}/task/{thread}/stat", os.O_RDONLY))
            stack.callback(os.close, stats[-1])
        for _ in range(looks):
            before = cpu_seconds(pid)  # if it changes, a thread may have woken one that was looked at
            if not any(_state(each) in _RUNNING for each in stats) and cpu_seconds(pid) == before:
                return os.listdir(f"/proc/{pid}/task") == threads
            time.sleep(_BETWEEN_LOOKS)
    return False


def _state_of(pid: int) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return _state(file.fileno())
    return b""


def _state(stat: int) -> bytes:
    return os.pread(stat, 256, 0).rpartition(b")")[2][1:2]


def children(pid: int) -> list[int]:
    found: list[int] = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, path.read_bytes().split())
    return found


def private_bytes(pid: int) -> int:
    with open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read(256).split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGESIZE")


class CpuCounter:
    """Adds up the CPU time of a changing tree of processes, including those that have ended."""

    def __init__(self, processes: Callable[[], list[int]]) -> None:
        self._processes = processes
        self._seen: dict[int, float] = {}
        self._ended = self._listed_at = self._worked = self._read_at = 0.0

    @property
    def count(self) -> int:
        return len(self._seen)

    def read(self, parent: int) -> float:
        """The CPU seconds so far.

        Listing the tree is the costly part, so that is done only when `parent` has been busy or the list is
        stale.
        """
        worked, moment = cpu_seconds(parent) or 0, time.monotonic()
        busy = abs(worked - self._worked) > _BUSY_SECONDS + _IDLE_SHARE * (moment - self._read_at)
        self._worked, self._read_at, pids = worked, moment, list(self._seen)
        if not pids or busy or moment > self._listed_at + _STALE_SECONDS:
            pids, self._listed_at = list({*pids, *self._processes()}), moment
        for pid in pids:
            now = cpu_seconds(pid)
            if now is None or now < self._seen.get(pid, 0):
                self._ended += self._seen.pop(pid, 0)
            else:
                self._seen[pid] = now
        return self._ended + sum(self._seen.values())
