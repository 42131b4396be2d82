"""The fleet's implementation of `Cluster`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import sqlalchemy as sa

from torpor.core.cluster import Cluster
from torpor.core.slots import Slot
from torpor.features.fleet.placement import detour
from torpor.records import checkpoints, copies, hosts, sandboxes
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.hosts import HostState
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import Spec

if TYPE_CHECKING:
    from torpor.features.fleet.feature import Fleet

_NOTIFY_SECONDS = 10


class FleetCluster(Cluster):
    shared = True
    poll_seconds = 0.25

    def __init__(self, fleet: Fleet) -> None:
        super().__init__(fleet.records)
        self._fleet, self._name, self._replicator = fleet, fleet.host.name, fleet.replicator

    async def open(self) -> None:
        await self._fleet.set_state(HostState.UP)

    async def load_slot(self, slot: Slot) -> None:
        await self._fleet.migration.load(slot)

    def owns(self, sandbox_id: sa.ColumnElement[str] | None = None) -> sa.ColumnElement[bool]:
        mine = sandboxes.table.c.host == self._name
        return mine if sandbox_id is None else sa.exists().where(sandboxes.table.c.id == sandbox_id, mine)

    def tends(self, sandbox_id: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
        """The owner tends a sandbox until it is terminated, and the leader afterwards."""
        living = sa.exists().where(sandboxes.table.c.id == sandbox_id, hosts.UNENDED)
        return (living & self.owns(sandbox_id)) | (~living if self.leads() else sa.false())

    def holds(self) -> sa.ColumnElement[bool]:
        return checkpoints.table.c.id.in_(copies.held_by(self._name))

    def leads(self) -> bool:
        return self._fleet.leads

    def may_send(self) -> bool:
        """Nothing leaves without the lease, since another host may be running the same sandbox by then."""
        return self._fleet.lease.holds

    def is_forwarded(self) -> bool:
        return (call := detour.get()) is not None and call.forwarded

    async def place(self, project_id: str, spec: Spec, checkpoint: CheckpointRecord | None) -> None:
        await self._fleet.placement.new(project_id, spec, checkpoint)

    async def lent(self, source_id: str) -> tuple[SandboxRecord, str] | None:
        return await self._fleet.placement.lent(source_id)

    async def share_checkpoint(self, checkpoint: CheckpointRecord) -> None:
        await self._replicator.share(checkpoint)

    async def share_aside(
        self, slot: Slot, checkpoint: CheckpointRecord, wanted: Callable[[], bool] = lambda: True
    ) -> None:
        await self._replicator.share_aside(slot, checkpoint, wanted)

    async def share_build(self, record: SandboxRecord) -> None:
        await self._replicator.share_build(record)

    async def share_artifacts(self, project_id: str, digests: Iterable[str]) -> None:
        await self._replicator.share_artifacts(project_id, digests)

    async def share_file(self, project_id: str, path: Path) -> None:
        await self._replicator.share_file(project_id, path)

    async def fetch_file(self, project_id: str, path: Path) -> None:
        await self._replicator.fetch_file(project_id, path)

    async def fetch_artifact(self, project_id: str, digest: str) -> None:
        await self._replicator.fetch_artifact(project_id, digest)

    async def secret_changed(self, project_id: str, name: str) -> None:
        """A guest whose host misses the message gets the change at its next wake."""
        box, head = sandboxes.table.c, {"type": "secret", "project": project_id, "name": name}
        running = box.project_id == project_id, box.state == State.RUNNING, box.host != self._name
        query = sa.select(box.host).where(*running, box.spec["secrets"].as_string().contains(f'"{name}"'))
        names = await self._records.read(lambda connection: connection.scalars(query.distinct()).all())
        await asyncio.gather(*(self._fleet.link.tell(each, head, _NOTIFY_SECONDS) for each in names))
