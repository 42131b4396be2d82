"""Groups of sandboxes, and their checkpoints. A member's own row says which group it is in."""

from __future__ import annotations

import dataclasses
from typing import Any

import sqlalchemy as sa

from torpor.records import sandboxes
from torpor.records.member import Member
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.schema import Serial, metadata

table = sa.Table(
    "groups",
    metadata,
    sa.Column("number", Serial, primary_key=True),
    sa.Column("id", sa.String, nullable=False, unique=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("name", sa.String),
    sa.Column("labels", sa.JSON, nullable=False),
    sa.Column("source_id", sa.String),
    sa.Column("agent_id", sa.String),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("terminated_at", sa.Double),
    sa.Index("ix_groups_name", "project_id", "name", unique=True),
)
checkpoint_table = sa.Table(
    "group_checkpoints",
    metadata,
    sa.Column("number", Serial, primary_key=True),
    sa.Column("id", sa.String, nullable=False, unique=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("group_id", sa.String, nullable=False, index=True),
    sa.Column("name", sa.String),
    sa.Column("kind", sa.String, nullable=False),
    sa.Column("members", sa.JSON, nullable=False),
    sa.Column("agent_id", sa.String),
    sa.Column("created_at", sa.Double, nullable=False),
)


@dataclasses.dataclass(frozen=True)
class GroupRecord:
    id: str
    project_id: str
    created_at: float
    name: str | None = None  # cleared when it is terminated
    labels: dict[str, str] = dataclasses.field(default_factory=dict)
    source_id: str | None = None  # the group that it was forked from
    agent_id: str | None = None  # the agent key that made it; None if an admin did
    terminated_at: float | None = None
    number: int = 0


@dataclasses.dataclass(frozen=True)
class SavedMember:
    sandbox_id: str
    checkpoint_id: str
    life: str | None  # None if it had no processes


@dataclasses.dataclass(frozen=True)
class GroupCheckpointRecord:
    id: str
    project_id: str
    group_id: str
    name: str | None
    kind: str
    members: dict[str, SavedMember]  # by alias
    agent_id: str | None
    created_at: float
    number: int = 0


def where(
    connection: sa.Connection,
    *conditions: sa.ColumnElement[bool],
    limit: int | None = None,
    lock: bool = False,
) -> list[GroupRecord]:
    query = table.select().where(*conditions).order_by(table.c.number).limit(limit)
    rows = connection.execute(query.with_for_update() if lock else query)
    return [GroupRecord(**row._asdict()) for row in rows]


def get(connection: sa.Connection, group_id: str, *, lock: bool = False) -> GroupRecord | None:
    return next(iter(where(connection, table.c.id == group_id, lock=lock)), None)


def _checkpoint_from_row(row: sa.Row[Any]) -> GroupCheckpointRecord:
    values = row._asdict()
    values["members"] = {alias: SavedMember(**each) for alias, each in row.members.items()}
    return GroupCheckpointRecord(**values)


def checkpoints(connection: sa.Connection, group_id: str) -> list[GroupCheckpointRecord]:
    query = checkpoint_table.select().where(checkpoint_table.c.group_id == group_id)
    rows = connection.execute(query.order_by(checkpoint_table.c.number))
    return list(map(_checkpoint_from_row, rows))


def insert(connection: sa.Connection, record: GroupRecord | GroupCheckpointRecord) -> None:
    into = table if isinstance(record, GroupRecord) else checkpoint_table
    values = dataclasses.asdict(record)
    del values["number"]
    connection.execute(into.insert(), values)


def end(connection: sa.Connection, group_id: str, now: float) -> None:
    connection.execute(table.update().where(table.c.id == group_id), {"name": None, "terminated_at": now})
    connection.execute(checkpoint_table.delete().where(checkpoint_table.c.group_id == group_id))


def members(connection: sa.Connection, *group_ids: str) -> list[SandboxRecord]:
    """The members of these groups that have not been terminated, oldest first."""
    box = sandboxes.table.c
    return sandboxes.where(connection, box.group_id.in_(group_ids), box.state != State.TERMINATED)


def member(record: SandboxRecord) -> Member:
    assert record.member is not None
    return record.member


def life(record: SandboxRecord) -> str:
    """Names the run of a member's processes that the other members hold connections to.

    It changes when the member alone is given other processes, and not when the whole group is.
    """
    generation, kept = member(record).kept_life or (None, "")
    return kept if generation == record.generation else f"{record.id}.{record.generation}"
