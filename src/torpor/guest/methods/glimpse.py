"""A summary of processes and their last output, which the daemon keeps while the sandbox rests."""

from __future__ import annotations

import shlex
from typing import Any

from ..agent import agent
from ..process import Process
from ..streams import Stream
from .processes import table

_PROCESSES, _TAIL_BYTES, _MAX_READS = 16, 4096, 128


def _tail(process: Process) -> str:
    output, parts = process.output, list[bytes]()
    offset = max(output.start, output.end - _TAIL_BYTES)
    while offset < output.end and len(parts) < _MAX_READS:
        parts.append(output.read(offset)[1])
        offset += len(parts[-1])
    return b"".join(parts).decode(errors="replace")


def _brief(process: Process) -> dict[str, Any]:
    info = process.describe()
    command = info["command"] if isinstance(info["command"], str) else shlex.join(info["command"])
    typed = {"typed_in": info["pty"] and process.has_input}
    kept = ("id", "name", "pid", "state", "exit_code", "started_at", "pty")
    return {key: info[key] for key in kept} | {"command": command[:1000], "output": _tail(process)} | typed


@agent.method("glimpse")
async def glimpse(stream: Stream) -> None:
    """Send the processes, running ones first and then newest first. `process` picks one by its id."""
    among = [process for process in table.values() if stream.params.get("process") in (None, process.id)]
    chosen = sorted(among, key=lambda process: (process.state == "exited", -process.started_at))
    await stream.send_message({"processes": [_brief(process) for process in chosen[:_PROCESSES]]})
