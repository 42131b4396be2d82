"""Stalls every program in a guest but the guest agent, in a way that none of them can notice.

A signal or a pause inside the guest would interrupt system calls. But under gVisor's systrap platform a
guest's code runs in host processes, the kernel's grandchildren, with one parent for each address space.
Stopping those on the host only delays the code: a blocked call stays blocked, and no signal arrives.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Awaitable, Callable
from pathlib import Path

# A shell that continues the stopped processes when its input ends, as it also does if the daemon dies.
_RELEASER = 'trap "" TERM HUP INT; read -r _; kill -CONT "$@"'
# While the kernel sets a process up it traces and stops it, and a stray signal would confuse it.
_AT_WORK = re.compile(rb"^State:\s+[RSD].*^PPid:\s+(\d+).*^TracerPid:\s+0$", re.MULTILINE | re.DOTALL)


class Staller:
    def __init__(self) -> None:
        self._agent = 0  # the parent of the processes that run the guest agent

    async def stall(
        self, kernel: int, marker: int, seconds: float, work: Callable[[], Awaitable[object]]
    ) -> bool:
        """Run `work` with the programs stopped.

        False if one may have run, as when a thread was just starting.
        """
        if not await asyncio.to_thread(self._find_agent, kernel, marker):
            return False
        workers = await asyncio.to_thread(self._workers, kernel)
        releaser = subprocess.Popen(
            ["/bin/sh", "-c", _RELEASER, "torpor-releaser", *map(str, workers)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={},
            cwd="/",
            start_new_session=True,
        )
        try:
            stopped = {pid for pid, parent in workers.items() if _stop(pid, parent)}
            await asyncio.wait_for(work(), seconds)
            return self._workers(kernel).keys() <= stopped
        except TimeoutError:
            return False
        finally:
            assert releaser.stdin is not None
            releaser.stdin.close()
            await asyncio.shield(asyncio.to_thread(releaser.wait))

    def _find_agent(self, kernel: int, marker: int) -> bool:
        if not self._agent or not _mapping_size(self._agent, marker):
            sizes = ((_mapping_size(pid, marker), pid) for pid in _children(kernel))
            self._agent = min((pair for pair in sizes if pair[0]), default=(0, 0))[1]
        return bool(self._agent)

    def _workers(self, kernel: int) -> dict[int, int]:
        """The parent of each process that runs a program's code."""
        return {
            pid: parent for parent in _children(kernel) if parent != self._agent for pid in _children(parent)
        }


def _children(pid: int) -> list[int]:
    found: list[int] = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, path.read_bytes().split())
    return found


def _mapping_size(pid: int, address: int) -> int:
    """The length of the process's mapping at this address, or 0."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as lines:
        for line in lines:
            start, end = (int(each, 16) for each in line.partition(b" ")[0].split(b"-"))
            if end > address:
                return end - start if start <= address else 0
    return 0


def _stop(pid: int, parent: int) -> bool:
    with contextlib.suppress(OSError):
        process = os.pidfd_open(pid)  # first, so that the id cannot go to another after the check
        try:
            if (found := _AT_WORK.search(Path(f"/proc/{pid}/status").read_bytes())) and int(
                found[1]
            ) == parent:
                signal.pidfd_send_signal(process, signal.SIGSTOP)
                return True
        finally:
            os.close(process)
    return False
