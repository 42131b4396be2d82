"""Lets the timers of gVisor's kernels fire late while many are awake.

Each kernel polls on a timer even when its guest does nothing. A few dozen for each core would leave no time
for anything else. Timer slack spaces the polls out, and does not delay what wakes on input.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_USUAL_NS = 50_000  # Linux's default
_STEPS = ((12, 10_000_000), (4, 2_000_000))  # (awake kernels for each core, slack in ns above that)
_EASING = 0.75  # a step lasts down to this share of its number, so that one guest cannot keep toggling it


def slack_for(awake: int, cores: int, present: int) -> int:
    for most, slack in _STEPS:
        if awake > most * cores * (_EASING if present >= slack else 1):
            return slack
    return _USUAL_NS


class TimerSlack:
    """Tracks the kernels that are awake, and gives them all the slack that suits their number."""

    def __init__(self) -> None:
        self._awake: set[int] = set()
        self._applied: dict[int, int] = {}  # by pid, also for those that are stopped
        self._slack = _USUAL_NS

    def add(self, kernel: int) -> None:
        self._awake.add(kernel)
        self._adjust()

    def remove(self, kernel: int, *, for_good: bool = False) -> None:
        self._awake.discard(kernel)
        if for_good:
            self._applied.pop(kernel, None)
        self._adjust()

    def _adjust(self) -> None:
        self._slack = slack_for(len(self._awake), len(os.sched_getaffinity(0)), self._slack)
        for kernel in self._awake:
            if self._applied.get(kernel) != self._slack:
                self._applied[kernel] = self._slack
                _set_slack(kernel, self._slack)


def _set_slack(pid: int, slack: int) -> None:
    """Set the slack of every thread.

    A new thread inherits its creator's, so a second pass finds those made during the first.
    """
    done: set[str] = set()
    with contextlib.suppress(OSError):  # it has died, or the host does not allow this
        for _ in range(2):
            for thread in set(os.listdir(f"/proc/{pid}/task")) - done:
                done.add(thread)
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    Path(f"/proc/{thread}/timerslack_ns").write_text(str(slack))


timer_slack = TimerSlack()  # one for the process, since all of its kernels share the same cores
