"""Stalls every program in a guest but the guest agent, in a way that none of them can notice.

A signal or a pause inside the guest would interrupt system calls. Stopping its stubs on the host only
delays its code: a blocked call stays blocked, and no signal arrives.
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

from torpor.runtime.gvisor.stubs import Stubs

# A shell that continues the stopped processes when its input ends, as it also does if the daemon dies.
_RELEASER = 'trap "" TERM HUP INT; read -r _; kill -CONT "$@"'
# While the kernel sets a process up it traces and stops it, and a stray signal would confuse it.
_AT_WORK = re.compile(rb"^State:\s+[RSD].*^PPid:\s+(\d+).*^TracerPid:\s+0$", re.MULTILINE | re.DOTALL)


class Staller:
    def __init__(self, stubs: Stubs) -> None:
        self._stubs = stubs

    async def stall(
        self, kernel: int, marker: int, seconds: float, work: Callable[[], Awaitable[object]]
    ) -> bool:
        """Run `work` with the programs stopped.

        False if one may have run, as when a thread was just starting.
        """
        if not await asyncio.to_thread(self._stubs.find_agent, kernel, marker):
            return False
        workers = await asyncio.to_thread(self._stubs.of_programs, kernel)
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
            return self._stubs.of_programs(kernel).keys() <= stopped
        except TimeoutError:
            return False
        finally:
            assert releaser.stdin is not None
            releaser.stdin.close()
            await asyncio.shield(asyncio.to_thread(releaser.wait))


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
