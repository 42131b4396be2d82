"""Tracks whether a program may be about to open a port. If so, a listener's connection waits for it."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable

WAIT_SECONDS = 30  # seconds
_TICK = 3  # ticks are counted, since the clock jumps over a pause

_expected: dict[Hashable, asyncio.TimerHandle] = {}
_until_answered: set[Hashable] = set()


def expect(starter: Hashable, *, until_answered: bool = False) -> None:
    """Expect a port to open for `WAIT_SECONDS` of running. With `until_answered`, any connection ends it."""

    def tick(left: int) -> None:
        if left > 0:
            _expected[starter] = asyncio.get_running_loop().call_later(_TICK, tick, left - _TICK)
        else:
            forget(starter)

    forget(starter)
    tick(WAIT_SECONDS)
    if until_answered:
        _until_answered.add(starter)


def forget(starter: Hashable) -> None:
    _until_answered.discard(starter)
    if timer := _expected.pop(starter, None):
        timer.cancel()


def answered() -> None:
    for starter in list(_until_answered):
        forget(starter)


def is_under_way() -> bool:
    return bool(_expected)
