"""Deadlines on the waits for a guest, whose agent or runtime may never answer."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from torpor.errors import ConflictError, UnavailableError
from torpor.units import MIB

ANSWER_SECONDS = 120.0
UNPACKING_SECONDS = 600.0  # for a few MiB of a tar, which can be thousands of files
PACKING_SECONDS = 3600.0  # for the next piece of a tar, while its agent answers pings
TERMINATE_SECONDS = 30.0  # how long a termination waits for the operations ahead of it
_PROGRESS_BYTES = MIB  # a save that writes this much meanwhile gets as long again


def silent(what: str, seconds: float) -> UnavailableError:
    message = f"its guest did not {what} in {seconds:.0f} s; try again, or roll it back or terminate it"
    return UnavailableError(message, code="agent_silent")


class Waits:
    """The waits under way for the guests of one sandbox."""

    def __init__(self) -> None:
        self._timeouts: dict[asyncio.Timeout, Path | None] = {}
        self.saves = 0  # of memory. Cutting one short kills its guest.
        self._cuts = 0  # terminations that have run out of patience

    @property
    def is_cut(self) -> bool:
        return self._cuts > 0

    @contextlib.asynccontextmanager
    async def deadline(self, what: str, seconds: float | None = None) -> AsyncIterator[None]:
        """Raise `agent_silent` if the block takes too long. `what` completes "its guest did not …"."""
        seconds = ANSWER_SECONDS if seconds is None else seconds
        try:
            async with asyncio.timeout(seconds) as timeout, self.interruptible():
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise silent(what, seconds) from None

    @contextlib.asynccontextmanager
    async def interruptible(self, filling: Path | None = None) -> AsyncIterator[None]:
        """Around long work that a termination may cut short, unless the folder `filling` keeps growing."""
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
        """For a termination that waits for the lock: after a time, fail every wait, until it is cancelled.

        One that is not `certain` may yet be called off by a pause or a renewal, so it spares a save.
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
