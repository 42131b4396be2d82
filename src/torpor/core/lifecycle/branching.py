"""Fork, rollback and promote: the moves along the tree of checkpoints."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from torpor import faults
from torpor.core import moves
from torpor.core.guest import Guest
from torpor.core.host import Host, operation
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.lifecycle import attaching, creating, ending, history, launching, readying, resting, saving
from torpor.core.lifecycle.attaching import locked_for
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.moves import Move
from torpor.core.slots import Slot
from torpor.errors import ConflictError
from torpor.records import checkpoints
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.sandboxes import SandboxRecord, State


@operation
async def fork(
    host: Host,
    sandbox_id: str,
    *,
    count: int = 1,
    labels: Mapping[str, str] | None = None,
    ttl: float | None = None,
    settings: Mapping[str, Any] | None = None,
    receipt: Receipt[list[SandboxRecord]] = no_receipt,
) -> list[SandboxRecord]:
    """Make `count` forks, all or none. They have the source's labels as well as `labels`."""

    async def start(point: CheckpointRecord) -> list[tuple[SandboxRecord, Guest]]:
        request = creating.CreateRequest(source.project_id, labels={**source.labels, **(labels or {})})
        spec, origin = source.spec.changed(**settings or {}), dataclasses.replace(point, spec=source.spec)
        planned = [
            await creating.new_record(host, request, spec, point.build, origin, source.id)
            for _ in range(count)
        ]
        return await creating.start_many(host, planned, point)

    async def register(
        started: list[tuple[SandboxRecord, Guest]], point: CheckpointRecord
    ) -> list[SandboxRecord]:
        def also(connection: sa.Connection) -> None:
            keep(connection, point.id, CheckpointKind.FORK)
            data = {"checkpoint": point.id, "forks": [record.id for record, _ in started]}
            host.events.add(connection, source.project_id, source.id, "forked", data)

        return await creating.register(host, started, ttl, receipt, also)

    async def hold_ready(checkpoint_id: str) -> CheckpointRecord:
        point = await pins.enter_async_context(launching.pinned(host, checkpoint_id))
        pins.enter_context(host.ready.using(point.id))
        await readying.make_ready(host, point)
        return point

    starting: list[asyncio.Future[list[tuple[SandboxRecord, Guest]]]] = []
    async with contextlib.AsyncExitStack() as pins:
        if lent := await host.cluster.lent(sandbox_id):
            source, point = lent[0], await hold_ready(lent[1])
            return await register(await start(point), point)
        async with locked_for(host, sandbox_id, Move.FORK) as slot:
            await resting.ensure_saved(host, slot)
            source = slot.record
            if slot.guest is None or source.saved:
                point = await hold_ready(source.checkpoint_id or "")
                starting.append(asyncio.ensure_future(start(point)))
            else:
                async with saving.draft(host, source, CheckpointKind.AUTO) as point, _or_kill(starting):
                    pins.enter_context(host.ready.using(point.id))
                    made = await saving.save_memory(  # the forks start while it is being stored
                        host,
                        slot,
                        slot.guest,
                        point,
                        lambda: starting.append(asyncio.ensure_future(start(point))),
                    )
                    await commit(host, Change(slot, None, adds=[made], checkpoint_id=point.id))
                    await pins.enter_async_context(launching.pinned(host, point.id))
        faults.point("fork-checkpointed")
        forks = await register(await starting[0], point)
    await host.ready.settle(point.id)
    return forks


@contextlib.asynccontextmanager
async def _or_kill(starting: list[asyncio.Future[list[tuple[SandboxRecord, Guest]]]]) -> AsyncIterator[None]:
    try:
        yield
    except Exception:
        for each in starting:
            with contextlib.suppress(Exception):
                await asyncio.gather(*(guest.kill() for _, guest in await each))
        raise


def keep(connection: sa.Connection, checkpoint_id: str, kind: CheckpointKind) -> None:
    """Make a checkpoint that would go once superseded last as long as its sandbox."""
    found = checkpoints.get(connection, checkpoint_id)
    if found and found.kind in (*checkpoints.TRANSIENT, CheckpointKind.AUTOSAVE):
        checkpoints.update(connection, checkpoint_id, kind=kind)


