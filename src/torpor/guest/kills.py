"""Why Torpor has killed processes, by their family's mark. Only the latest kills are kept."""

from __future__ import annotations

import os
import time
from collections import deque
from typing import NamedTuple

from .agent import agent

_FULL_BELOW = 64 << 10


class Kill(NamedTuple):
    cause: str | None  # None if the victim may have been another command's
    reason: str  # what happened and what to do, in sentences
    mark: int | None
    at: float


_latest: deque[Kill] = deque(maxlen=1024)


def note(mark: int | None, cause: str, reason: str) -> None:
    """Record a kill before its signal is sent. `mark` is None if the victim's family is not known."""
    _latest.append(Kill(None if mark is None else cause, reason, mark, time.monotonic()))


def note_memory(mark: int | None, program: str, size: int) -> None:
    opening = "Meanwhile the" if mark is None else "The"
    reason = (
        f"{opening} sandbox ran out of its {agent.config.get('memory_mb')} MiB of memory, "
        f"so its largest process, {program!r} with {size >> 20} MiB, was killed. "
        "Use less memory, or update the sandbox to a larger memory_mb."
    )
    note(mark, "memory", reason)


def explain(mark: int, since: float, *, failed: bool) -> dict[str, str | None]:
    """The `killed_for` and `reason` of a command that was launched at `since`, by `time.monotonic()`.

    For one that has `failed`, the reason also gives what is known of the sandbox but may not be the cause.
    """
    marks = (mark, None) if failed else (mark,)
    reasons = {kill.cause: kill.reason for kill in _latest if kill.mark in marks and kill.at >= since}
    told = list(reasons.values())
    if failed and _disk_is_full():
        told.append(
            "The disk was full when it ended. Delete files, or update the sandbox to a larger disk_mb."
        )
    return {"killed_for": next(filter(None, reversed(reasons)), None), "reason": " ".join(told) or None}


def _disk_is_full() -> bool:
    try:
        status = os.statvfs("/.torpor/disk")
    except OSError:
        return False
    return status.f_blocks > 0 and status.f_bavail * status.f_frsize < _FULL_BELOW
