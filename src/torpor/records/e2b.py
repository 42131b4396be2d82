"""What E2B's API remembers and the core has no place for, and the queries that only it makes."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from torpor.records import listing, sandboxes
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.schema import metadata

EXTRA = "e2b"  # in `Spec.extra`
_VERSION = 1


class E2bKind(enum.StrEnum):
    TEMPLATE = "template"  # by image: its build's id and variables, and its sandboxes' size
    UPLOAD = "upload"  # by key and the client's hash: the digest in the cache
    SECRET = "secret"  # by name: its version and metadata


notes = sa.Table(
    "e2b_notes",
    metadata,
    sa.Column("project_id", sa.String, primary_key=True),
    sa.Column("kind", sa.String, primary_key=True),
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("data", sa.JSON, nullable=False),
)
# Which keys have been given an access token to which sandboxes. The tokens are derived, not stored.
holders = sa.Table(
    "e2b_holders",
    metadata,
    sa.Column("sandbox_id", sa.String, primary_key=True),
    sa.Column("key_id", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
)


def _of(project_id: str, kind: E2bKind) -> sa.ColumnElement[bool]:
    return (notes.c.project_id == project_id) & (notes.c.kind == kind)


def get(connection: sa.Connection, project_id: str, kind: E2bKind, name: str) -> dict[str, Any]:
    query = sa.select(notes.c.data).where(_of(project_id, kind), notes.c.name == name)
    return connection.scalar(query) or {}


def put(
    connection: sa.Connection, project_id: str, kind: E2bKind, name: str, data: Mapping[str, Any]
) -> None:
    remove(connection, project_id, kind, name)
    row = {"project_id": project_id, "kind": kind, "name": name, "data": {**data, "version": _VERSION}}
    connection.execute(notes.insert(), row)


def remove(connection: sa.Connection, project_id: str, kind: E2bKind, name: str) -> None:
    connection.execute(notes.delete().where(_of(project_id, kind), notes.c.name == name))


def has_holder(connection: sa.Connection, sandbox_id: str, key_id: str) -> bool:
    query = holders.select().where(holders.c.sandbox_id == sandbox_id, holders.c.key_id == key_id)
    return connection.execute(query).first() is not None


def add_holder(connection: sa.Connection, record: SandboxRecord, key_id: str) -> None:
    if not has_holder(connection, record.id, key_id):
        row = {"sandbox_id": record.id, "key_id": key_id, "project_id": record.project_id}
        connection.execute(holders.insert(), row)


def prune_holders(connection: sa.Connection) -> None:
    table = sandboxes.table
    ended = sa.exists().where(table.c.id == holders.c.sandbox_id, table.c.state == State.TERMINATED)
    connection.execute(holders.delete().where(ended))


def page(
    connection: sa.Connection,
    project_id: str,
    *,
    states: Sequence[State],
    labels: Mapping[str, str],
    template: str | None,
    since: float | None,
    ascending: bool,
    cursor: int | None,
    limit: int,
) -> list[SandboxRecord]:
    table = sandboxes.table
    conditions: list[sa.ColumnElement[bool]] = []
    if template is not None:
        asked, image = table.c.spec["extra", EXTRA, "template"], table.c.spec["image"]
        conditions.append(sa.func.coalesce(asked.as_string(), image.as_string()) == template)
    if since is not None:
        conditions.append(table.c.created_at >= since)
    if cursor is not None:
        conditions.append(table.c.number > cursor if ascending else table.c.number < cursor)
    return listing.page(
        connection,
        project_id,
        *conditions,
        states=states,
        labels=labels,
        limit=limit,
        newest_first=not ascending,
    )
