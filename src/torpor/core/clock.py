"""The daemon's clock, as one object that a test can replace."""

from __future__ import annotations

import asyncio
import contextlib
import time
from pathlib import Path

_LONGEST_WAIT = 30  # the loop's timers know nothing of a step of the wall clock or a suspended laptop


class Clock:
    def __init__(self) -> None:
        self.boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()

    def now(self) -> float:
        return time.time()

    def steady(self) -> float:
        """Monotonic seconds, which include a suspend. Readings compare only under one `boot_id`."""
        return time.clock_gettime(time.CLOCK_BOOTTIME)

    async def wait(self, event: asyncio.Event, until: float) -> None:
        """Return when the event is set or `now()` has reached `until`."""
        while not event.is_set() and (left := until - self.now()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(left, _LONGEST_WAIT) + 0.001):
                    await event.wait()
