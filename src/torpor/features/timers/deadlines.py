"""What falls due by the clock: `ttl`, sinking from memory, `wake_after`, and the meter's beat."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import sqlalchemy as sa

from torpor.core.feature import Feature
from torpor.core.host import Host, operation
from torpor.core.lifecycle import attaching, ending, resting
from torpor.core.meter import BEAT_SECONDS
from torpor.core.tasks import Job
from torpor.features.timers.due import DueRunner
from torpor.records.sandboxes import SandboxRecord, State, table

_AT_ONCE = 16  # of each kind


class _Timer:
    """One kind of deadline. It has places of its own, so that no other kind can delay it."""

    def __init__(
        self, host: Host, what: str, field: str, meet: Callable[[Host, str], Awaitable[None]], turn: float
    ) -> None:
        self._host, self._field = host, field
        self.due_runner = DueRunner(host, what, self._begin_due, meet, turn)

    def changed(self, record: SandboxRecord) -> None:
        self.due_runner.changed(record.id)
        if (moment := getattr(record, self._field)) is not None:
            self.due_runner.poll_by(moment)

    async def _begin_due(self) -> float | None:
        now, mine, column = self._host.clock.now(), self._host.cluster.owns(), table.c[self._field]
        busy, places = set(self.due_runner.busy), _AT_ONCE - self.due_runner.places_taken
        due = sa.select(table.c.id).where(column <= now, mine).order_by(column).limit(len(busy) + places)
        later = sa.select(sa.func.min(column)).where(column > now, mine)

        def look(connection: sa.Connection) -> tuple[list[str], float | None]:
            return [each for each in connection.scalars(due) if each not in busy], connection.scalar(later)

        if not places:
            return None  # until one is given up
        ids, moment = await self._host.records.read(look)
        for sandbox_id in ids[:places]:
            self.due_runner.begin(sandbox_id)
        return moment


class Deadlines(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._timers = (
            _Timer(host, "the ttl", "expires_at", _expire, turn=1),
            _Timer(host, "the move to disk", "sink_at", _sink, turn=30),
            _Timer(host, "the timer", "wake_at", _wake, turn=30),
        )
        self._beat: Job | None = None

    async def started(self) -> None:
        for timer in self._timers:
            timer.due_runner.start()
        self._beat = self.host.tasks.job(self._meter)
        self.host.tasks.job(self.host.receipts.expire)

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if self._beat is None:
            return
        for timer in self._timers:
            timer.changed(after)
        if after.state is State.RUNNING:
            self._beat.run_by(self.host.clock.now() + BEAT_SECONDS)

    async def arrived(self, record: SandboxRecord) -> None:
        self.after_commit(None, record)

    async def _meter(self) -> float | None:
        await self.host.meter.beat()
        running = any(slot.record.state is State.RUNNING for slot, _ in self.host.slots.living())
        return self.host.clock.now() + BEAT_SECONDS if running else None


def _is_due(host: Host, moment: float | None) -> bool:
    return moment is not None and moment <= host.clock.now()


@operation
async def _expire(host: Host, sandbox_id: str) -> None:
    async with ending.locked_to_end(host, sandbox_id) as slot:
        if _is_due(host, slot.record.expires_at):
            await ending.end(host, slot, "its ttl ran out")


async def _sink(host: Host, sandbox_id: str) -> None:
    await resting.sink(host, sandbox_id, due_only=True)


@operation
async def _wake(host: Host, sandbox_id: str) -> None:
    async with host.slots.locked(sandbox_id) as slot:
        if _is_due(host, slot.record.expires_at):
            await ending.end(host, slot, "its ttl ran out")
        await attaching.reconcile(host, slot)
        if _is_due(host, slot.record.wake_at):
            await resting.wake_locked(host, slot, "woke", {"why": "timer"})
