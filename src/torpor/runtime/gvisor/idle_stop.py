"""Stops gVisor's kernel while it has no guest to run.

That kernel wakes every 400 microseconds even when its guest is frozen, which costs over 1% of a core.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal

from torpor.runtime.gvisor.timer_slack import timer_slack

# The kernel calibrates its clock once a second. It needs a few rounds, and drifts if never woken.
_AWAKE_SECONDS = 3
_STOPPED_SECONDS = 300


class IdleStop:
    """Between `begin` and `end`, keeps one kernel stopped with SIGSTOP, and wakes it briefly now and then."""

    def __init__(self) -> None:
        self._kernel: int | None = None  # a pidfd
        self._pid = 0
        self._timer: asyncio.TimerHandle | None = None

    def take(self, pid: int) -> None:
        self._kernel, self._pid = os.pidfd_open(pid), pid
        self._signal(signal.SIGCONT)  # a daemon that was killed may have left it stopped

    def begin(self) -> None:
        self.end()
        self._timer = asyncio.get_running_loop().call_later(_AWAKE_SECONDS, self._stop)

    def end(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
            self._signal(signal.SIGCONT)

    def send(self, number: int) -> None:
        """Signal the kernel, outside `begin` and `end`."""
        if self._kernel is not None:
            with contextlib.suppress(ProcessLookupError):  # it has died, which the channel reports
                signal.pidfd_send_signal(self._kernel, number)

    def close(self) -> None:
        self.end()
        if self._kernel is not None:
            timer_slack.remove(self._pid, for_good=True)
            os.close(self._kernel)
            self._kernel = None

    def _stop(self) -> None:
        self._signal(signal.SIGSTOP)
        self._timer = asyncio.get_running_loop().call_later(_STOPPED_SECONDS, self.begin)

    def _signal(self, number: int) -> None:
        if self._kernel is not None:
            self.send(number)
            (timer_slack.remove if number == signal.SIGSTOP else timer_slack.add)(self._pid)
