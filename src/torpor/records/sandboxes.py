"""The row of each sandbox."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

import sqlalchemy as sa

from torpor.errors import ConflictError
from torpor.records.member import Member
from torpor.records.schema import Serial, metadata
from torpor.records.spec import GuestBuild, Spec


class State(enum.StrEnum):
    RUNNING = "running"
    SLEEPING = "sleeping"
    PAUSED = "paused"
    STOPPED = "stopped"
    FAILED = "failed"
    TERMINATED = "terminated"


RESTING = (State.SLEEPING, State.PAUSED)
WITH_MEMORY = (State.RUNNING, *RESTING)  # in these it stays on the runtime's build that it booted with


class Tier(enum.StrEnum):
    MEMORY = "memory"
    DISK = "disk"
    ARCHIVE = "archive"


table = sa.Table(
    "sandboxes",
    metadata,
    sa.Column("number", Serial, primary_key=True),
    sa.Column("id", sa.String, nullable=False, unique=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("name", sa.String),
    sa.Column("state", sa.String, nullable=False),
    sa.Column("tier", sa.String),
    sa.Column("saved", sa.Boolean, nullable=False),
    sa.Column("reason", sa.Text),
    sa.Column("host", sa.String, nullable=False),
    sa.Column("epoch", sa.BigInteger, nullable=False),
    sa.Column("generation", sa.BigInteger, nullable=False),
    sa.Column("instance_id", sa.String),
    sa.Column("checkpoint_id", sa.String, index=True),
    sa.Column("source_id", sa.String),
    sa.Column("spec", sa.JSON, nullable=False),
    sa.Column("build", sa.JSON, nullable=False),
    sa.Column("labels", sa.JSON, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("changed_at", sa.Double, nullable=False),
    sa.Column("expires_at", sa.Double, index=True),
    sa.Column("sink_at", sa.Double, index=True),
    sa.Column("wake_at", sa.Double, index=True),
    sa.Column("autosave_id", sa.String),
    sa.Column("files_saved_at", sa.Double),
    sa.Column("warning", sa.Text),
    sa.Column("agent_id", sa.String),
    sa.Column("migrating", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("wakes_for_job", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("group_id", sa.String, index=True),
    sa.Column("member", sa.JSON(none_as_null=True)),
    sa.Index("ix_sandboxes_name", "project_id", "name"),
    sa.Index("ix_sandboxes_state", "state", "tier"),
)
# The labels again, as rows that an index can serve.
label_table = sa.Table(
    "labels",
    metadata,
    sa.Column("sandbox_id", sa.String, primary_key=True),
    sa.Column("key", sa.String, primary_key=True),
    sa.Column("value", sa.String, nullable=False),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Index("ix_labels_value", "project_id", "key", "value"),
)


@dataclasses.dataclass(frozen=True)
class SandboxRecord:
    id: str
    project_id: str
    host: str
    spec: Spec
    build: GuestBuild
    created_at: float
    changed_at: float  # when it entered its state
    name: str | None = None
    labels: dict[str, str] = dataclasses.field(default_factory=dict)
    state: State = State.RUNNING
    tier: Tier | None = None  # set while resting or stopped
    saved: bool = False  # whether `checkpoint_id` holds its present state
    reason: str | None = None
    epoch: int = 1  # grows with every write, and a write with an old one is refused
    generation: int = 1  # grows when its processes are replaced
    instance_id: str | None = None
    checkpoint_id: str | None = None  # the latest checkpoint that its state descends from
    source_id: str | None = None  # the sandbox that it was forked from
    expires_at: float | None = None
    sink_at: float | None = None
    wake_at: float | None = None
    autosave_id: str | None = None  # its files as saved in the background, if newer than `checkpoint_id`
    files_saved_at: float | None = None  # the moment of its newest saved files
    warning: str | None = None  # what it lost, from a start after a failure until its next start or rollback
    agent_id: str | None = None  # the agent key that made it; None if an admin did
    # The daemon put it to sleep only to run it again: on another host, or on this one after a restart.
    # It keeps its place in quotas and its run timeout. Its `wake_at` is 0, which wakes it on any host.
    migrating: bool = False
    wakes_for_job: bool = False  # whether idle sleep has set its `wake_at`
    number: int = 0
    group_id: str | None = None
    member: Member | None = None  # its place in that group


class SandboxFields(TypedDict, total=False):
    """The fields of `SandboxRecord` that an update may set."""

    host: str
    spec: Spec
    build: GuestBuild
    changed_at: float
    name: str | None
    labels: dict[str, str]
    state: State
    tier: Tier | None
    saved: bool
    reason: str | None
    generation: int
    instance_id: str | None
    checkpoint_id: str | None
    expires_at: float | None
    sink_at: float | None
    wake_at: float | None
    autosave_id: str | None
    files_saved_at: float | None
    warning: str | None
    migrating: bool
    wakes_for_job: bool
    member: Member


def _from_row(row: sa.Row[Any]) -> SandboxRecord:
    values = row._asdict()
    values.update(state=State(row.state), tier=row.tier and Tier(row.tier))
    values.update(spec=Spec.model_validate(row.spec), build=GuestBuild.model_validate(row.build))
    values.update(member=row.member and Member.model_validate(row.member))
    return SandboxRecord(**values)


def _to_row(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value.model_dump() if isinstance(value, Spec | GuestBuild | Member) else value
        for key, value in values.items()
    }


def where(
    connection: sa.Connection, *conditions: sa.ColumnElement[bool], limit: int | None = None
) -> list[SandboxRecord]:
    query = table.select().where(*conditions).order_by(table.c.number).limit(limit)
    return [_from_row(row) for row in connection.execute(query)]


_by_id = table.select().where(table.c.id == sa.bindparam("id"))
_update = table.update().where(table.c.id == sa.bindparam("own"), table.c.epoch == sa.bindparam("seen"))


def get(connection: sa.Connection, sandbox_id: str) -> SandboxRecord | None:
    row = connection.execute(_by_id, {"id": sandbox_id}).first()
    return _from_row(row) if row else None


def named(connection: sa.Connection, project_id: str, name: str) -> SandboxRecord | None:
    """The sandbox with this name, if any. A name is free again once its sandbox is terminated."""
    found = where(
        connection, table.c.project_id == project_id, table.c.name == name, table.c.state != State.TERMINATED
    )
    return found[0] if found else None


def last_named(connection: sa.Connection, project_id: str, name: str) -> SandboxRecord | None:
    """The newest sandbox with this name, even a terminated one."""
    query = table.select().where(table.c.project_id == project_id, table.c.name == name)
    row = connection.execute(query.order_by(table.c.number.desc()).limit(1)).first()
    return _from_row(row) if row else None


def insert(connection: sa.Connection, record: SandboxRecord) -> SandboxRecord:
    refuse_taken_name(connection, record.project_id, record.name, record.id)
    values = _to_row({key: value for key, value in vars(record).items() if key != "number"})
    number = connection.execute(table.insert().returning(table.c.number), values).scalar_one()
    _index_labels(connection, record)
    return dataclasses.replace(record, number=number)


def update(
    connection: sa.Connection, record: SandboxRecord, **changes: Unpack[SandboxFields]
) -> SandboxRecord:
    """Write the changes, unless somebody else has written since `record` was read."""
    epoch = record.epoch + 1
    if "name" in changes:
        refuse_taken_name(connection, record.project_id, changes["name"], record.id)
    row = _to_row(changes) | {"epoch": epoch, "own": record.id, "seen": record.epoch}
    if connection.execute(_update, row).rowcount != 1:
        raise ConflictError(
            "another owner has changed it", code="stale_epoch", retryable=True, sandbox_id=record.id
        )
    record = dataclasses.replace(record, epoch=epoch, **changes)
    if "labels" in changes:
        connection.execute(label_table.delete().where(label_table.c.sandbox_id == record.id))
        _index_labels(connection, record)
    return record


@dataclasses.dataclass(frozen=True)
class BuildInUse:
    runtime: str
    version: str  # empty if it is not known
    sandboxes: int


def count_by_build(connection: sa.Connection) -> list[BuildInUse]:
    """How many sandboxes stay on each version of a runtime until they are stopped."""
    parts = (table.c.build[key].as_string().label(key) for key in ("runtime", "version"))
    builds = sa.select(*parts).where(table.c.state.in_(WITH_MEMORY)).subquery()
    rows = connection.execute(sa.select(*builds.c, sa.func.count()).group_by(*builds.c))
    return [BuildInUse(row[0], row[1] or "", row[2]) for row in rows]


def refuse_taken_name(connection: sa.Connection, project_id: str, name: str | None, own_id: str) -> None:
    if name is None:
        return
    holder = named(connection, project_id, name) or get(connection, name)  # an id would hide the name
    if holder and holder.id != own_id and holder.project_id == project_id:
        raise ConflictError(
            f"the name {name!r} belongs to sandbox {holder.id}; choose another, or pass if_exists='get'",
            code="name_taken",
            sandbox_id=holder.id,
        )


def _index_labels(connection: sa.Connection, record: SandboxRecord) -> None:
    own = {"sandbox_id": record.id, "project_id": record.project_id}
    if record.labels:
        connection.execute(
            label_table.insert(), [own | {"key": k, "value": v} for k, v in record.labels.items()]
        )
