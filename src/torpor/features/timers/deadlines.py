"""Acts on a sandbox's deadlines: `ttl`, the move from memory to disk, and `wake_after`.

It also runs the meter's beat and expires idempotency keys.
"""

from __future__ import annotations

from torpor.core.feature import Feature
from torpor.core.host import Host, operation
from torpor.core.lifecycle import attaching, ending, resting
from torpor.core.meter import BEAT_SECONDS
from torpor.core.scheduler import Scheduler, due_rows
from torpor.core.tasks import Job
from torpor.records.sandboxes import SandboxRecord, State, table


class Deadlines(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        # By field. Each kind has its own places, so that no other kind can delay it.
        self._schedulers = {
            field: Scheduler(host, f"{what} of sandbox", due_rows(host, table.c[field]), work, turn=turn)
            for field, what, work, turn in (
                ("expires_at", "the expiry", _expire, 1),
                ("sink_at", "the move to disk", _sink, 30),
                ("wake_at", "the timed wake", _wake, 30),
            )
        }
        self._beat: Job | None = None

    async def started(self) -> None:
        for scheduler in self._schedulers.values():
            scheduler.start()
        self._beat = self.host.tasks.job(self._meter)
        self.host.tasks.job(self.host.receipts.expire)

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if self._beat is None:
            return
        for field, scheduler in self._schedulers.items():
            scheduler.changed(after.id, getattr(after, field))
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
            why = "job" if slot.record.wakes_for_job else "timer"
            await resting.wake_locked(host, slot, "woke", {"why": why})
