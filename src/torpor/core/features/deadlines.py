"""What falls due by the clock: `ttl`, sinking from memory, `wake_after`, and the meter's beat."""

from __future__ import annotations

import sqlalchemy as sa

from torpor.core import ending, resting
from torpor.core.feature import Feature
from torpor.core.host import Host, operation
from torpor.core.meetings import Meetings
from torpor.core.meter import BEAT_SECONDS
from torpor.core.tasks import Job
from torpor.records.sandboxes import SandboxRecord, State, table

_COLUMNS = (table.c.expires_at, table.c.sink_at, table.c.wake_at)
_AT_ONCE = 16


class Deadlines(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._meetings = Meetings(host, "a deadline", self._begin_due, _meet)
        self._beat: Job | None = None

    async def started(self) -> None:
        self._meetings.start()
        self._beat = self.host.tasks.job(self._meter)
        self.host.tasks.job(self.host.receipts.expire)

    def changed(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if self._beat is None:
            return
        for moment in (after.expires_at, after.sink_at, after.wake_at):
            if moment is not None:
                self._meetings.look_by(moment)
        if after.state is State.RUNNING:
            self._beat.run_by(self.host.clock.now() + BEAT_SECONDS)

    async def arrived(self, record: SandboxRecord) -> None:
        self.changed(None, record)

    async def _meter(self) -> float | None:
        await self.host.meter.beat()
        running = any(slot.record.state is State.RUNNING for slot, _ in self.host.slots.living())
        return self.host.clock.now() + BEAT_SECONDS if running else None

    async def _begin_due(self) -> float | None:
        now, busy = self.host.clock.now(), list(self._meetings.busy)
        mine = self.host.owns()

        def look(connection: sa.Connection) -> tuple[set[str], list[float | None]]:
            due = (
                sa.select(table.c.id).where(column <= now, mine, table.c.id.not_in(busy))
                for column in _COLUMNS
            )
            later = (sa.select(sa.func.min(column)).where(column > now, mine) for column in _COLUMNS)
            ids = {each for query in due for each in connection.scalars(query.limit(_AT_ONCE))}
            return ids, [connection.scalar(query) for query in later]

        ids, later = await self.host.records.read(look)
        for sandbox_id in list(ids)[: _AT_ONCE - len(self._meetings.busy)]:
            self._meetings.begin(sandbox_id)
        return min((moment for moment in later if moment is not None), default=None)


async def _meet(host: Host, sandbox_id: str) -> None:
    await _expire_or_wake(host, sandbox_id)
    await resting.sink(host, sandbox_id, due_only=True)


@operation
async def _expire_or_wake(host: Host, sandbox_id: str) -> None:
    async with host.slots.locked(sandbox_id) as slot:
        record, now = slot.record, host.clock.now()
        if record.expires_at is not None and record.expires_at <= now:
            await ending.end(host, slot, "its ttl ran out")
        elif record.wake_at is not None and record.wake_at <= now:
            await resting.rouse(host, slot, "woke", {"why": "timer"})
