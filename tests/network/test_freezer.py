"""The freezer's slices, on a clock that the test winds, against programs with timers of every length."""

import asyncio
import itertools
import types

import pytest

from torpor.features.waiting.freezer import Budget, Freezer


class Sleepers:
    """A guest whose programs sleep for these lengths, again and again. A timer fires only while it runs."""

    def __init__(self, now, lengths, look):
        self._now, self._runs, self._since, self._look = now, 0, None, look
        self._due = {length: length for length in lengths}
        self.late, self.frozen_seconds = [], 0

    def _fire(self, since):
        for length, due in self._due.items():
            while due <= self._now():
                fired = max(due, since)
                self.late.append((length, fired - due))
                self._due[length], self._runs = (due := fired + length), self._runs + 1

    async def activity(self):
        self._look()
        self._fire(0)
        return self._runs

    def suspend(self):
        self._since = self._now()

    def unsuspend(self):
        if self._since is not None:
            self.frozen_seconds, self._since = self.frozen_seconds + self._now() - self._since, None
            self._fire(self._now())


def simulate(lengths, seconds=120, guests=1, look_seconds=0):
    """Run a freezer in an event loop whose time jumps to its next timer."""
    loop, time = asyncio.SelectorEventLoop(), types.SimpleNamespace(now=0.0, looking=0.0)
    loop.time = lambda: time.now
    loop._selector.select = lambda timeout: setattr(time, "now", time.now + (timeout or 0)) or []
    clock, steps = types.SimpleNamespace(steady=loop.time), itertools.count()

    def look():
        time.now, time.looking = time.now + look_seconds, time.looking + look_seconds

    def waits():
        return time.now < seconds and next(steps) < 10**6

    async def run():
        await asyncio.gather(*(Freezer(each, clock, budget).run(waits, lambda: True) for each in sleepers))

    sleepers, budget = [Sleepers(loop.time, lengths, look) for _ in range(guests)], Budget(clock)
    try:
        loop.run_until_complete(run())
    finally:
        loop.close()
    return types.SimpleNamespace(**vars(sleepers[0]), looking=time.looking)


@pytest.mark.parametrize("lengths", [[0.01], [0.1], [0.3], [0.499], [1, 0.7], [2.5], [7, 60], [0.26, 3, 11]])
def test_no_timer_is_late_by_over_a_tenth_or_300_ms(lengths):
    late = simulate(lengths).late
    assert {length for length, _ in late} == set(lengths)
    assert [(length, by) for length, by in late if by > min(length / 10, 0.3)] == []


def test_it_freezes_a_guest_with_long_timers_and_leaves_one_that_ticks():
    assert simulate([0.499]).frozen_seconds > 108 and simulate([60]).frozen_seconds > 119
    assert simulate([0.1]).frozen_seconds < 2


def test_many_guests_that_tick_leave_the_daemon_most_of_its_time():
    assert simulate([0.499], guests=20, look_seconds=0.001).looking < 0.3 * 120
