"""A volume's size: the limit on record, and the ledger through which its writers keep to it."""

from __future__ import annotations

import asyncio
import contextlib
from pathlib import Path

import sqlalchemy as sa

from torpor.core import principal
from torpor.core.host import Host, coded_errors
from torpor.core.idempotency import Receipt, no_receipt
from torpor.errors import ConflictError, LimitError
from torpor.features.volumes import store
from torpor.records.volumes import VolumeRecord, table
from torpor.runtime import quota
from torpor.units import MIB


async def ledger(host: Host, volume_id: str) -> Path:
    """Make the volume's ledger agree with its record, and return the ledger's path."""
    path, size = store.ledgers(host) / volume_id, sa.select(table.c.size_mb).where(table.c.id == volume_id)
    async with host.locks[f"volume/{volume_id}"]:
        size_mb = await host.records.read(lambda connection: connection.scalar(size))
        await asyncio.to_thread(quota.set_limit, path, size_mb and size_mb * MIB)
    return path


async def refresh_ledgers(host: Host) -> None:
    """Make every ledger agree with its record, in case a crash cut a resize short."""
    for path in list(store.ledgers(host).glob("vol*")):
        with contextlib.suppress(OSError):
            await ledger(host, path.name)


async def resize(
    host: Host,
    project_id: str,
    name: str,
    size_mb: int,
    receipt: Receipt[VolumeRecord] = no_receipt,
    *,
    only: str | None = None,
) -> VolumeRecord:
    def write(connection: sa.Connection) -> VolumeRecord:
        volume = store.require(connection, project_id, name, lock=True, only=only)
        principal.require_agent_made(volume.agent_id, f"the volume {name}", "resize")
        store.require_here(host, volume)
        connection.execute(table.update().where(table.c.id == volume.id), {"size_mb": size_mb})
        host.events.add(connection, project_id, None, "volume_updated", {"volume": name, "size_mb": size_mb})
        receipt(connection, volume := store.require(connection, project_id, name))
        return volume

    async def run() -> VolumeRecord:
        volume = await host.records.write(write)
        await ledger(host, volume.id)
        return volume

    with coded_errors():
        return await host.tasks.shielded(run())


async def used_bytes(host: Host, volume: VolumeRecord) -> int:
    try:
        return await asyncio.to_thread(quota.count, store.require_here(host, volume))
    except OSError as error:
        message = f"the volume {volume.name} cannot be measured: {error.strerror}"
        raise ConflictError(message, code="volume_unavailable") from error


def charge(host: Host, volume: VolumeRecord, size: int) -> None:
    """Charge one of the daemon's own writes to the volume, once `ledger` has been called. This blocks."""
    paths = store.ledgers(host) / volume.id, store.root(host) / volume.id
    with contextlib.closing(quota.Quota(*paths)) as limit:
        try:
            limit.charge(size)
        except quota.QuotaError:
            message = f"the volume {volume.name} is full; remove some files, or raise its size_mb"
            raise LimitError(message, code="disk_full") from None
