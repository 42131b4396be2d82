"""What idle sleep must know of a guest: its unfinished jobs, and the commands under `torpor awake`."""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from typing import Any

from .. import spawning
from ..agent import Caller, agent
from ..streams import CallError, Stream
from .processes import table

_SHELLS = {b"sh", b"bash", b"dash", b"ash", b"zsh", b"fish", b"ksh"}
_LISTEN = "0A"
_MAX_AWAKE = 1024

_awake: dict[int, tuple[bytes, str]] = {}  # by pid: a mark of that very process, and its command


class _Progress:
    state: object = None
    at = 0.0


def _read(pid: int, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read(4096)
    return b""


def _identity(pid: int) -> bytes:
    """When a living process began, where the kernel tells that. Empty once it has ended."""
    fields = _read(pid, "stat").rpartition(b") ")[2].split()
    return fields[19] if fields and fields[0] != b"Z" else b""


def _forget_ended() -> None:
    for pid in [pid for pid, (identity, _) in _awake.items() if _identity(pid) != identity]:
        del _awake[pid]


@agent.local_method("awake")
async def stay_awake(params: dict[str, Any], caller: Caller) -> dict[str, Any]:
    _forget_ended()
    if len(_awake) >= _MAX_AWAKE or not (identity := _identity(int(params["pid"]))):
        raise CallError(
            "too_many_awake", f"{_MAX_AWAKE} commands keep the sandbox awake already", "LimitError"
        )
    _awake[int(params["pid"])] = identity, str(params["command"])[:120]
    return {}


def _jobs() -> list[list[int]]:
    """The processes of each command that has not finished, leaving out services, daemons and idle shells."""
    sessions = defaultdict[int, list[int]](list)
    for one in spawning.list_processes():
        sessions[one.session].append(one.pid)
    started = (sessions[process.pid] for process in table.values() if process.is_job)
    return [pids for pids in started if not all(_read(pid, "comm").strip() in _SHELLS for pid in pids)]


def _listening() -> set[str]:
    sockets = set()
    for name in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{name}") as lines:
            sockets |= {f"socket:[{row[9]}]" for row in map(str.split, lines) if row[3] == _LISTEN}
    return sockets


def _holds_any(pid: int, sockets: set[str]) -> bool:
    with contextlib.suppress(OSError):
        return any(os.readlink(link) in sockets for link in os.scandir(f"/proc/{pid}/fd"))
    return False


def _written(pid: int) -> bytes:
    return _read(pid, "io").partition(b"wchar:")[2].partition(b"\n")[0]


@agent.method("jobs")
async def jobs(stream: Stream) -> dict[str, Any]:
    """Report the commands that must stay awake, and for how long no unfinished job has made progress.

    Progress is a write, or a process that starts or ends. A server's does not count: it never ends.
    """
    _forget_ended()
    if _awake:
        return {"awake": next(iter(_awake.values()))[1]}
    if not (found := _jobs()):
        return {}
    sockets = _listening()
    state = [
        min(pids) if any(_holds_any(pid, sockets) for pid in pids) else [(pid, _written(pid)) for pid in pids]
        for pids in found
    ]
    if state != _Progress.state:
        _Progress.state, _Progress.at = state, time.time()
        return {"quiet_seconds": 0}
    return {"quiet_seconds": max(0.001, time.time() - _Progress.at)}
