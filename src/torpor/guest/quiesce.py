"""Stops every other process for a moment, so that a copy of the files is consistent."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import AsyncIterator, Iterator

from .spawner_client import program_pids

_TIMEOUT = 10.0  # seconds; a process that is stuck in the kernel for longer is not changing files

files_lock = asyncio.Lock()  # held while the guest agent itself changes more than one path


def _processes() -> dict[int, tuple[int, bool]]:
    """The parent of each other living process, and whether it is stopped."""
    found = {}
    for pid in program_pids():
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            state, parent, _ = file.read().rpartition(b")")[2].split(None, 2)
            if state not in b"ZX" or len(os.listdir(f"/proc/{pid}/task")) > 1:
                found[pid] = (int(parent), state in b"TtZ")
    return found


def send_as_init(pid: int, number: int) -> None:
    if os.getpid() != 1:
        raise RuntimeError("only a sandbox's first process may signal all the others")
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def _until_timeout(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield


async def kill_all() -> None:
    for _ in _until_timeout(_TIMEOUT):
        send_as_init(-1, signal.SIGKILL)
        if not _processes():
            return
        await asyncio.sleep(0.002)


@contextlib.asynccontextmanager
async def quiesced() -> AsyncIterator[None]:
    """Stop all programs inside the block. Parents stop first and continue last, so no shell sees a stop."""
    stopped: dict[int, float] = {}
    async with files_lock:
        try:
            for _ in _until_timeout(_TIMEOUT):
                running = {
                    pid: parent for pid, (parent, is_stopped) in _processes().items() if not is_stopped
                }
                if not running:
                    break
                now = time.monotonic()
                for pid, parent in running.items():
                    # A parent in vfork cannot stop before its child has moved on.
                    if parent not in running or now - stopped.get(parent, now) > 0.5:
                        stopped.setdefault(pid, now)
                        send_as_init(pid, signal.SIGSTOP)
                if all(now - stopped.get(pid, now) > 1 for pid in running):
                    break
                await asyncio.sleep(0.001)
            yield
        finally:
            for pid in reversed(stopped):
                send_as_init(pid, signal.SIGCONT)
