"""Writes a sandbox or a checkpoint, with all that it runs on, as one file."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from torpor.checkpoints import manifest
from torpor.core.host import Host, coded_errors, operation
from torpor.core.lifecycle import history, launching, resting, saving
from torpor.core.lifecycle.attaching import locked_for
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.moves import Move
from torpor.errors import ConflictError, ForbiddenError, NotFoundError
from torpor.features.storage import metadata
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.sandboxes import SandboxRecord


@operation
async def _bring_up_to_date(host: Host, sandbox_id: str) -> None:
    """Make the sandbox's checkpoint hold its present state, without waking it."""
    async with locked_for(host, sandbox_id, Move.CHECKPOINT) as slot:
        await resting.ensure_saved(host, slot)
        if not slot.record.saved:
            async with saving.draft(host, slot.record, CheckpointKind.AUTO) as new:
                made = await saving.capture(host, slot, new)
                await commit(host, Change(slot, None, adds=[made], checkpoint_id=made.id))


async def _find(host: Host, project_id: str, reference: str) -> SandboxRecord | CheckpointRecord:
    """Find the sandbox or checkpoint that `reference` names.

    An id comes before any name. A sandbox may share its name with a checkpoint of its own.
    """
    try:
        sandbox = await host.find(project_id, reference)
    except NotFoundError as error:
        try:
            return await history.find(host, project_id, reference)
        except NotFoundError:
            raise error from None
    if sandbox.id == reference:
        return sandbox
    try:
        checkpoint = await history.find(host, project_id, reference)
    except (NotFoundError, ForbiddenError):
        return sandbox
    if checkpoint.id == reference:
        return checkpoint
    if checkpoint.sandbox_id != sandbox.id:
        message = f"{reference} names both sandbox {sandbox.id} and checkpoint {checkpoint.id}; give an id"
        raise ConflictError(message, code="ambiguous_name")
    return sandbox


async def export(host: Host, project_id: str, reference: str) -> AsyncGenerator[bytes, None]:
    """Stream the export of the sandbox or checkpoint that `reference` names."""
    from torpor.checkpoints.archive import export as file_format

    async with contextlib.AsyncExitStack() as stack:
        found = await _find(host, project_id, reference)
        sandbox = found if isinstance(found, SandboxRecord) else None
        stack.enter_context(coded_errors(sandbox.id if sandbox else None))
        if sandbox is None:
            checkpoint = await stack.enter_async_context(launching.pinned(host, found.id))
        else:
            await _bring_up_to_date(host, sandbox.id)
            # Under the lock, or the next save could supersede the checkpoint before it is pinned.
            async with host.slots.locked(sandbox.id) as slot:
                sandbox = slot.record
                pin = launching.pinned(host, sandbox.checkpoint_id or "")
                checkpoint = await stack.enter_async_context(pin)
        folder = await launching.on_disk(host, checkpoint)
        await asyncio.to_thread(host.checkpoints.verify, checkpoint.id, checkpoint.digest)
        sources = {metadata.CHECKPOINT: folder, **await metadata.artifacts_of(host, checkpoint)}
        about = metadata.describe(checkpoint, sandbox, (folder / manifest.NAME).read_text())
        pieces = file_format.write(about, sources)
        while piece := await asyncio.to_thread(next, pieces, b""):
            yield piece
        host.events.note(project_id, checkpoint.sandbox_id, "exported", {"checkpoint": checkpoint.id})
