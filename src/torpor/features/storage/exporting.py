"""Writes a sandbox or a checkpoint, with all that it runs on, as one file."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from blake3 import blake3

from torpor.checkpoints import manifest
from torpor.checkpoints.archive import export as file_format
from torpor.checkpoints.archive.listing import Entry
from torpor.checkpoints.chunks.reading import ChunkedFile, read_at
from torpor.checkpoints.local import LocalCheckpoints, reporting_damage
from torpor.core.host import Host, coded_errors, operation
from torpor.core.lifecycle import history, launching, readying, resting, saving
from torpor.core.lifecycle.attaching import locked_for
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.moves import Move
from torpor.errors import ConflictError, ForbiddenError, NotFoundError
from torpor.features.storage import metadata
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.sandboxes import SandboxRecord
from torpor.units import MIB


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


def _flattened(store: LocalCheckpoints, checkpoint: CheckpointRecord) -> tuple[file_format.Source, bytes]:
    """A checkpoint as plain files, and a manifest of those. Its packs may hold others' chunks too. Blocks."""
    folder, found = store.folder(checkpoint.id), store.manifest(checkpoint.id, checkpoint.digest)
    store.verify_flat(checkpoint.id, found, to_restore=False)
    chunked = {}
    with reporting_damage(store, checkpoint.id):
        for name, file in found.files.items():
            if file.chunked:
                chunked[name], hasher = ChunkedFile(folder / name, file.digest), blake3()
                for block in chunked[name].blocks(4 * MIB):
                    hasher.update(block)
                file.digest, file.chunked = hasher.hexdigest(), False
    text = found.model_dump_json().encode()

    def read(name: str, offset: int, length: int) -> bytes:
        if name == manifest.NAME:
            return text[offset : offset + length]
        return (
            chunked[name].pread(length, offset) if name in chunked else read_at(folder / name, offset, length)
        )

    sizes = {manifest.NAME: len(text)} | {name: file.size for name, file in found.files.items()}
    entries = [Entry("", "folder"), *(Entry(name, "file", size) for name, size in sorted(sizes.items()))]
    return file_format.Source(entries, read), text


async def export(host: Host, project_id: str, reference: str) -> AsyncGenerator[bytes, None]:
    """Stream the export of the sandbox or checkpoint that `reference` names."""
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
        await readying.on_disk(host, checkpoint)
        own, text = await asyncio.to_thread(_flattened, host.checkpoints, checkpoint)
        sources = {metadata.CHECKPOINT: own}
        for digest, path in (await metadata.artifacts_of(host, checkpoint)).items():
            sources[digest] = await asyncio.to_thread(file_format.Source.at, path)
        pieces = file_format.write(metadata.describe(checkpoint, sandbox, text.decode()), sources)
        stack.enter_context(reporting_damage(host.checkpoints, checkpoint.id))
        while piece := await asyncio.to_thread(next, pieces, b""):
            yield piece
        host.events.note(project_id, checkpoint.sandbox_id, "exported", {"checkpoint": checkpoint.id})
