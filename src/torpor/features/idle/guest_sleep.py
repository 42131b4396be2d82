"""Carries out a sleep that a guest asks for, and bounds what its sleeps make the host store."""

from __future__ import annotations

import asyncio

from torpor.core.events import PAGE
from torpor.core.host import Host
from torpor.core.idempotency import Receipt
from torpor.core.lifecycle import resting
from torpor.features.storage.feature import Storage
from torpor.records import checkpoints
from torpor.records.events import EventRecord, Filter
from torpor.records.sandboxes import SandboxRecord, Tier
from torpor.units import MIB

_BURST = 10  # sleeps within as many seconds; then one a second
_ARCHIVED = "archived_by_guest"


async def sleep(
    host: Host, record: SandboxRecord, tier: Tier, wake_after: float | None, receipt: Receipt[SandboxRecord]
) -> SandboxRecord:
    # Each sleep leaves a receipt, and rows in the meter that are kept for good.
    if len(await _lately(host, record, "slept", _BURST)) >= _BURST:
        await asyncio.sleep(1)
    if tier is Tier.ARCHIVE:  # which keeps what has been superseded for a time
        sent = await _lately(host, record, _ARCHIVED, host.use(Storage).transfers.settings.gc_delay)
        if len(sent) == PAGE or sum(each.data["size_bytes"] for each in sent) >= record.spec.disk_mb * MIB:
            tier = Tier.DISK
    slept = await resting.sleep(
        host, record.id, tier=tier, wake_after=wake_after, why="guest", receipt=receipt
    )
    if tier is Tier.ARCHIVE and (
        saved := await host.records.read(lambda c: checkpoints.get(c, slept.checkpoint_id or ""))
    ):
        host.events.note(record.project_id, record.id, _ARCHIVED, {"size_bytes": saved.size_bytes})
    return slept


async def _lately(host: Host, record: SandboxRecord, kind: str, seconds: float) -> list[EventRecord]:
    only = Filter(kinds=(kind,), since=host.clock.now() - seconds)
    return await host.events.page(record.project_id, record.id, 0, PAGE, only, last=True)
