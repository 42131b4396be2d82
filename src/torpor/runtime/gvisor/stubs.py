"""The host processes in which a guest's code runs, which gVisor calls stubs.

Under its systrap platform they are the kernel's grandchildren, with one parent for each address space.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from torpor.runtime.process_stats import children, comes_to_rest, cpu_seconds, is_running

_LOOKS = 6  # the kernel polls on a timer, so a look often finds it at that


class Stubs:
    def __init__(self) -> None:
        self._agent = 0  # the parent of those that run the guest agent
        self._all: list[int] = []
        self._programs: list[int] = []
        self._spent: float | None = None

    def find_agent(self, kernel: int, marker: int) -> bool:
        """Find the guest agent's stubs, by an address that only it has mapped. Blocks."""
        if not self._agent or not _mapping_size(self._agent, marker):
            sizes = ((_mapping_size(pid, marker), pid) for pid in children(kernel))
            self._agent = min((pair for pair in sizes if pair[0]), default=(0, 0))[1]
            self._spent = None
        return bool(self._agent)

    def of_programs(self, kernel: int) -> dict[int, int]:
        """The parent of each stub that runs a program's code."""
        return {
            pid: parent for parent in children(kernel) if parent != self._agent for pid in children(parent)
        }

    def activity(self, kernel: int) -> float | None:
        """The CPU time of the programs' stubs. None if a stub or the kernel has something to do."""
        if any(map(is_running, self._all)) or not comes_to_rest(kernel, _LOOKS):
            return None
        if (spent := _total(self._programs)) != self._spent:  # only a program that runs can start another
            self._programs = list(self.of_programs(kernel))
            self._all = [*self._programs, *(children(self._agent) if self._agent else ())]
            self._spent = spent = _total(self._programs)
        return None if any(map(is_running, self._all)) else spent


def _total(pids: Iterable[int]) -> float:
    return sum(cpu_seconds(pid) or 0 for pid in pids)


def _mapping_size(pid: int, address: int) -> int:
    """The length of the process's mapping at this address, or 0."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as lines:
        for line in lines:
            start, end = (int(each, 16) for each in line.partition(b" ")[0].split(b"-"))
            if end > address:
                return end - start if start <= address else 0
    return 0
