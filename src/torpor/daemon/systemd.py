"""Asking systemd why the daemon is being stopped. Where it gives no answer, the answer is no."""

from __future__ import annotations

import asyncio
import contextlib
import subprocess
from pathlib import Path

from torpor.daemon import unit

_BOOTED = Path("/run/systemd/system")
_ANSWER_SECONDS = 3


async def host_is_stopping() -> bool:
    return _BOOTED.is_dir() and await _systemctl("is-system-running") == ["stopping"]


async def service_is_restarting() -> bool:
    """Whether this process is the user service, and a restart of it is under way."""
    if not _BOOTED.is_dir() or f"/{unit.NAME}" not in Path("/proc/self/cgroup").read_text():
        return False
    return "restart" in await _systemctl("--user", "--no-legend", "list-jobs", unit.NAME)


async def _systemctl(*arguments: str) -> list[str]:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = ["systemctl", *arguments]
        done = await asyncio.to_thread(
            subprocess.run, command, capture_output=True, text=True, timeout=_ANSWER_SECONDS
        )
        return done.stdout.split()
    return []
