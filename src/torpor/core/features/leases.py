"""A lease limits how long a sandbox runs at a stretch. Unlike a `ttl`, it does not run out during a rest."""

from __future__ import annotations

import asyncio
import logging
from typing import Literal

from pydantic import BaseModel

from torpor.core import attaching, ending, resting, stopping, updating
from torpor.core.feature import Feature
from torpor.core.host import Host, operation
from torpor.core.tasks import Job
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import Spec

EXTRA = "lease"  # in `Spec.extra`
_RETRY_SECONDS = 10

log = logging.getLogger(__name__)


class Lease(BaseModel):
    """A stored format. Each time that the sandbox begins to run, it has `seconds` again."""

    version: int = 1
    seconds: float
    then: Literal["terminate", "pause", "sleep", "stop"] = "terminate"
    # Another end, for the one stretch that began at `stretch`.
    stretch: float | None = None
    ends_at: float | None = None


def lease_of(record: SandboxRecord) -> Lease | None:
    stored = record.spec.extra.get(EXTRA)
    return None if stored is None else Lease.model_validate(stored)


def end_of(record: SandboxRecord) -> float | None:
    if record.state is not State.RUNNING or (lease := lease_of(record)) is None:
        return None
    return lease.ends_at if lease.stretch == record.changed_at else record.changed_at + lease.seconds


async def renew(host: Host, sandbox_id: str, seconds: float, *, extend_only: bool = False) -> SandboxRecord:
    """A running sandbox gets `seconds` from now, and any other from when it next runs."""

    def amend(spec: Spec) -> Spec:
        assert slot.known is not None
        record, ends_at = slot.known, host.clock.now() + seconds
        lease, former_end = lease_of(record), end_of(record)
        if extend_only and (lease is None or (former_end or 0) >= ends_at):
            return spec
        lease = lease or Lease(seconds=seconds)
        running = record.state is State.RUNNING
        changes = {"stretch": record.changed_at, "ends_at": ends_at} if running else {"seconds": seconds}
        return spec.changed(extra=spec.extra | {EXTRA: lease.model_dump() | changes})

    with host.slots.kept(sandbox_id) as slot:
        return await updating.update(host, sandbox_id, {"timeout": seconds}, amend=amend)


class Leases(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._job: Job | None = None
        self._busy: set[str] = set()

    async def started(self) -> None:
        self._job = self.host.tasks.job(self._begin_due)

    async def admit(self, record: SandboxRecord, origin: Spec | None) -> Spec:
        """Like a `ttl`, a lease is not inherited. An inherited one is the very same object."""
        extra = record.spec.extra
        if origin is None or EXTRA not in extra or extra[EXTRA] is not origin.extra.get(EXTRA):
            return record.spec
        return record.spec.changed(extra={key: value for key, value in extra.items() if key != EXTRA})

    def changed(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if self._job is not None and (end := end_of(after)) is not None:
            self._job.run_by(end)

    async def _begin_due(self) -> float | None:
        now, later = self.host.clock.now(), []
        for slot in self.host.slots.known():
            if (end := end_of(slot.record)) is None or slot.id in self._busy:
                continue
            if end > now:
                later.append(end)
            else:
                self._busy.add(slot.id)
                self.host.tasks.spawn(self._meet(slot.id))
        return min(later, default=None)

    async def _meet(self, sandbox_id: str) -> None:
        try:
            await _run_out(self.host, sandbox_id)
        except Exception as error:
            log.warning("sandbox %s runs on past its timeout: %s", sandbox_id, error)
            await self.host.clock.wait(asyncio.Event(), self.host.clock.now() + _RETRY_SECONDS)
        finally:
            self._busy.discard(sandbox_id)
            if self._job is not None:
                self._job.run_by()


@operation
async def _run_out(host: Host, sandbox_id: str) -> None:
    async with host.slots.locked(sandbox_id) as slot:
        await attaching.notice_death(host, slot)
        lease, end = lease_of(slot.record), end_of(slot.record)
        if lease is None or end is None or end > host.clock.now():
            return
        if lease.then == "terminate":
            await ending.end(host, slot, "its timeout ran out")
        elif lease.then != "stop":
            state = State.PAUSED if lease.then == "pause" else State.SLEEPING
            await resting.rest(host, slot, state, data={"why": "timeout"})
    if lease.then == "stop":
        await stopping.stop(host, sandbox_id)
