"""What falls due by the clock: `ttl`, sinking from memory, `wake_after`, and the meter's beat."""

from __future__ import annotations

import asyncio
import logging

import sqlalchemy as sa

from torpor.core import ending, resting
from torpor.core.feature import Feature
from torpor.core.host import Host, operation
from torpor.core.meter import BEAT_SECONDS
from torpor.core.tasks import Job
from torpor.records.sandboxes import SandboxRecord, State, table

_COLUMNS = (table.c.expires_at, table.c.sink_at, table.c.wake_at)
_AT_ONCE = 16
_RETRY_SECONDS = 10

log = logging.getLogger(__name__)


class Deadlines(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._job: Job | None = None
        self._beat: Job | None = None
        self._busy: set[str] = set()

    async def started(self) -> None:
        self._job = self.host.tasks.job(self._begin_due)
        self._beat = self.host.tasks.job(self._meter)
        self.host.tasks.job(self.host.receipts.expire)

    def changed(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if self._job is None or self._beat is None:
            return
        for moment in (after.expires_at, after.sink_at, after.wake_at):
            if moment is not None:
                self._job.run_by(moment)
        if after.state is State.RUNNING:
            self._beat.run_by(self.host.clock.now() + BEAT_SECONDS)

    async def arrived(self, record: SandboxRecord) -> None:
        self.changed(None, record)

    async def _meter(self) -> float | None:
        await self.host.meter.beat()
        running = any(slot.record.state is State.RUNNING for slot, _ in self.host.slots.living())
        return self.host.clock.now() + BEAT_SECONDS if running else None

    async def _begin_due(self) -> float | None:
        now, busy = self.host.clock.now(), list(self._busy)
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
        for sandbox_id in list(ids)[: _AT_ONCE - len(self._busy)]:
            self._busy.add(sandbox_id)
            self.host.tasks.spawn(self._meet(sandbox_id))
        return min((moment for moment in later if moment is not None), default=None)

    async def _meet(self, sandbox_id: str) -> None:
        try:
            await _expire_or_wake(self.host, sandbox_id)
            await resting.sink(self.host, sandbox_id, due_only=True)
        except Exception as error:
            if getattr(error, "code", None) == "sandbox_moved":  # its new host meets it
                return
            log.warning("a deadline of sandbox %s was not met: %s", sandbox_id, error)
            await self.host.clock.wait(asyncio.Event(), self.host.clock.now() + _RETRY_SECONDS)
        finally:
            self._busy.discard(sandbox_id)
            if self._job is not None:
                self._job.run_by()


@operation
async def _expire_or_wake(host: Host, sandbox_id: str) -> None:
    async with host.slots.locked(sandbox_id) as slot:
        record, now = slot.record, host.clock.now()
        if record.expires_at is not None and record.expires_at <= now:
            await ending.end(host, slot, "its ttl ran out")
        elif record.wake_at is not None and record.wake_at <= now:
            await resting.rouse(host, slot, "woke", {"why": "timer"})
