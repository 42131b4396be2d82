"""Limits in a guest with its own Linux kernel, which enforces them. The guest agent reports its kills."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from typing import Any

from .. import kills
from ..agent import agent
from ..spawner_client import spawner
from ..streams import CallError

_OWN_GROUP = "/sys/fs/cgroup/main"  # made by `VmInit`
_KILLED = re.compile(rb"Killed process \d+ \((.*)\) total-vm:\d+kB, anon-rss:(\d+)kB")


def is_linux() -> bool:
    return os.path.isdir(_OWN_GROUP)


@agent.on_boot
async def watch_kills() -> None:
    if is_linux():
        spawner.protect_from_oom_killer()
        messages = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(messages, 0, os.SEEK_END)
        asyncio.get_running_loop().add_reader(messages, _read, messages)


def _read(messages: int) -> None:
    with contextlib.suppress(OSError):  # there are no more, or some were overwritten
        while True:
            if found := _KILLED.search(os.read(messages, 8192)):
                program, size = found[1].decode(errors="replace"), int(found[2]) << 10
                kills.note_memory(None, program, size)  # the kernel's pid is of another namespace
                agent.background(_report({"command": program, "bytes": size}))


async def _report(victim: dict[str, Any]) -> None:
    with contextlib.suppress(CallError), agent.open("out_of_memory", victim) as stream:
        await stream.result()


@agent.on_config
def limit_memory(former: dict[str, Any]) -> None:
    """Apply `memory_mb` as a cgroup limit, since the machine keeps the size that it booted with."""
    memory_mb = agent.config.get("memory_mb")
    if memory_mb and memory_mb != former.get("memory_mb") and is_linux():
        with open("/sys/fs/cgroup/memory.max", "w") as file:
            file.write(f"{memory_mb}M")
