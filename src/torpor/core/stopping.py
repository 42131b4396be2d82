"""Stopping, which keeps the files alone, and starting, which boots afresh with them."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from torpor.core import attaching, launching, moves, resting, saving
from torpor.core.attaching import moving
from torpor.core.builds import image_of
from torpor.core.commits import Change, commit
from torpor.core.host import Host, operation
from torpor.core.moves import Move
from torpor.core.receipts import Receipt, no_receipt
from torpor.records.checkpoints import Kind
from torpor.records.sandboxes import SandboxRecord, State, Tier


@operation
async def stop(host: Host, sandbox_id: str, *, receipt: Receipt[SandboxRecord] = no_receipt) -> SandboxRecord:
    async with moving(host, sandbox_id, Move.STOP) as slot:
        if slot.record.state is State.STOPPED:
            return slot.record
        await resting.ensure_saved(host, slot)
        async with (
            saving.draft(host, slot.record, Kind.STOP, memory=False) as new,
            contextlib.AsyncExitStack() as stack,
        ):
            if slot.record.state is State.RUNNING and slot.guest is not None:
                await saving.write_files(host, slot.guest, new)
                await stack.enter_async_context(slot.guest.held())  # what it did from here on would be lost
                made = await saving.seal(host, new)
            else:
                made = await saving.capture(host, slot, new)
            values: dict[str, Any] = {
                "state": State.STOPPED,
                "tier": Tier.DISK,
                "saved": True,
                "reason": None,
            }
            values |= {"instance_id": None, "checkpoint_id": made.id, **attaching.NO_TIMERS}
            await commit(host, Change(slot, "stopped", adds=[made], **values), receipt=receipt)
            await attaching.detach(host, slot, moves.refusal(slot.record, Move.USE))
        return slot.record


@operation
async def start(
    host: Host, sandbox_id: str, *, receipt: Receipt[SandboxRecord] = no_receipt
) -> SandboxRecord:
    """A failed sandbox starts with the files of its latest checkpoint, or with none if it has none."""
    async with moving(host, sandbox_id, Move.START) as slot:
        record = slot.record
        if record.state is State.RUNNING:
            return record
        build = await host.builds.fresh(record.spec, image_of(record.build))
        planned = dataclasses.replace(record, build=build, generation=record.generation + 1)
        async with saving.draft(host, record, Kind.STOP, memory=False) as new:
            files = await saving.head(host, record) if record.checkpoint_id else None
            adds = [files := await saving.capture(host, slot, new)] if files and files.memory else []
            guest = await launching.start_guest(host, planned, files)
            async with attaching.committing(guest):
                values: dict[str, Any] = {
                    "build": build,
                    "generation": planned.generation,
                    **attaching.RUNNING,
                }
                values |= {"instance_id": guest.instance.id, "checkpoint_id": files.id if files else None}
                await commit(host, Change(slot, "started", adds=adds, guest=guest, **values), receipt=receipt)
        attaching.attach(host, slot, guest)
        return slot.record
