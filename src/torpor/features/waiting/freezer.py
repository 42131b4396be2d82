"""Freezes a guest whose programs are all waiting, in slices.

Nobody can see a guest's timers. But a program sets one only while it runs. So if none has run for some
time, every timer is at least that long, and a freeze for a tenth of that time makes none late by more than
a tenth. After each slice the guest runs until its kernel has fired the timers that are due.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from torpor.core.clock import Clock
from torpor.core.guest import Guest
from torpor.errors import TorporError

_SHARE = 0.1
_LONGEST_SLICE = 0.24  # which leaves the guest agent's ticks for a command's `timeout` countable
_TICK = 0.001  # the event loop's timers are this coarse
_FIRST_SLICE_AFTER = 0.02
# Short slices cost the host more than they save. So a guest gets them only if it has lately had a long rest.
_LONG_REST, _LATELY = 0.25, 1.5
_LONGEST_POLL = 0.1
_LONGEST_LOOK = 0.005  # any more was spent waiting, as for a microVM's answer
_BUDGET_SHARE, _BUDGET_SECONDS = 0.25, 1.0


class Budget:
    """The share of the event loop's time that all freezers together may spend on looking at their guests.

    A loop with no time to spare would end slices late, and delay every call.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock, self._paid_at = clock, 0.0

    def spend(self, seconds: float) -> None:
        now = self._clock.steady()
        self._paid_at = min(max(self._paid_at, now) + seconds / _BUDGET_SHARE, now + 2 * _BUDGET_SECONDS)

    def is_spent(self) -> bool:
        return self._paid_at - self._clock.steady() > _BUDGET_SECONDS


class Freezer:
    def __init__(self, guest: Guest, clock: Clock, budget: Budget) -> None:
        self._guest, self._clock, self._budget = guest, clock, budget
        self._slice: asyncio.Future[None] | None = None
        self._stirred = False

    def stir(self) -> None:
        """End the present slice, since something is on its way to the guest."""
        self._stirred = True
        self._guest.unsuspend()
        if self._slice is not None and not self._slice.done():
            self._slice.set_result(None)

    async def run(self, waits: Callable[[], bool], may_freeze: Callable[[], bool]) -> None:
        """Freeze the guest whenever it can be, for as long as it `waits`."""
        await asyncio.sleep(_FIRST_SLICE_AFTER)  # most replies are here by now, and then it costs nothing
        with contextlib.suppress(TorporError):  # it has died, or its agent is too old to tell what runs
            seen, poll = None, _TICK
            ran_at = rested_at = self._clock.steady()
            while waits():
                if self._budget.is_spent() and _SHARE * (self._clock.steady() - ran_at) < _LONGEST_POLL:
                    await asyncio.sleep(_LONGEST_POLL)  # what is left goes to long slices
                began, self._stirred = self._clock.steady(), False
                activity = await self._guest.activity() if may_freeze() else None
                now = self._clock.steady()
                self._budget.spend(min(now - began, _LONGEST_LOOK))
                if activity is None or self._stirred:
                    await asyncio.sleep(poll := min(1.5 * poll, _LONGEST_POLL))
                    continue
                if activity != seen:
                    seen, ran_at = activity, now
                if (quiet := now - ran_at) >= _LONG_REST:
                    rested_at = now
                if now - rested_at > _LATELY:
                    await asyncio.sleep(_LONGEST_POLL)
                elif quiet < _FIRST_SLICE_AFTER:
                    await asyncio.sleep(max(_FIRST_SLICE_AFTER - quiet, _TICK))
                else:
                    await self._freeze(min(_SHARE * quiet - _TICK, _LONGEST_SLICE))
                poll = _TICK / 1.5

    async def _freeze(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        self._slice, timer = loop.create_future(), loop.call_later(seconds, self.stir)
        try:
            self._guest.suspend()
            await self._slice
        finally:
            timer.cancel()
            self.stir()
