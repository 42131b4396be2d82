"""Limits what a project may run and store. The check is in the transaction, so it holds across a fleet."""

from __future__ import annotations

import sqlalchemy as sa
from pydantic import BaseModel, Field

from torpor.core.feature import Feature
from torpor.core.host import Host
from torpor.errors import LimitError
from torpor.records import checkpoints, sandboxes
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.quotas import table
from torpor.records.sandboxes import SandboxRecord, State
from torpor.settings import Section, Size
from torpor.units import MIB, format_size


class QuotaSettings(Section):
    """The default quotas, for each project that has none of its own."""

    quota_running: int | None = Field(default=None, ge=0)
    quota_memory: Size | None = None
    quota_stored: Size | None = None


class Amounts(BaseModel):
    running: int | None = Field(default=None, description="Sandboxes.")
    memory_bytes: int | None = Field(default=None, description="The sum of their `memory_mb`.")
    stored_bytes: int | None = Field(default=None, description="Of checkpoints, before deduplication.")


class Quotas(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        given = QuotaSettings.load()
        self._default = Amounts(
            running=given.quota_running, memory_bytes=given.quota_memory, stored_bytes=given.quota_stored
        )
        self._any = True  # False spares a single host without quotas every query

    async def start(self) -> None:
        first = await self.host.records.read(lambda c: c.scalar(sa.select(table.c.project_id).limit(1)))
        self._any = first is not None or self.host.cluster.shared

    def of(self, connection: sa.Connection, project_id: str) -> Amounts:
        row = self._any and connection.execute(table.select().where(table.c.project_id == project_id)).first()
        if not row:
            return self._default
        return self._default.model_copy(
            update={k: v for k, v in row._asdict().items() if v is not None and k != "project_id"}
        )

    def set(self, connection: sa.Connection, project_id: str, changes: dict[str, int | None]) -> None:
        self._any = True
        this = table.c.project_id == project_id
        if not connection.execute(
            table.update().where(this).values(project_id=project_id, **changes)
        ).rowcount:
            connection.execute(table.insert().values(project_id=project_id, **changes))
        self.host.events.add(connection, project_id, None, "quota_changed", changes)

    async def before_start(
        self, record: SandboxRecord, checkpoint: CheckpointRecord | None, count: int
    ) -> None:
        """Check the quotas early, so that no guest starts in vain. The transaction checks them again."""
        is_new = self.host.slots.get(record.id) is None
        if not count or not (is_new or _is_down(record)) or not (self._any or self._default != Amounts()):
            return

        def check(connection: sa.Connection) -> None:
            quota = self.of(connection, record.project_id)
            _check_running(connection, record.project_id, quota, count, record.spec.memory_mb)
            if is_new:
                _check_stored(connection, record.project_id, quota)

        await self.host.records.read(check)

    def created(self, connection: sa.Connection, record: SandboxRecord) -> None:
        quota = self.of(connection, record.project_id)
        _check_running(connection, record.project_id, quota)
        _check_stored(connection, record.project_id, quota)

    def row_updated(self, connection: sa.Connection, before: SandboxRecord, after: SandboxRecord) -> None:
        grows = _is_down(before) or after.spec.memory_mb > before.spec.memory_mb
        if grows and after.state is State.RUNNING:
            _check_running(connection, after.project_id, self.of(connection, after.project_id))

    def checkpoint_added(self, connection: sa.Connection, checkpoint: CheckpointRecord) -> None:
        """Check the storage quota for a checkpoint that was asked for.

        One that a pause, a migration or a recovery needs is never refused, since that would lose state.
        """
        if checkpoint.kind in (CheckpointKind.MANUAL, CheckpointKind.GUEST, CheckpointKind.IMAGE):
            _check_stored(connection, checkpoint.project_id, self.of(connection, checkpoint.project_id))


def _is_down(record: SandboxRecord) -> bool:
    """Whether the sandbox does not count as running. One that is migrating does count."""
    return record.state is not State.RUNNING and not record.migrating


def running(connection: sa.Connection, project_id: str) -> tuple[int, int]:
    box = sandboxes.table.c
    query = sa.select(sa.func.count(), sa.func.sum(box.spec["memory_mb"].as_integer()))
    runs = (box.state == State.RUNNING) | ((box.state == State.SLEEPING) & box.migrating)
    count, size = connection.execute(query.where(box.project_id == project_id, runs)).one()
    return count, int(size or 0) * MIB


def stored(connection: sa.Connection, project_id: str) -> int:
    point = checkpoints.table.c
    return int(
        connection.scalar(sa.select(sa.func.sum(point.held_bytes)).where(point.project_id == project_id)) or 0
    )


def _exceeded(project_id: str, would: str, quota: object, advice: str) -> LimitError:
    message = f"project {project_id} would have {would}, and its quota is {quota}; {advice}"
    return LimitError(message, code="quota_exceeded")


def _check_running(
    connection: sa.Connection, project_id: str, quota: Amounts, more: int = 0, memory_mb: int = 0
) -> None:
    """Check the quotas on running sandboxes, as if `more` of `memory_mb` each ran too."""
    if quota.running is None and quota.memory_bytes is None:
        return
    (count, size), advice = running(connection, project_id), "pause or terminate a sandbox"
    count, size = count + more, size + more * memory_mb * MIB
    if quota.running is not None and count > quota.running:
        raise _exceeded(project_id, f"{count} running sandboxes", quota.running, advice)
    if quota.memory_bytes is not None and size > quota.memory_bytes:
        raise _exceeded(project_id, f"{format_size(size)} of memory", format_size(quota.memory_bytes), advice)


def _check_stored(connection: sa.Connection, project_id: str, quota: Amounts) -> None:
    if quota.stored_bytes is not None and (size := stored(connection, project_id)) > quota.stored_bytes:
        would, advice = f"{format_size(size)} stored", "delete checkpoints or terminate resting sandboxes"
        raise _exceeded(project_id, would, format_size(quota.stored_bytes), advice)
