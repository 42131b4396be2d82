"""The guest's part in recovering a sandbox from a checkpoint and a journal."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import zlib
from typing import Any

from .. import startup
from ..agent import agent
from ..digest import Digest, sizes_in
from ..output import STDOUT
from ..spawner_client import spawner
from ..streams import Stream
from . import processes

_MAX_SKIPPED_PIDS = 4096
_SPAWN_GAP = 8


@agent.method("recovery.mark")
async def mark(stream: Stream) -> None:
    """Show in the output of each background process that it has been rewound."""
    startup.expect("recovery")
    for process in processes.table.values():
        if process.spec.get("background") and process.state != "exited":
            process.mark_recovered(stream.params["recovery"])


@agent.method("recovery.start")
async def start(stream: Stream) -> dict[str, Any]:
    """`process.start` for a call that is journalled. In a replay, the process gets the `pid` that it had."""
    params, (spec, stdin) = stream.params, await processes.receive_start(stream)
    if not (joined := spec["id"] in processes.table):
        # Either may use a pid, which must not be the command's. The pool has warmed up only some guests.
        processes.warm_up_once()
        with contextlib.suppress(OSError):
            spawner.start()
        _skip_pids(params.get("pid"), _SPAWN_GAP if spec.get("background") else 1)
    process = processes.start_or_join(spec, stdin)
    if "recovery" in params:  # any command that is replayed may start a server
        startup.expect("recovery")
    if "recovery" in params and spec.get("background") and not joined:
        process.mark_recovered(params["recovery"])
    return process.describe() | {"joined": joined}


@agent.method("recovery.output")
async def await_output(stream: Stream) -> dict[str, Any]:
    """Return once a process has printed as much as it had the first time, or has exited."""
    process = processes.find(stream.params["process"])
    marked = len(process.markers[-1]) if process.markers else 0
    while process.state != "exited" and process.output.end < stream.params["offset"] + marked:
        await process.wait_for_change()
    return process.describe()


@agent.method("recovery.printed")
async def printed(stream: Stream) -> dict[str, Any]:
    """Wait until a process has printed as much as a digest covers, and give its own digest of that much."""
    process, wanted = processes.find(stream.params["process"]), sizes_in(stream.params["printed"])
    digest, offset = Digest(), 0
    while digest.sizes != wanted and (offset < process.output.end or process.state != "exited"):
        if offset < process.output.start:
            return {"printed": None}  # it is no longer kept
        if offset == process.output.end:
            await process.wait_for_change()
        elif marker := next((each for each in process.markers if offset in each), None):
            offset = marker.stop
        else:
            kind, data = process.output.read(offset)
            data = data[
                : min((each.start - offset for each in process.markers if each.start > offset), default=None)
            ]
            digest.add(kind - STDOUT, data[: wanted[kind - STDOUT] - digest.sizes[kind - STDOUT]])
            offset += len(data)
            await asyncio.sleep(0)
    return process.describe() | {"printed": str(digest)}


def _skip_pids(wanted: int | None, gap: int) -> None:
    """Use up pids until the next is the one that is wanted, unless that has been passed.

    gVisor has no ns_last_pid, but numbers threads from the same counter. Finding where that stands uses up a
    number, so the first run leaves a gap, which also lets a replay use a few more pids than it did.
    """
    with contextlib.suppress(RuntimeError):  # the guest is at its limit of threads
        last = _use_a_pid()
        wanted = wanted or last + gap
        for _ in range(wanted - last - 1 if wanted - last <= _MAX_SKIPPED_PIDS else 0):
            if _use_a_pid() >= wanted - 1:
                break


def _use_a_pid() -> int:
    thread = threading.Thread(target=int)
    thread.start()
    return thread.native_id or 0


@agent.method("recovery.activity")
async def activity(stream: Stream) -> dict[str, Any]:
    """A number that changes when a program starts, ends, computes, reads or writes."""
    seen = []
    for pid in sorted(name for name in os.listdir("/proc") if name.isdecimal()):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
            times = stat.read().rpartition(b")")[2].split()[11:15]
            if int(pid) == os.getpid():
                seen += times[2:]  # of its children alone
                continue
            seen += [pid.encode(), *times]
            with open(f"/proc/{pid}/io", "rb") as counts:
                # Bytes, not calls: a checkpoint itself makes a blocked call start again.
                seen += [line for line in counts if b"char" in line]
    return {"activity": zlib.crc32(b" ".join(seen))}
