"""Deadlines on the waits for a guest, whose guest agent or runtime may never answer."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from torpor.errors import ConflictError, UnavailableError
from torpor.units import MIB

ANSWER_SECONDS = 120.0
UNPACKING_SECONDS = 600.0  # for a few MiB of a tar, which can be thousands of files
PACKING_SECONDS = 3600.0  # for the next piece of a tar, while its agent answers pings
TERMINATE_SECONDS = 30.0  # how long a termination waits for the operations ahead of it
_STARVED_CPUS = 0.05  # a guest that uses less, and less than half of its limit, has time to answer
_PROGRESS_BYTES = MIB  # a save that writes this much meanwhile gets as long again


def silent(what: str, seconds: float) -> UnavailableError:
    message = f"its guest did not {what} in {seconds:.0f} s; try again, or roll it back or terminate it"
    return UnavailableError(message, code="agent_silent")


class Starvation:
    """Tells a guest that is short of CPU from one that hangs.

    The guest agent competes with every busy process, so a busy guest answers late. `excuses` is first called
    halfway through a deadline of `seconds`, and then after each further half.
    """

    def __init__(self, cpu_seconds: Callable[[], float], cpus: float | None, seconds: float) -> None:
        self._cpu_seconds, self._seconds = cpu_seconds, seconds
        self._least = min(_STARVED_CPUS, (cpus or 1) / 2) * seconds / 2
        self._readings: list[float] = []

    def excuses(self) -> bool:
        """Whether to wait another half: the guest is using CPU, and has not yet had `seconds` of it."""
        self._readings.append(now := self._cpu_seconds())
        if len(self._readings) == 1:
            return True
        return now - self._readings[-2] >= self._least and now - self._readings[0] < self._seconds


class Waits:
    """The waits under way for the guests of one sandbox."""

    def __init__(self) -> None:
        self._timeouts: dict[asyncio.Timeout, Path | None] = {}
        self.saves = 0  # of memory. Cutting one short kills its guest.
        self._cuts = 0  # terminations whose grace period is over

    @property
    def is_cut(self) -> bool:
        return self._cuts > 0

    @contextlib.asynccontextmanager
    async def deadline(self, what: str, seconds: float, starvation: Starvation) -> AsyncIterator[None]:
        """Raise `agent_silent` if the block takes too long. `what` completes "its guest did not …"."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if starvation.excuses():
                timer = loop.call_later(seconds / 2, check)
            else:
                timeout.reschedule(0)

        try:
            async with asyncio.timeout(None) as timeout, self.interruptible():
                timer = loop.call_later(seconds / 2, check)
                try:
                    yield
                finally:
                    timer.cancel()
        except TimeoutError:
            if not timeout.expired():
                raise
            raise silent(what, seconds) from None

    @contextlib.asynccontextmanager
    async def interruptible(self, filling: Path | None = None) -> AsyncIterator[None]:
        """Let a termination cut the block short, unless the folder `filling` keeps growing."""
        if self.is_cut:
            raise _terminating()
        try:
            async with asyncio.timeout(None) as timeout:
                self._timeouts[timeout] = filling
                try:
                    yield
                finally:
                    del self._timeouts[timeout]
        except TimeoutError:
            if not timeout.expired():
                raise
            raise _terminating() from None

    async def cut_short(self, *, certain: bool) -> None:
        """Fail every wait after a grace period, for a termination that wants the lock. Runs until cancelled.

        A termination that is not `certain` may yet be called off by a pause or a renewal, so it spares a
        save.
        """
        while True:
            before = self._written()
            await asyncio.sleep(TERMINATE_SECONDS)
            grown = sum(size - before.get(folder, 0) for folder, size in self._written().items())
            if grown < _PROGRESS_BYTES and (certain or not self.saves):
                break
        self._cuts += 1
        try:
            for timeout in self._timeouts:
                if not timeout.expired():
                    timeout.reschedule(0)
            await asyncio.Event().wait()
        finally:
            self._cuts -= 1

    def _written(self) -> dict[Path, int]:
        sizes = {}
        for folder in filter(None, self._timeouts.values()):
            with contextlib.suppress(OSError):
                sizes[folder] = sum(path.stat().st_blocks * 512 for path in folder.iterdir())
        return sizes


def _terminating() -> ConflictError:
    return ConflictError("the sandbox is being terminated; create a new one", code="sandbox_terminated")
