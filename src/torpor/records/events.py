"""The append-only trail of what happened to each sandbox."""

from __future__ import annotations

import dataclasses
from typing import Any

import sqlalchemy as sa

from torpor.records.database import Serial, metadata

table = sa.Table(
    "events",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("sandbox_id", sa.String),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("kind", sa.String, nullable=False),
    sa.Column("actor", sa.String, nullable=False),
    sa.Column("data", sa.JSON, nullable=False),
    sa.Index("ix_events_sandbox", "sandbox_id", "id"),
    sa.Index("ix_events_project", "project_id", "id"),
)


@dataclasses.dataclass(frozen=True)
class EventRecord:
    id: int
    project_id: str
    sandbox_id: str | None
    at: float
    kind: str
    actor: str
    data: dict[str, Any]


def page(
    connection: sa.Connection, project_id: str, sandbox_id: str | None, after: int, limit: int
) -> list[EventRecord]:
    owner = table.c.project_id == project_id if sandbox_id is None else table.c.sandbox_id == sandbox_id
    query = table.select().where(owner, table.c.id > after).order_by(table.c.id).limit(limit)
    return [EventRecord(**row._asdict()) for row in connection.execute(query) if row.project_id == project_id]
