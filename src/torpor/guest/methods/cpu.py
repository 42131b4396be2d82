"""How much the guest's programs have computed, and which one most."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from ..agent import agent
from ..spawner_client import spawner
from ..streams import Stream

_last: dict[int, int] = {}  # ticks of each process, with those of the children that it has reaped


def _ticks() -> dict[int, int]:
    found = {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            found[pid] = sum(map(int, fields[13 if pid in (1, spawner.pid) else 11 : 15]))
    return found


def command_of(pid: int) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return " ".join(file.read(4096).replace(b"\0", b" ").decode(errors="replace").split())[:120]
    return ""


@agent.method("cpu")
async def cpu(stream: Stream) -> dict[str, Any]:
    """Report the CPU time used since the last call, leaving out the guest agent's own."""
    now = _ticks()
    spent = max(0, sum(now.values()) - sum(_last.values()))
    gains = {pid: ticks - _last.get(pid, 0) for pid, ticks in now.items() if pid not in (1, spawner.pid)}
    _last.clear()
    _last.update(now)
    pid = max((pid for pid in gains if gains[pid] > 0), key=gains.__getitem__, default=None)
    return {
        "seconds": spent / os.sysconf("SC_CLK_TCK"),
        "pid": pid,
        "command": command_of(pid) if pid else "",
    }
