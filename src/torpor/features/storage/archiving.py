"""Moves checkpoints, and the sandboxes that rest on them, from `disk` to `archive`.

A checkpoint's record says `disk` for as long as its folder may exist, so a crash at any step leaves it due.
"""

from __future__ import annotations

import asyncio
import logging
import shutil

import sqlalchemy as sa

from torpor import faults
from torpor.checkpoints.artifacts import discard
from torpor.core.host import coded_errors
from torpor.core.lifecycle import launching
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.slots import Slot
from torpor.errors import DamagedError, NotFoundError, TorporError
from torpor.features.storage.transfers import Transfers
from torpor.records import archived, checkpoints, copies, parts, sandboxes
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import SandboxRecord, State, Tier

_CHECK_SECONDS = 60  # others fill the disk too
_BUSY_SECONDS = 5
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 5, 900

log = logging.getLogger(__name__)


class Archiver:
    def __init__(self, transfers: Transfers) -> None:
        self._transfers, self._host, self._settings = transfers, transfers.host, transfers.settings
        self._postponed: dict[str, float] = {}  # checkpoints that are in use or damaged, and until when
        self._retry_seconds = 0.0
        self._retry_at = 0.0
        self.problem: str | None = None

    async def step(self) -> float | None:
        """Archive the checkpoint that has gone unused for longest, if its age or the disk calls for that."""
        now = self._host.clock.now()
        if now < self._retry_at:
            return self._retry_at
        self._postponed = {name: until for name, until in self._postponed.items() if until > now}
        oldest, held_bytes = await self._host.records.read(self._oldest_unused)
        if oldest is None:
            return min(self._postponed.values(), default=None)
        checkpoint_id, since = oldest
        due = since + self._settings.disk_tier_time
        if due > now and not self._pressed(held_bytes):
            return min(due, now + _CHECK_SECONDS, *self._postponed.values())
        try:
            with coded_errors():
                await self.sink(checkpoint_id, why="age" if due <= now else "disk pressure")
            self._retry_seconds, self.problem = 0, None
        except NotFoundError:
            self._postponed[checkpoint_id] = now + _BUSY_SECONDS
        except TorporError as error:
            log.warning("checkpoint %s stays on disk: %s", checkpoint_id, error)
            self.problem = error.message
            if isinstance(error, DamagedError):  # the others need not wait for this one
                self._postponed[checkpoint_id] = now + _LAST_RETRY_SECONDS
            else:
                self._retry_seconds = min(
                    2 * self._retry_seconds or _FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS
                )
                self._retry_at = self._host.clock.now() + self._retry_seconds
        return now

    def _oldest_unused(self, connection: sa.Connection) -> tuple[tuple[str, float] | None, int]:
        point, box = checkpoints.table.c, sandboxes.table.c
        # A guest in memory is about to need its checkpoint, and a running one is about to supersede it.
        passing = sa.and_(box.state == State.RUNNING, point.kind.in_(checkpoints.TRANSIENT))
        wanted: sa.ColumnElement[bool] = sa.exists().where(
            box.checkpoint_id == point.id, sa.or_(box.tier == Tier.MEMORY, passing)
        )
        # An autosave is either the base of the next, or is deleted when its sandbox goes to the archive.
        last_files = box.id == point.sandbox_id, box.autosave_id == point.id, box.state == State.FAILED
        wanted |= (point.kind == checkpoints.CheckpointKind.AUTOSAVE) & ~sa.exists().where(*last_files)
        since = sa.func.coalesce(archived.table.c.since, point.created_at)
        joined = checkpoints.table.outerjoin(archived.table, archived.table.c.checkpoint_id == point.id)
        free = self._host.cluster.holds(), ~wanted, point.id.not_in(list(self._postponed))
        row = connection.execute(
            sa.select(point.id, since).select_from(joined).where(*free).order_by(since).limit(1)
        ).first()
        held = 0
        if self._settings.disk_tier_size is not None:
            here, ready = (
                self._host.cluster.holds(),
                sa.exists().where(box.checkpoint_id == point.id, box.saved),
            )
            held = (
                connection.scalar(sa.select(sa.func.sum(point.size_bytes)).where(here, ready, point.memory))
                or 0
            )
            held += parts.total(connection, sa.select(point.id).where(here))
        return (row[0], row[1]) if row else None, int(held)

    def _pressed(self, held_bytes: int) -> bool:
        if self._settings.disk_tier_size is not None and held_bytes > self._settings.disk_tier_size:
            return True
        return shutil.disk_usage(self._host.checkpoints.root).free < self._settings.disk_tier_min_free

    async def sink(self, checkpoint_id: str, *, why: str, locked: Slot | None = None) -> None:
        """Upload a checkpoint, record the new tier, and remove the local folder.

        `locked` is a sandbox whose lock the caller holds. Without one, no wake waits for the upload.
        """
        host = self._host
        async with launching.pinned(host, checkpoint_id) as checkpoint:
            try:
                new_bytes = await self._transfers.save(checkpoint)
            except TorporError as error:
                if locked is not None or error.message != self.problem:
                    failure = {"checkpoint": checkpoint.id, "code": error.code, "reason": error.message}
                    host.events.note(checkpoint.project_id, checkpoint.sandbox_id, "archive_failed", failure)
                raise
            await host.records.write(lambda connection: archived.update(connection, checkpoint_id, since=0))
            data = {"tier": Tier.ARCHIVE, "checkpoint": checkpoint_id, "new_bytes": new_bytes, "why": why}
            if locked is not None:
                await self._record(locked, checkpoint, data)
            else:
                for sandbox in await self._standing_on(checkpoint):
                    async with host.slots.locked(sandbox.id) as slot:
                        await self._record(slot, checkpoint, data)
            faults.point("archive-recorded")
            if not await self._drop_folder(checkpoint, locked):
                self._postponed[checkpoint_id] = host.clock.now() + _BUSY_SECONDS

    async def _record(self, slot: Slot, checkpoint: CheckpointRecord, data: dict[str, object]) -> None:
        if slot.record.tier is Tier.DISK and slot.record.checkpoint_id == checkpoint.id:
            await commit(self._host, Change(slot, "sank", data, tier=Tier.ARCHIVE))

    async def _standing_on(self, checkpoint: CheckpointRecord) -> list[SandboxRecord]:
        standing = (sandboxes.table.c.checkpoint_id == checkpoint.id) & self._host.cluster.owns()
        return await self._host.records.read(lambda connection: sandboxes.where(connection, standing))

    async def _drop_folder(self, checkpoint: CheckpointRecord, locked: Slot | None) -> bool:
        """Remove an archived checkpoint's folder. False if it is in use.

        Whoever reads a folder has pinned it, or holds the lock of a sandbox that stands on it.
        """
        host = self._host
        async with self._transfers.lock_for(checkpoint.id):
            slots = [host.slots.get(each.id) for each in await self._standing_on(checkpoint)]
            if host.pinned[checkpoint.id] > 1 or any(
                s and s is not locked and s.lock.locked() for s in slots
            ):
                return False
            aside = host.checkpoints.set_aside(checkpoint.id)
            faults.point("archive-folder-dropped")
            await asyncio.to_thread(discard, aside)
            host.ready.review()
            await host.records.write(lambda connection: copies.drop(connection, checkpoint.id, host.name))
        return True
