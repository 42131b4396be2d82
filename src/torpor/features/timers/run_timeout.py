"""Limits how long a sandbox runs at a stretch. Unlike a `ttl`, this never runs out during a rest."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host, operation
from torpor.core.lifecycle import attaching, ending, resting, stopping, updating
from torpor.core.scheduler import Scheduler, due_items
from torpor.core.slots import Slot
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import Spec

EXTRA = "lease"  # in `Spec.extra`


class RunTimeout(BaseModel):
    """A sandbox's run timeout, as stored. Each stretch of running gets `seconds` afresh."""

    version: int = 1
    seconds: float
    then: Literal["terminate", "pause", "sleep", "stop"] = "terminate"
    # Another end, for the one stretch that began at `stretch`.
    stretch: float | None = None
    ends_at: float | None = None


def timeout_of(record: SandboxRecord) -> RunTimeout | None:
    stored = record.spec.extra.get(EXTRA)
    return None if stored is None else RunTimeout.model_validate(stored)


def end_of(record: SandboxRecord) -> float | None:
    if record.state is not State.RUNNING or (timeout := timeout_of(record)) is None:
        return None
    return timeout.ends_at if timeout.stretch == record.changed_at else record.changed_at + timeout.seconds


async def renew(host: Host, sandbox_id: str, seconds: float, *, extend_only: bool = False) -> SandboxRecord:
    """Give a running sandbox `seconds` from now, and any other from when it next runs."""

    def amend(spec: Spec) -> Spec:
        assert slot.known is not None
        record, ends_at = slot.known, host.clock.now() + seconds
        timeout, former_end = timeout_of(record), end_of(record)
        if extend_only and (timeout is None or (former_end or 0) >= ends_at):
            return spec
        timeout = timeout or RunTimeout(seconds=seconds)
        running = record.state is State.RUNNING
        changes = {"stretch": record.changed_at, "ends_at": ends_at} if running else {"seconds": seconds}
        return spec.changed(extra=spec.extra | {EXTRA: timeout.model_dump() | changes})

    with host.slots.pinned(sandbox_id) as slot:
        return await updating.update(host, sandbox_id, {"timeout": seconds}, amend=amend)


class RunTimeouts(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._ends: dict[str, float] = {}  # of each running sandbox that has a timeout
        source = due_items(self._ends.items)
        self._scheduler = Scheduler(host, "the timeout of sandbox", source, _run_out, places=None)

    async def started(self) -> None:
        self._scheduler.start()

    async def admit(self, record: SandboxRecord, origin: Spec | None) -> Spec:
        """Drop an inherited timeout, as a `ttl` is dropped. An inherited one is the very same object."""
        extra = record.spec.extra
        if origin is None or EXTRA not in extra or extra[EXTRA] is not origin.extra.get(EXTRA):
            return record.spec
        return record.spec.changed(extra={key: value for key, value in extra.items() if key != EXTRA})

    def before_transition(self, before: SandboxRecord, after: SandboxRecord) -> Spec:
        """Carry the timeout across a migration, whose sleep does not end the stretch."""
        if (timeout := timeout_of(after)) is None:
            return after.spec
        if after.migrating and before.state is State.RUNNING:
            timeout.ends_at = end_of(before)
        elif not (before.migrating and after.state is State.RUNNING and timeout.stretch == before.changed_at):
            return after.spec
        timeout.stretch = after.changed_at
        return after.spec.changed(extra=after.spec.extra | {EXTRA: timeout.model_dump()})

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if (end := end_of(after)) is None:
            self._ends.pop(after.id, None)
        else:
            self._ends[after.id] = end
        self._scheduler.changed(after.id, end)

    def attached(self, slot: Slot, guest: Guest) -> None:
        self.after_commit(None, slot.record)  # for a guest that is adopted, and whose row is not written


@operation
async def _run_out(host: Host, sandbox_id: str) -> None:
    timeout = timeout_of(slot.record) if (slot := host.slots.get(sandbox_id)) else None
    ends = timeout is not None and timeout.then == "terminate"
    async with ending.locked_to_end(host, sandbox_id) if ends else host.slots.locked(sandbox_id) as slot:
        await attaching.reconcile(host, slot)
        timeout, end = timeout_of(slot.record), end_of(slot.record)
        if timeout is None or end is None or end > host.clock.now():
            return
        if timeout.then == "terminate":
            await ending.end(host, slot, "its timeout ran out")
        elif timeout.then != "stop":
            state = State.PAUSED if timeout.then == "pause" else State.SLEEPING
            await resting.rest(host, slot, state, data={"why": "timeout"})
    if timeout.then == "stop":
        await stopping.stop(host, sandbox_id)
