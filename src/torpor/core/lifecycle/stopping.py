"""Stopping, which keeps the files alone, and starting, which boots afresh with them."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
from typing import Any

from torpor.core import moves
from torpor.core.builds import image_of
from torpor.core.host import Host, operation
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.lifecycle import attaching, launching, readying, resting, saving
from torpor.core.lifecycle.attaching import locked_for
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.moves import Move
from torpor.core.slots import Slot
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.sandboxes import SandboxFields, SandboxRecord, State, Tier


@operation
async def stop(host: Host, sandbox_id: str, *, receipt: Receipt[SandboxRecord] = no_receipt) -> SandboxRecord:
    async with locked_for(host, sandbox_id, Move.STOP) as slot, contextlib.AsyncExitStack() as spares:
        if slot.record.state is State.STOPPED:
            return slot.record
        spares.enter_context(host.ready.recycling())
        await resting.ensure_saved(host, slot)
        async with (
            saving.draft(host, slot.record, CheckpointKind.STOP, memory=False) as new,
            contextlib.AsyncExitStack() as stack,
        ):
            if slot.record.state is State.RUNNING and slot.guest is not None:
                await saving.write_files(host, slot.guest, new)
                await stack.enter_async_context(slot.guest.held())  # what it did from here on would be lost
                made = await saving.seal(host, new)
            else:
                made = await saving.capture(host, slot, new)
            values: SandboxFields = {
                "state": State.STOPPED,
                "tier": Tier.DISK,
                "saved": True,
                "reason": None,
            }
            values |= {"instance_id": None, "checkpoint_id": made.id, **attaching.NO_TIMERS}
            await commit(
                host, Change(slot, "stopped", adds=[made], **values), receipt=receipt, wait_for_files=True
            )
            await attaching.detach(host, slot, moves.refusal(slot.record, Move.USE))
        await readying.prepare_start(host, made)
        return slot.record


@operation
async def start(
    host: Host, sandbox_id: str, *, receipt: Receipt[SandboxRecord] = no_receipt
) -> SandboxRecord:
    """Boot a stopped or failed sandbox.

    A failed one gets its newest saved files, and a warning of their age.
    """
    async with locked_for(host, sandbox_id, Move.START) as slot:
        record = slot.record
        if record.state is State.RUNNING:
            return record
        build = await host.builds.fresh(record.spec, image_of(record.build))
        planned = dataclasses.replace(record, build=build, generation=record.generation + 1)
        await launching.check_start(host, planned, None, 1)  # finding its files may take a guest too
        async with saving.draft(host, record, CheckpointKind.STOP, memory=False) as new:
            files = await _newest_files(host, slot, new)
            guest = await launching.start_guest(host, planned, files)
            async with attaching.committing(guest):
                values = attaching.running(guest)
                values |= {"build": build, "generation": planned.generation}
                values["checkpoint_id"] = files.id if files else None
                data: dict[str, Any] = {}
                if record.state is State.FAILED:
                    values["warning"] = _loss(record, files)
                    data = {"files_saved_at": files and files.created_at, "warning": values["warning"]}
                adds = [files] if files and files.id == new.id else []
                change = Change(slot, "started", data, adds=adds, guest=guest, **values)
                await commit(host, change, receipt=receipt)
        attaching.attach(host, slot, guest)
        return slot.record


async def _newest_files(host: Host, slot: Slot, new: CheckpointRecord) -> CheckpointRecord | None:
    """A checkpoint of the sandbox's newest files, dated as they are. It fills the draft if none exists."""
    record = slot.record
    if record.autosave_id is not None:
        async with launching.pinned(host, record.autosave_id) as saved:
            new = dataclasses.replace(
                new, build=saved.build, created_at=record.files_saved_at or new.created_at
            )
            return await saving.duplicate(host, saved, new)
    head = await saving.head(host, record) if record.checkpoint_id else None
    if head and head.memory:
        return await saving.capture(host, slot, dataclasses.replace(new, created_at=head.created_at))
    return head


def _loss(record: SandboxRecord, files: CheckpointRecord | None) -> str:
    if files is None:
        return "it had failed before any of its files were saved, so it has started with its image alone"
    when = datetime.datetime.fromtimestamp(files.created_at, datetime.UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    before = datetime.timedelta(seconds=max(0, round(record.changed_at - files.created_at)))
    return (
        f"it had failed, and has started with its files as they were at {when}, {before} before the failure "
        "was noticed; any later change to them is lost"
    )
