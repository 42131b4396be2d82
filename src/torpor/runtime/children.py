"""Short-lived host processes.

The event loop's own way to start one copies the daemon's page tables, which costs more than many of
these commands do. `Popen` uses vfork.
"""

from __future__ import annotations

import asyncio
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path


async def readable(descriptor: int) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(descriptor)


async def run(
    argv: Sequence[str | Path], *, timeout: float, stdin: int = subprocess.DEVNULL
) -> tuple[int, str]:
    """The exit code and the end of the output. The command is killed if it takes too long."""
    with open(os.memfd_create("output"), "w+b") as output:
        child = subprocess.Popen(
            argv, stdin=stdin, stdout=output, stderr=output, env={}, cwd="/", start_new_session=True
        )
        pidfd = os.pidfd_open(child.pid)
        try:
            async with asyncio.timeout(timeout):
                await readable(pidfd)
        except TimeoutError:
            return -1, f"no answer in {timeout:.0f} s"
        finally:
            os.close(pidfd)
            child.kill()
            child.wait()
        output.seek(max(0, output.seek(0, os.SEEK_END) - 2000))
        return child.returncode, " ".join(output.read().decode(errors="replace").split())
