"""The daemon's part in a backup."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

from torpor.checkpoints.artifacts import discard
from torpor.core.host import Host, coded_errors, operation
from torpor.core.lifecycle import launching, resting
from torpor.errors import TorporError
from torpor.features.autosave.feature import Autosave
from torpor.features.backup import snapshot
from torpor.features.storage import metadata
from torpor.features.storage.feature import Storage
from torpor.features.volumes.store import Use
from torpor.records.sandboxes import RESTING

_AT_ONCE = 4


@contextlib.asynccontextmanager
async def prepared(host: Host) -> AsyncIterator[list[str]]:
    """Save what only memory holds, then keep the writers of volumes frozen. Yields what was not saved."""
    problems, turns = [], asyncio.Semaphore(_AT_ONCE)

    async def save(sandbox_id: str) -> None:
        async with turns:
            try:
                await host.use(Autosave).save_now(sandbox_id)
                await _finish_pause(host, sandbox_id)
            except TorporError as error:
                if (slot := host.slots.get(sandbox_id)) and slot.guest:
                    problems.append(
                        f"sandbox {sandbox_id}: its newest files were not saved ({error.message})"
                    )

    await asyncio.gather(*(save(slot.id) for slot, _ in host.slots.living()))
    holds = contextlib.AsyncExitStack()
    try:
        for slot, guest in host.slots.living():
            if any(Use.parse(use).writable for use in slot.record.spec.volumes.values()):
                try:
                    await holds.enter_async_context(guest.held())
                except TorporError as error:
                    if error.code == "agent_silent":  # otherwise it has ended, and so writes nothing
                        problems.append(f"sandbox {slot.id}: its volumes were copied while it could write")
        yield problems
    finally:
        await host.tasks.shielded(holds.aclose())


@operation
async def _finish_pause(host: Host, sandbox_id: str) -> None:
    if (slot := host.slots.get(sandbox_id)) and slot.record.state in RESTING and not slot.record.saved:
        async with host.slots.locked(sandbox_id) as slot:
            await resting.ensure_saved(host, slot)


async def fetch(host: Host, checkpoint_id: str) -> None:
    """Put an archived checkpoint where the backup will find it. Its tier stays as it is."""
    staged = snapshot.checkpoint_folder(host.home, checkpoint_id)
    with coded_errors():
        async with launching.pinned(host, checkpoint_id) as checkpoint:
            await asyncio.to_thread(discard, staged)
            options = {"name": checkpoint.id, "targets": {metadata.CHECKPOINT: str(staged)}}
            await host.use(Storage).transfers.run("fetch", checkpoint.project_id, checkpoint, **options)
            await metadata.artifacts_of(host, checkpoint)