@operation
async def rollback(
    host: Host, sandbox_id: str, reference: str, *, receipt: Receipt[SandboxRecord] = no_receipt
) -> SandboxRecord:
    async with locked_for(host, sandbox_id, Move.ROLLBACK) as slot:
        found = await history.find_own(host, slot.record, reference)
        async with launching.pinned(host, found.id) as target:
            with host.ready.using(target.id, linger=True):
                return await _replace(host, slot, target, "rolled_back", {}, receipt)


@operation
async def promote(
    host: Host, sandbox_id: str, *, receipt: Receipt[SandboxRecord] = no_receipt
) -> SandboxRecord:
    """Give the source this fork's state, and terminate the fork. Returns the source."""
    async with host.slots.locked(sandbox_id) as slot:
        moves.require(slot.record, Move.PROMOTE)
        if (source_id := slot.record.source_id) is None:
            raise ConflictError("it is not a fork, so there is no source to promote it to", code="not_a_fork")
    # A source is always locked before its forks.
    async with (
        locked_for(host, source_id, Move.ROLLBACK) as source,
        locked_for(host, sandbox_id, Move.PROMOTE) as slot,
        slot.guest.held() if slot.guest else contextlib.nullcontext(),
        saving.draft(host, slot.record, CheckpointKind.PROMOTE) as new,
    ):
        made = await saving.capture(host, slot, new)
        owner = source.record
        made = dataclasses.replace(made, sandbox_id=source_id, spec=owner.spec, agent_id=owner.agent_id)
        return await _replace(
            host, source, made, "promoted", {"fork": sandbox_id}, receipt, adds=[made], ends=slot
        )


async def _replace(
    host: Host,
    slot: Slot,
    target: CheckpointRecord,
    event: str,
    data: Mapping[str, Any],
    receipt: Receipt[SandboxRecord],
    *,
    adds: Sequence[CheckpointRecord] = (),
    ends: Slot | None = None,
) -> SandboxRecord:
    """Give the sandbox the target's state and let it run. What it had until now becomes a checkpoint."""
    record, undo_id = slot.record, None
    for feature in host.features:
        feature.replacing(record)
    build = await host.builds.to_restore(record.spec, target)
    planned = dataclasses.replace(record, build=build, generation=record.generation + 1)
    async with (
        slot.guest.held() if slot.guest else contextlib.nullcontext(),
        saving.draft(host, record, CheckpointKind.UNDO) as new,
    ):
        if record.saved or record.state is State.FAILED:
            undo_id = record.autosave_id or record.checkpoint_id
            guest = await launching.start_guest(host, planned, target)
        else:
            undo = asyncio.ensure_future(saving.capture(host, slot, new))
            try:
                if record.spec.has_folders:  # a restore may put placeholders where the save looks
                    await undo
                guest = await launching.start_guest(host, planned, target, after=undo)
            finally:
                await asyncio.gather(undo, return_exceptions=True)
            adds, undo_id = [*adds, undo.result()], new.id
        async with attaching.committing(guest):
            values = attaching.running(guest)
            values |= {"build": build, "generation": planned.generation, "checkpoint_id": target.id}
            data = {"checkpoint": target.id, "undo": undo_id, **data}
            changes = [Change(slot, event, data, adds=adds, guest=guest, **values)]
            if ends is not None:
                changes.append(ending.change(ends, f"promoted to {record.id}"))
            await commit(
                host, *changes, receipt=receipt, first=lambda c: keep(c, undo_id or "", CheckpointKind.UNDO)
            )
        await attaching.detach(host, slot, processes_lost(target))
        attaching.attach(host, slot, guest)
        if ends is not None:
            await attaching.detach(host, ends, moves.refusal(ends.record, Move.USE))
    return slot.record


def processes_lost(target: CheckpointRecord) -> ConflictError:
    message = f"its processes were replaced by those of checkpoint {target.id}"
    return ConflictError(message, code="process_lost")
