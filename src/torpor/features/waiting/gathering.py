"""Hands a slow stream, such as a model's tokens, to a guest in bursts."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from torpor.core.clock import Clock
from torpor.core.guest import Guest

_PERIOD = 0.4  # from one burst to the next, and so the most that a byte is late
# A burst lasts until so many ticks have brought no piece, however slow the daemon is.
_TICK, _QUIET_TICKS = 0.001, 3
_STREAM_PIECES = 5  # a reply of fewer, or one that ends within a period, is never held
_SLOW_BYTES = 64 << 10  # a second
_BUSY_SHARE = 0.5  # of a CPU. Such a guest would not rest between bursts.


class Gatherer:
    """The gate for all of one guest's outbound connections. `is_attended` says whether somebody would see."""

    def __init__(self, guest: Guest, clock: Clock, is_attended: Callable[[], bool]) -> None:
        self._guest, self._clock, self._is_attended = guest, clock, is_attended
        self._spoke = asyncio.Event()
        self._burst_at = 0.0
        self._pieces = self._bytes = 0
        self._cpu_seconds: float | None = None  # as of the latest burst
        self._gathers = self._in_burst = False

    def sent(self) -> None:
        """Start afresh, since the guest does more than read."""
        self._pieces, self._gathers, self._cpu_seconds = 0, False, None
        self._spoke.set()

    def received(self, count: int) -> None:
        if not self._pieces:
            self._burst_at = self._clock.steady()
        self._pieces, self._bytes = self._pieces + 1, self._bytes + count

    async def wait(self) -> None:
        """Return when the next piece may go to the guest."""
        burst_at = self._burst_at
        if not self._pieces:
            return
        if (age := self._clock.steady() - burst_at) < _PERIOD:
            if self._in_burst or not self._gathers or self._bytes > _SLOW_BYTES * _PERIOD:
                return
            self._spoke.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._spoke.wait(), _PERIOD - age)
        if self._burst_at == burst_at:  # or else another connection's piece has begun the burst
            self._begin_burst()

    def _begin_burst(self) -> None:
        """Decide from the period that has ended whether to gather in the next."""
        now, cpu_seconds = self._clock.steady(), self._guest.reading().cpu_seconds
        period, spent = now - self._burst_at, cpu_seconds - (self._cpu_seconds or cpu_seconds)
        is_stream = self._pieces >= _STREAM_PIECES
        is_slow = self._bytes <= _SLOW_BYTES * period and spent <= _BUSY_SHARE * period
        self._gathers = is_stream and is_slow and not self._is_attended()
        self._burst_at, self._bytes, self._cpu_seconds = now, 0, cpu_seconds
        if self._gathers and not self._in_burst:
            self._tick(self._pieces, 0)

    def _tick(self, pieces_before: int, quiet: int) -> None:
        quiet = quiet + 1 if self._pieces == pieces_before else 0
        self._in_burst = self._gathers and quiet <= _QUIET_TICKS
        if self._in_burst:
            asyncio.get_running_loop().call_later(_TICK, self._tick, self._pieces, quiet)
