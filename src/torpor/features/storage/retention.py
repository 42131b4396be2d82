"""Deletes sandboxes and checkpoints that are past the operator's retention. By default there is none."""

from __future__ import annotations

import contextlib

import sqlalchemy as sa

from torpor.core.host import Host, operation
from torpor.core.lifecycle import ending, history
from torpor.errors import ConflictError, NotFoundError
from torpor.features.storage.settings import StorageSettings
from torpor.records import checkpoints, sandboxes
from torpor.records.sandboxes import RESTING, State

_KEPT = (*RESTING, State.STOPPED)
_CHECK_SECONDS = 600


async def step(host: Host, settings: StorageSettings) -> float | None:
    due = []
    if settings.resting_retention is not None:
        due.append(await _end_sandboxes(host, settings.resting_retention))
    if settings.checkpoint_retention is not None:
        due.append(await _delete_checkpoints(host, settings.checkpoint_retention))
    return min(*due, host.clock.now() + _CHECK_SECONDS) if due else None


async def _end_sandboxes(host: Host, seconds: float) -> float:
    box, now = sandboxes.table.c, host.clock.now()
    old = sa.select(box.id).where(box.state.in_(_KEPT), box.changed_at <= now - seconds, host.cluster.owns())
    for sandbox_id in await host.records.read(lambda connection: list(connection.scalars(old))):
        await _end(host, sandbox_id, now - seconds)
    first = sa.select(sa.func.min(box.changed_at)).where(box.state.in_(_KEPT), host.cluster.owns())
    return float(await host.records.read(lambda connection: connection.scalar(first)) or now) + seconds


@operation
async def _end(host: Host, sandbox_id: str, before: float) -> None:
    async with host.slots.locked(sandbox_id) as slot:
        if slot.record.state in _KEPT and slot.record.changed_at <= before:
            await ending.end(host, slot, "it rested for longer than TORPOR_RESTING_RETENTION")


async def _delete_checkpoints(host: Host, seconds: float) -> float:
    point, now = checkpoints.table.c, host.clock.now()
    named = point.name.is_not(None) & host.cluster.tends(point.sandbox_id)
    old = point.created_at <= now - seconds
    for each in await host.records.read(lambda connection: checkpoints.where(connection, named, old)):
        with contextlib.suppress(ConflictError, NotFoundError):  # a sandbox rests on it, or it has just gone
            await history.delete(host, each.project_id, each.id)
    first = sa.select(sa.func.min(point.created_at)).where(named, ~old)
    return float(await host.records.read(lambda connection: connection.scalar(first)) or now) + seconds
