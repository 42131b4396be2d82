"""Volumes, and the claims that sandboxes have on them."""

from __future__ import annotations

import dataclasses
import enum

import sqlalchemy as sa

from torpor.records.schema import metadata


class Access(enum.StrEnum):
    WRITE = "write"
    READ = "read"  # keeps writers out
    FOLLOW = "follow"  # a fork's: it reads beside a writer


table = sa.Table(
    "volumes",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("name", sa.String, nullable=False),
    sa.Column("host", sa.String, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("size_mb", sa.Integer),
    sa.Column("agent_id", sa.String),
    sa.Index("ix_volumes_name", "project_id", "name", unique=True),
)
claims = sa.Table(
    "volume_claims",
    metadata,
    sa.Column("sandbox_id", sa.String, primary_key=True),
    sa.Column("volume_id", sa.String, primary_key=True, index=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("access", sa.String, nullable=False),
)
# Deleted volumes whose files have yet to go.
deleted = sa.Table(
    "deleted_volumes",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
)


@dataclasses.dataclass(frozen=True)
class VolumeRecord:
    id: str
    project_id: str
    name: str
    host: str
    created_at: float
    size_mb: int | None = None  # None for one that was made before volumes had sizes
    agent_id: str | None = None  # the agent key that made it; None if an admin did
    users: dict[str, Access] = dataclasses.field(default_factory=dict)  # by sandbox id


def where(
    connection: sa.Connection, *conditions: sa.ColumnElement[bool], lock: bool = False
) -> list[VolumeRecord]:
    """The volumes that meet the conditions.

    With `lock`, nobody else claims or deletes them before this transaction ends.
    """
    query = table.select().where(*conditions).order_by(table.c.name)
    rows = connection.execute(query.with_for_update() if lock else query)
    found = {row.id: VolumeRecord(**row._asdict()) for row in rows}
    theirs = claims.c.volume_id.in_(sa.select(table.c.id).where(*conditions))
    for claim in connection.execute(claims.select().where(theirs).order_by(claims.c.sandbox_id)):
        if claim.volume_id in found:
            found[claim.volume_id].users[claim.sandbox_id] = Access(claim.access)
    return list(found.values())


def named(
    connection: sa.Connection, project_id: str, name: str, *, lock: bool = False
) -> VolumeRecord | None:
    found = where(connection, table.c.project_id == project_id, table.c.name == name, lock=lock)
    return found[0] if found else None
