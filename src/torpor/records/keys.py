"""API keys. A row holds a key's digest, never the key."""

from __future__ import annotations

import dataclasses

import sqlalchemy as sa

from torpor.records.schema import metadata

table = sa.Table(
    "api_keys",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False, index=True),
    sa.Column("digest", sa.String, nullable=False, unique=True),
    sa.Column("name", sa.String, nullable=False),
    sa.Column("role", sa.String, nullable=False),
    sa.Column("egress", sa.JSON),
    sa.Column("secrets", sa.JSON, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("expires_at", sa.Double),
    sa.Column("revoked_at", sa.Double),
    sa.Column("last_used_at", sa.Double),
    sa.Column("session_of", sa.String),
)
_SELECT = sa.select(*(column for column in table.c if column.name != "digest")).order_by(table.c.created_at)


@dataclasses.dataclass(frozen=True)
class KeyRecord:
    id: str
    project_id: str
    name: str
    role: str
    egress: list[str] | None
    secrets: list[str]
    created_at: float
    expires_at: float | None = None
    revoked_at: float | None = None
    last_used_at: float | None = None
    session_of: str | None = None  # for a session: the id of the key that opened it, or `local`

    def status(self, now: float) -> str:
        if self.revoked_at is not None:
            return "revoked"
        return "expired" if self.expires_at is not None and self.expires_at <= now else "active"


def insert(connection: sa.Connection, key: KeyRecord, digest: str) -> None:
    connection.execute(table.insert(), vars(key) | {"digest": digest})


def where(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[KeyRecord]:
    return [KeyRecord(**row._asdict()) for row in connection.execute(_SELECT.where(*conditions))]


def update(connection: sa.Connection, among: sa.ColumnElement[bool], **values: float) -> list[str]:
    return list(connection.scalars(table.update().where(among).values(values).returning(table.c.id)))
