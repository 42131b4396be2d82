"""Tells a model why a process has ended and what to do next, from what Torpor has recorded."""

from __future__ import annotations

import contextlib
import datetime
from collections import defaultdict

from torpor import AsyncSandbox, ProcessInfo, Result, TorporError
from torpor.mcp.toolbox import explain

CELL_TIMED_OUT = "It was interrupted at its timeout. Give a longer timeout, or use start_process."

_SIGKILLED = 137
_KILLS = {
    "out_of_memory": "Meanwhile the sandbox ran out of its {memory_mb} MiB of memory, and {command!r} was "
    "killed. Use less memory, or update the sandbox to a larger memory_mb.",
    "process_limit": "Meanwhile the sandbox passed its limit of {max_processes} processes, and {command!r} "
    "was killed. Run fewer at once.",
}
_REPLACEMENTS = {
    "started": "was started afresh",
    "rolled_back": "was rolled back",
    "promoted": "was replaced by a fork",
}
_ENDED_WITH_SANDBOX = {
    "sandbox_stopped": "its sandbox was stopped or restarted",
    "sandbox_terminated": "its sandbox was terminated",
    "sandbox_failed": "its sandbox failed",
    "sandbox_died": "its sandbox died",
    "process_lost": "its sandbox's processes were replaced",
}


def explanation(ended: ProcessInfo | Result) -> str:
    """What Torpor knows of a process's end, and the next step. Empty if the process ended by itself."""
    reason = (ended.reason or "")[:1000]
    if ended.killed_for == "timeout" or (ended.timed_out and not reason):
        return f"{reason or 'It was killed at its timeout.'} For long work, use start_process."
    if ended.exit_code == _SIGKILLED and not reason:
        return "137 usually means SIGKILL, but Torpor has no record of sending it."
    return reason


async def kills_during(sandbox: AsyncSandbox, call: str) -> str:
    """Describe the kills anywhere in the sandbox since the latest event of the kind `call`."""
    told: dict[str, str] = {}
    with contextlib.suppress(TorporError):  # the call's own result matters more
        for event in reversed(await sandbox.events(kinds=[call, *_KILLS], tail=8)):
            if event.kind == call:
                break
            told.setdefault(event.kind, _KILLS[event.kind].format_map(defaultdict(str, event.data)))
    return " ".join(told.values())


async def last_replacement(sandbox: AsyncSandbox) -> str:
    """Describe the last time that the sandbox's processes were replaced, if they ever were."""
    for event in await sandbox.events(kinds=list(_REPLACEMENTS), tail=1):
        when = datetime.datetime.fromtimestamp(event.at, datetime.UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
        return (
            f"The sandbox {_REPLACEMENTS[event.kind]} at {when}, which removes processes and their output. "
            "If yours began before then, start it again."
        )
    return ""


def cut_off(error: TorporError, process_id: str) -> str:
    """Describe an error that came while a command was running."""
    if why := _ENDED_WITH_SANDBOX.get(error.code):
        return f"The command was ended before it finished, because {why}: {explain(error)}"
    return (
        f"{error} [{error.code}]. The command had started and may still be running. "
        f'Call read_output with process="{process_id}" before you run it again.'
    )
