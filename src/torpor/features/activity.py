"""Tracks the callers that wait for each sandbox's commands, and their last input. Idle sleep reads this."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torpor.core.feature import Feature

if TYPE_CHECKING:
    from torpor.core.guest import Guest
    from torpor.core.host import Host
    from torpor.core.slots import Slot


class CommandActivity(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.pending: Counter[str] = Counter()
        self.awaited: dict[str, Counter[str]] = {}  # the processes for which a `wait` is in progress
        self.watchers: Counter[str] = Counter()  # of terminals
        self.ended_at: dict[str, float] = {}
        self.input_at: dict[str, float] = {}

    @contextlib.contextmanager
    def waiting(self, sandbox_id: str) -> Iterator[None]:
        self.pending[sandbox_id] += 1
        try:
            yield
        finally:
            self.pending[sandbox_id] -= 1
            if not self.pending[sandbox_id]:
                del self.pending[sandbox_id]
            self.stamp(self.ended_at, sandbox_id)

    @contextlib.contextmanager
    def awaiting(self, sandbox_id: str, process: str) -> Iterator[None]:
        self.awaited.setdefault(sandbox_id, Counter())[process] += 1
        try:
            yield
        finally:
            self.awaited[sandbox_id] -= Counter([process])
            if not self.awaited[sandbox_id]:
                del self.awaited[sandbox_id]
            self.stamp(self.ended_at, sandbox_id)

    @contextlib.contextmanager
    def watching(self, sandbox_id: str) -> Iterator[None]:
        self.watchers[sandbox_id] += 1
        try:
            yield
        finally:
            self.watchers -= Counter([sandbox_id])

    def stamp(self, times: dict[str, float], sandbox_id: str) -> None:
        if (slot := self.host.slots.get(sandbox_id)) and slot.guest:  # else nothing would remove it
            times[sandbox_id] = self.host.clock.now()

    def detached(self, slot: Slot, guest: Guest) -> None:
        self.ended_at.pop(slot.id, None)
        self.input_at.pop(slot.id, None)
