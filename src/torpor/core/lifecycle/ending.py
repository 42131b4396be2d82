"""Terminating a sandbox. Its record and its events stay."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

from torpor import faults
from torpor.core import moves
from torpor.core.host import Host, operation
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.lifecycle import attaching
from torpor.core.lifecycle.attaching import locked_for
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.moves import Move
from torpor.core.slots import Slot
from torpor.records.database import freeing_space
from torpor.records.sandboxes import SandboxFields, SandboxRecord, State


def change(slot: Slot, reason: str | None) -> Change:
    """The change that terminates a sandbox."""
    values: SandboxFields = {"state": State.TERMINATED, "tier": None, "saved": False, "reason": reason}
    values |= {"instance_id": None, "checkpoint_id": None, "autosave_id": None, "expires_at": None}
    return Change(slot, "terminated", {"reason": reason} if reason else {}, **values | attaching.NO_TIMERS)


@contextlib.asynccontextmanager
async def locked_to_end(host: Host, sandbox_id: str, *, certain: bool = False) -> AsyncIterator[Slot]:
    """Lock a sandbox in order to terminate it. No guest agent can keep this waiting for long.

    `certain` says that the sandbox ends whatever the operations ahead do, which is not so for a deadline.
    """
    with host.slots.pinned(sandbox_id) as slot:
        cutting = asyncio.ensure_future(slot.waits.cut_short(certain=certain))
        try:
            async with locked_for(host, sandbox_id, Move.TERMINATE):
                cutting.cancel()
                yield slot
        finally:
            cutting.cancel()


@operation
async def terminate(
    host: Host, sandbox_id: str, *, reason: str | None = None, receipt: Receipt[SandboxRecord] = no_receipt
) -> SandboxRecord:
    async with locked_to_end(host, sandbox_id, certain=True) as slot:
        return await end(host, slot, reason, receipt)


async def end(
    host: Host, slot: Slot, reason: str | None, receipt: Receipt[SandboxRecord] = no_receipt
) -> SandboxRecord:
    """Terminate a locked sandbox."""
    if slot.record.state is not State.TERMINATED:
        with freeing_space():
            await commit(host, change(slot, reason), receipt=receipt, wait_for_files=True)
        faults.point("terminate-recorded")
        await attaching.detach(host, slot, moves.refusal(slot.record, Move.USE))
    return slot.record
