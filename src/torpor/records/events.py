"""The append-only trail of what happened to each sandbox."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from torpor.records.schema import Serial, metadata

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
    sa.Index("ix_events_kind", "project_id", "kind", "id"),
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


@dataclasses.dataclass(frozen=True)
class Filter:
    kinds: tuple[str, ...] = ()
    since: float | None = None
    until: float | None = None
    before: int | None = None

    def conditions(self) -> Iterator[sa.ColumnElement[bool]]:
        if self.kinds:
            yield table.c.kind.in_(self.kinds)
        if self.since is not None:
            yield table.c.at >= self.since
        if self.until is not None:
            yield table.c.at < self.until
        if self.before is not None:
            yield table.c.id < self.before


EVERYTHING = Filter()


def page(
    connection: sa.Connection,
    project_id: str,
    sandbox_id: str | None,
    after: int,
    limit: int,
    only: Filter = EVERYTHING,
    *,
    last: bool = False,
) -> list[EventRecord]:
    """The first `limit` that match, or with `last` the last. Either way, oldest first."""
    owner = table.c.project_id == project_id if sandbox_id is None else table.c.sandbox_id == sandbox_id
    query = table.select().where(owner, table.c.id > after, *only.conditions()).limit(limit)
    rows = connection.execute(query.order_by(table.c.id.desc() if last else table.c.id))
    found = [EventRecord(*row) for row in rows if row.project_id == project_id]
    return found[::-1] if last else found
