"""Pausing and sleeping, sinking from memory to disk, and waking."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import sqlalchemy as sa

from torpor import faults
from torpor.core.guest import REST_HOLD, Guest
from torpor.core.hooks import failure_logged
from torpor.core.host import Host, coded_errors, operation
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.lifecycle import attaching, launching, readying, saving
from torpor.core.lifecycle.attaching import locked_for
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.moves import Move
from torpor.core.slots import OvertakenError, Slot
from torpor.errors import TorporError
from torpor.records.checkpoints import CheckpointKind
from torpor.records.sandboxes import RESTING, SandboxFields, SandboxRecord, State, Tier

_AT_ONCE = 0.0  # a deadline that is due by any host's clock
_EVENTS = {State.PAUSED: "paused", State.SLEEPING: "slept"}
_RETRY_SECONDS = 30


@operation
async def pause(
    host: Host,
    sandbox_id: str,
    *,
    tier: Tier = Tier.MEMORY,
    wait: bool = True,
    receipt: Receipt[SandboxRecord] = no_receipt,
) -> SandboxRecord:
    async with locked_for(host, sandbox_id, Move.PAUSE) as slot:
        return await rest(host, slot, State.PAUSED, tier=tier, wait=wait, receipt=receipt)


@operation
async def sleep(
    host: Host,
    sandbox_id: str,
    *,
    tier: Tier = Tier.MEMORY,
    wait: bool = True,
    wake_after: float | None = None,
    why: str | None = None,
    receipt: Receipt[SandboxRecord] = no_receipt,
) -> SandboxRecord:
    async with locked_for(host, sandbox_id, Move.SLEEP) as slot:
        former = None if slot.record.wakes_for_job else slot.record.wake_at
        wake_at = former if wake_after is None else host.clock.now() + wake_after
        data = {"why": why} if why else {}
        return await rest(
            host, slot, State.SLEEPING, tier=tier, wait=wait, wake_at=wake_at, data=data, receipt=receipt
        )


async def rest(
    host: Host,
    slot: Slot,
    state: State,
    *,
    tier: Tier = Tier.MEMORY,
    wait: bool = True,
    wake_at: float | None = None,
    for_job: bool = False,
    migrating: bool = False,
    data: Mapping[str, Any] | None = None,
    kind: CheckpointKind = CheckpointKind.PAUSE,
    receipt: Receipt[SandboxRecord] = no_receipt,
    first: Callable[[sa.Connection], object] | None = None,
) -> SandboxRecord:
    """Pause a locked sandbox or put it to sleep. A failure leaves the state as it was.

    A `migrating` sandbox wakes as soon as a daemon can run it. `first` joins the transaction.
    """
    options = Rest(state, tier, wait, wake_at, for_job, migrating, data, kind)
    async with ready_to_rest(host, slot, options) as change:
        await commit(host, change, receipt=no_receipt if tier is Tier.ARCHIVE else receipt, first=first)
    faults.point("rest-recorded")
    await finish_rest(host, slot, options)
    return slot.record


@dataclasses.dataclass(frozen=True)
class Rest:
    """How a sandbox is to rest. See `rest`."""

    state: State
    tier: Tier = Tier.MEMORY
    wait: bool = True
    wake_at: float | None = None
    for_job: bool = False
    migrating: bool = False
    data: Mapping[str, Any] | None = None
    kind: CheckpointKind = CheckpointKind.PAUSE


@contextlib.asynccontextmanager
async def ready_to_rest(host: Host, slot: Slot, how: Rest) -> AsyncIterator[Change]:
    """Freeze and save a locked sandbox. The block commits the change; if it fails, the sandbox goes on."""
    state, tier, wait, wake_at = how.state, how.tier, how.wait, how.wake_at
    if wait and tier is not Tier.MEMORY:
        await _verify_before_evict(host, slot)
    record, guest = slot.record, slot.guest
    was_running = record.state is State.RUNNING
    # A repeated sleep that keeps the timer does not call off a migration.
    migrating = how.migrating or (record.migrating and state is record.state and wake_at == record.wake_at)
    values: SandboxFields = {"state": state, "wake_at": _AT_ONCE if migrating else wake_at}
    values |= {"migrating": migrating, "wakes_for_job": how.for_job}
    if was_running:
        values |= {"tier": Tier.MEMORY, "sink_at": host.clock.now() + host.settings.memory_tier_time}
    if guest is not None and tier is not Tier.MEMORY:
        if wait:
            values |= {"tier": Tier.DISK, "instance_id": None, "sink_at": None}
        else:
            values["sink_at"] = _AT_ONCE
    event = _EVENTS[state] if state is not record.state else None
    try:
        async with saving.draft(host, record, how.kind) as new:
            adds = []
            if guest is not None:
                for feature in host.features if was_running else ():
                    with failure_logged(feature):
                        await feature.before_rest(slot, guest)
                await guest.find_holders()
                await guest.hold(REST_HOLD)
                faults.point("guest-frozen")
                if wait and not record.saved:
                    adds.append(await saving.capture(host, slot, new))
                    values |= {"saved": True, "checkpoint_id": new.id, "reason": None}
            yield Change(slot, event, {"tier": tier, **(how.data or {})}, adds=adds, **values)
    except Exception:
        if was_running and guest is not None:
            with contextlib.suppress(TorporError):
                await guest.release(REST_HOLD)
        raise


async def finish_rest(host: Host, slot: Slot, how: Rest) -> None:
    """Do what follows the commit of a rest."""
    if slot.record.instance_id is None:
        await attaching.detach(host, slot, None)
    if how.wait and how.tier is Tier.ARCHIVE:
        await _archive(host, slot)
    elif not slot.record.saved or how.tier is Tier.ARCHIVE:
        host.tasks.spawn(_finish_later(host, slot.id, how.tier))


async def _archive(host: Host, slot: Slot) -> None:
    for feature in host.features:
        if slot.record.tier is Tier.DISK:
            await feature.archive(slot)


@operation
async def _finish_later(host: Host, sandbox_id: str, tier: Tier) -> None:
    async with host.slots.locked_to_save(sandbox_id) as slot:
        await attaching.reconcile(host, slot)
        if slot.record.state in RESTING:
            await _save_and_evict(host, slot, evict=tier is not Tier.MEMORY)
            if tier is Tier.ARCHIVE:
                await _archive(host, slot)


def save_later(host: Host, sandbox_id: str) -> None:
    host.tasks.spawn(_finish_later(host, sandbox_id, Tier.MEMORY))


async def ensure_saved(host: Host, slot: Slot, *, background: bool = False) -> None:
    """Finish the save of a locked sandbox that was put to rest without waiting."""
    if slot.record.state in RESTING and not slot.record.saved:
        async with saving.draft(host, slot.record, CheckpointKind.PAUSE) as new:
            made = await saving.capture(host, slot, new)
            if background:
                await host.cluster.share_aside(slot, made)
            values: SandboxFields = {"saved": True, "checkpoint_id": made.id, "reason": None}
            await commit(host, Change(slot, "saved", {"checkpoint": made.id}, adds=[made], **values))


@operation
async def sink(host: Host, sandbox_id: str, *, due_only: bool = False) -> SandboxRecord:
    """Move a sandbox from the `memory` tier to `disk`. One in any other place stays where it is."""
    async with host.slots.locked_to_save(sandbox_id) as slot:
        await attaching.reconcile(host, slot)
        sink_at = slot.record.sink_at
        if slot.record.tier is Tier.MEMORY and not (
            due_only and (sink_at is None or sink_at > host.clock.now())
        ):
            await _save_and_evict(host, slot, evict=True)
        return slot.record


@operation
async def put_away(host: Host, sandbox_id: str) -> None:
    """Move a sandbox to disk because its host is stopping.

    One that was running wakes when a daemon starts.
    """
    async with host.slots.locked_to_save(sandbox_id) as slot:
        await attaching.reconcile(host, slot)
        if slot.record.state is State.RUNNING:
            await rest(
                host, slot, State.SLEEPING, tier=Tier.DISK, migrating=True, data={"why": "host stopped"}
            )
        elif slot.record.tier is Tier.MEMORY:
            await _save_and_evict(host, slot, evict=True)


async def _verify_before_evict(host: Host, slot: Slot) -> None:
    """Mark the sandbox unsaved if its checkpoint is damaged, since the only whole copy is then in memory."""
    if slot.guest is not None and slot.record.saved:
        try:
            await readying.verify(host, await saving.head(host, slot.record))
        except TorporError:
            await commit(host, Change(slot, None, saved=False))


async def _save_and_evict(host: Host, slot: Slot, *, evict: bool) -> None:
    """Save, and perhaps evict. A sandbox that cannot be saved stays in memory, and its record says why."""
    try:
        with coded_errors():
            if evict:
                await _verify_before_evict(host, slot)
            await ensure_saved(host, slot, background=True)
    except OvertakenError:
        return
    except TorporError as error:
        reason, again = f"not saved: {error.message}", host.clock.now() + _RETRY_SECONDS
        event = "save_failed" if reason != slot.record.reason else None
        await commit(
            host, Change(slot, event, {"code": error.code, "reason": reason}, reason=reason, sink_at=again)
        )
        return
    if evict and slot.guest is not None:
        await commit(
            host, Change(slot, "sank", {"tier": Tier.DISK}, tier=Tier.DISK, instance_id=None, sink_at=None)
        )
        faults.point("rest-recorded")
        await attaching.detach(host, slot, None)


@operation
async def resume(
    host: Host, sandbox_id: str, *, receipt: Receipt[SandboxRecord] = no_receipt
) -> SandboxRecord:
    async with locked_for(host, sandbox_id, Move.RESUME) as slot:
        if slot.record.state is not State.RUNNING:
            await wake_locked(host, slot, "resumed", receipt=receipt)
        return slot.record


@operation
async def wake(host: Host, sandbox_id: str, why: str) -> SandboxRecord:
    """Wake a sandbox if it is sleeping. In any other state it stays as it is."""
    async with host.slots.locked(sandbox_id) as slot:
        await attaching.reconcile(host, slot)
        if slot.record.state is State.SLEEPING:
            await wake_locked(host, slot, "woke", {"why": why})
        return slot.record


async def wake_locked(
    host: Host,
    slot: Slot,
    event: str,
    data: Mapping[str, Any] | None = None,
    *,
    receipt: Receipt[SandboxRecord] = no_receipt,
) -> None:
    """Make a locked, resting sandbox run. A failure leaves it resting."""
    record, guest = slot.record, slot.guest
    data = {"tier": record.tier, **(data or {})}
    if guest is not None:
        config = await launching.config_of(host, record)
        # The record first: once the guest has run, its checkpoint no longer holds its state.
        await commit(host, Change(slot, event, data, **attaching.running(guest)), receipt=receipt)
        faults.point("wake-recorded")
        return await thaw(guest, config)
    guest = await launching.start_guest(host, record, await saving.head(host, record), channel=slot.parked)
    async with attaching.committing(guest):
        change = Change(slot, event, data, guest=guest, **attaching.running(guest))
        await commit(host, change, receipt=receipt)
    attaching.attach(host, slot, guest)


async def thaw(guest: Guest, config: dict[str, Any]) -> None:
    """Let a guest in the `memory` tier go on, once its record says that it runs."""
    await guest.release(REST_HOLD)
    with launching.fail_streams_on_exit(guest):
        await guest.tell(config)
        # A save unmaps the guest agent's program. It can fault that in while this answer travels.
        guest.channel.open("ping").reset()
