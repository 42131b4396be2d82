"""Joins the archive to the lifecycle."""

from __future__ import annotations

import asyncio
import contextlib
import logging

import sqlalchemy as sa

from torpor.core.feature import Feature
from torpor.core.host import Host
from torpor.core.slots import Slot
from torpor.core.tasks import Job
from torpor.errors import TorporError
from torpor.features.storage import collecting, pressure, retention
from torpor.features.storage.archiving import Archiver
from torpor.features.storage.transfers import Transfers
from torpor.records import archived, checkpoints
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.database import after_commit
from torpor.records.sandboxes import SandboxRecord

_SOON_SECONDS = 1  # so that a burst of changes causes one check
_GC_RETRY_SECONDS = 900

log = logging.getLogger(__name__)


class Storage(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.transfers = Transfers(host)
        self.archiver = Archiver(self.transfers)
        self._archiving: Job | None = None
        self._collecting: Job | None = None

    async def start(self) -> None:
        if not self.host.cluster.shared:  # in a fleet, `Fleet.start` has already checked the archive
            await self.transfers.check()

    async def started(self) -> None:
        self._archiving = self.host.tasks.job(self.archiver.step)
        self._collecting = self.host.tasks.job(self._collect)
        self.host.tasks.job(self._retain)
        if self.host.cluster.shared:
            self.host.tasks.spawn(self._tidy())

    async def _tidy(self) -> None:
        """Tidy this host's home at intervals.

        Only a fleet's leader collects, but each host has its own artifacts.
        """
        while True:
            await asyncio.sleep(max(_GC_RETRY_SECONDS, self.transfers.settings.gc_delay))
            with contextlib.suppress(TorporError):
                await collecting.tidy_home(self.transfers)

    async def close(self) -> None:
        await self.transfers.workers.close()

    async def _retain(self) -> float | None:
        return await retention.step(self.host, self.transfers.settings)

    def look_again(self) -> None:
        """Check now for what to archive or collect, since other hosts have changed the records."""
        for job in filter(None, (self._archiving, self._collecting)):
            job.run_by()

    async def _collect(self) -> float | None:
        if not self.host.cluster.leads():
            return None
        try:
            return await collecting.step(self.transfers)
        except TorporError as error:
            log.warning("the archive was not collected: %s", error)
            return self.host.clock.now() + _GC_RETRY_SECONDS

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if before is not None:
            self._archive_soon()

    def _archive_soon(self) -> None:
        if self._archiving is not None:
            self._archiving.run_by(self.host.clock.now() + _SOON_SECONDS)

    async def archive(self, slot: Slot) -> None:
        await self.archiver.sink(slot.record.checkpoint_id or "", why="asked", locked=slot)

    async def fetch_checkpoint(self, checkpoint: CheckpointRecord) -> None:
        seeds = await self.host.records.read(lambda connection: checkpoints.alike(connection, checkpoint))
        await self.transfers.fetch(
            checkpoint, [each for each in seeds if self.host.checkpoints.folder(each).exists()]
        )
        self._archive_soon()

    async def fetch_artifact(self, project_id: str, digest: str) -> None:
        await self.transfers.fetch_artifact(project_id, digest)

    def checkpoint_removed(self, connection: sa.Connection, checkpoint: CheckpointRecord) -> None:
        now = self.host.clock.now()
        archived.disown(connection, checkpoint.id, now)
        if (collector := self._collecting) is not None:
            due = pressure.next_check(self.transfers, now + pressure.gc_delay(self.transfers))
            after_commit(connection, lambda: collector.run_by(due))
