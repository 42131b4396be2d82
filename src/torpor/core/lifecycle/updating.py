"""Changing a sandbox's name, labels and settings, at once or for its next start."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, cast

import sqlalchemy as sa

from torpor.core import principal
from torpor.core.host import Host, operation
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.lifecycle import attaching, launching, resting, saving
from torpor.core.lifecycle.attaching import locked_for
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.moves import ALLOWED, Move
from torpor.core.slots import Slot
from torpor.errors import TorporError
from torpor.records.checkpoints import CheckpointKind
from torpor.records.sandboxes import WITH_MEMORY, SandboxFields, SandboxRecord, State, Tier
from torpor.records.spec import Spec

_FOLDERS = ("volumes", "mounts")
_CHANGES = frozenset({"cpus", "disk_mb", "env", "secrets", "recover", *_FOLDERS})  # see `Move.CHANGE`


@operation
async def update(
    host: Host,
    sandbox_id: str,
    fields: Mapping[str, Any],
    *,
    amend: Callable[[Spec], Spec] = lambda spec: spec,
    event: str = "updated",
    receipt: Receipt[SandboxRecord] = no_receipt,
) -> SandboxRecord:
    """Update `name`, `labels`, `ttl` and fields of `Spec`, from `fields`, all or none.

    `amend` changes the spec further.
    """
    changes = not _CHANGES.isdisjoint(fields)
    async with locked_for(host, sandbox_id, Move.CHANGE if changes else Move.UPDATE) as slot:
        record = slot.record
        values: SandboxFields = {}
        if "name" in fields:
            values["name"] = fields["name"]
        if "labels" in fields:
            values["labels"] = fields["labels"]
        if "ttl" in fields:
            values["expires_at"] = None if fields["ttl"] is None else host.clock.now() + fields["ttl"]
        former = record.spec.settled()
        spec = amend(former.changed(**{k: v for k, v in fields.items() if k in Spec.model_fields}))
        for feature in host.features if changes else ():
            spec = await feature.amend(dataclasses.replace(record, spec=spec), former)
        if "memory_mb" in fields and record.state is not State.STOPPED:
            record.build.require_room(spec)
        data = {key: sorted(value) if key == "env" else value for key, value in fields.items()}

        def done(connection: sa.Connection, after: SandboxRecord) -> None:
            host.events.add(connection, record.project_id, record.id, event, data)
            receipt(connection, after)

        if not fields.keys().isdisjoint(_FOLDERS) and _can_remount(record, spec):
            await _remount(host, slot, values | {"spec": spec}, done)
        else:
            await _commit(host, slot, values | {"spec": _deferring(record, spec)}, done)
            await _tell(host, slot)
        return slot.record


def waiting(record: SandboxRecord) -> list[str]:
    """The settings that the sandbox's processes do not have in full, and that its next start gives it."""
    spec, build = record.spec, record.build
    fixed = {"cpus": spec.cpus > build.cores, "disk_mb": spec.disk_mb != build.disk_mb}
    return [*filter(fixed.get, fixed), *spec.pending] if record.state in WITH_MEMORY else []


def _deferring(record: SandboxRecord, wanted: Spec) -> Spec:
    """The wanted settings, with those in `pending` that the sandbox's processes cannot take."""
    now = record.spec
    later = [name for name in _FOLDERS if getattr(now, name) != getattr(wanted, name)]
    if wanted.recover and not now.recover and now.written_folders:
        later.append("recover")
    if record.state not in WITH_MEMORY or not later:
        return wanted
    pending = {name: getattr(wanted, name) for name in later}
    return wanted.changed(**{name: getattr(now, name) for name in later}, pending=pending)


def _can_remount(record: SandboxRecord, wanted: Spec) -> bool:
    """Whether folders are only added. A process would lose its writes to one that was taken from it."""
    pairs = [(getattr(record.spec, name).items(), getattr(wanted, name).items()) for name in _FOLDERS]
    adds = all(old <= new for old, new in pairs) and any(old != new for old, new in pairs)
    return adds and record.state in ALLOWED[Move.USE]


async def _commit(host: Host, slot: Slot, values: SandboxFields, receipt: Receipt[SandboxRecord]) -> None:
    """Commit the values, with a checkpoint if a recovery could otherwise not replay what came before them."""
    now, spec = slot.record.spec, values["spec"]
    if spec.recover and (now.recover, now.env, now.secrets) != (True, spec.env, spec.secrets):
        await resting.ensure_saved(host, slot)
        if slot.record.state is State.RUNNING:
            async with saving.draft(host, slot.record, CheckpointKind.AUTO) as new:
                made = await saving.capture(host, slot, new)
                values = values | {"checkpoint_id": made.id}
                await commit(host, Change(slot, None, adds=[made], **values), receipt=receipt)
            return
    await commit(host, Change(slot, None, **values), receipt=receipt)


async def _remount(host: Host, slot: Slot, values: SandboxFields, receipt: Receipt[SandboxRecord]) -> None:
    """Commit values that add folders. A guest gets those only as it is restored, so it sleeps for a moment.

    It is `migrating` meanwhile, so that it wakes by itself after a crash.
    """
    why = {"why": "update"}
    if slot.record.state is State.SLEEPING:
        await resting.wake_locked(host, slot, "woke", why)
    await _tell(host, slot)
    assert slot.guest is not None
    with launching.fail_streams_on_exit(slot.guest):
        for feature in host.features:
            await feature.remounting(dataclasses.replace(slot.record, **values), slot.guest)
    await resting.rest(host, slot, State.SLEEPING, tier=Tier.DISK, migrating=True, data=why)
    former = cast(SandboxFields, {name: getattr(slot.record, name) for name in values})
    try:
        await commit(host, Change(slot, None, **values))
        await resting.wake_locked(host, slot, "woke", why, receipt=receipt)
    except Exception:
        principal.current.set(None)  # the caller may have no right to the former values
        await commit(host, Change(slot, None, **former))
        with contextlib.suppress(TorporError):
            await resting.wake_locked(host, slot, "woke", why)
        raise


@operation
async def reconfigure(host: Host, sandbox_id: str) -> None:
    """Send the guest agent its configuration again. A resting sandbox gets it when it wakes."""
    async with host.slots.locked(sandbox_id) as slot:
        await attaching.reconcile(host, slot)
        await _tell(host, slot)


async def _tell(host: Host, slot: Slot) -> None:
    if slot.guest is not None and slot.record.state is State.RUNNING:
        with launching.fail_streams_on_exit(slot.guest):
            await slot.guest.tell(await launching.config_of(host, slot.record))
