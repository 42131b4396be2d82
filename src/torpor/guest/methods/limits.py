"""Enforces memory and process limits that gVisor does not, when the daemon asks."""

from __future__ import annotations

import collections
import contextlib
import os
import signal
from typing import Any

from .. import kills, spawning
from ..agent import agent
from ..spawner_client import program_pids
from ..streams import Stream
from ..system import mount

_SHM = "/dev/shm"
_SPARE_PROCESSES = 32  # so that root can still work when a user has reached the cap

_dying: set[int] = set()


@agent.on_config
def size_shared_memory(former: dict[str, Any]) -> None:
    """Size /dev/shm to half of the memory, as on Linux. gVisor cannot resize it, so it must be empty."""
    if (memory_mb := agent.config.get("memory_mb")) and memory_mb != former.get("memory_mb"):
        status = os.statvfs(_SHM)
        if status.f_blocks * status.f_frsize != memory_mb << 19 and not os.listdir(_SHM):
            mount("shm", _SHM, "tmpfs", options=f"mode=1777,size={memory_mb << 9}k")


def _read(pid: int | str, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read(256)
    return b""


def _describe(pid: int) -> dict[str, Any]:
    return {"pid": pid, "command": _read(pid, "comm").decode(errors="replace").strip()}


def _resident(pid: int) -> int:
    return int((_read(pid, "statm").split() or [b"0", b"0"])[1]) * os.sysconf("SC_PAGESIZE")


@agent.method("limits.kill_largest")
async def kill_largest(stream: Stream) -> dict[str, Any]:
    """Kill the largest process, unless all processes and /dev/shm hold less than `unless_under` bytes."""
    _dying.intersection_update(others := program_pids())
    sizes = {pid: _resident(pid) for pid in others if pid not in _dying}
    shm = os.statvfs(_SHM)
    held = sum(sizes.values()) + _resident(1) + (shm.f_blocks - shm.f_bfree) * shm.f_frsize
    pid = max(sizes, key=sizes.__getitem__, default=0)
    if not sizes.get(pid) or held < stream.params.get("unless_under", 0):
        return {}
    victim = _describe(pid) | {"bytes": sizes[pid]}
    _dying.add(pid)
    if found := spawning.stat_of(pid):
        kills.note_memory(found.mark, str(victim["command"]), sizes[pid])
    spawning.send_signal(pid, signal.SIGKILL)
    return victim


@agent.method("limits.cap_processes")
async def cap_processes(stream: Stream) -> dict[str, Any]:
    """Past the cap, kill the command with the most processes. RLIMIT_NPROC does not limit root."""
    allowed = agent.config["max_processes"] + _SPARE_PROCESSES
    if len(program_pids()) <= allowed or len(everyone := list(spawning.list_processes())) <= allowed:
        return {}
    mark, count = collections.Counter(one.mark for one in everyone).most_common(1)[0]
    victim = _describe(min(one.pid for one in everyone if one.mark == mark)) | {"processes": count}
    reason = (
        f"The sandbox passed its limit of {agent.config['max_processes']} processes, "
        f"so the command that had the most, {count}, was killed. Run fewer at once."
    )
    kills.note(mark, "processes", reason)
    await spawning.kill_family(mark, None)
    return victim
