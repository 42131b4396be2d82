"""Secrets. A value is stored only sealed."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import sqlalchemy as sa

from torpor.records.schema import metadata

table = sa.Table(
    "secrets",
    metadata,
    sa.Column("project_id", sa.String, primary_key=True),
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("hosts", sa.JSON, nullable=False),
    sa.Column("header", sa.String, nullable=False),
    sa.Column("basic_user", sa.String),
    sa.Column("env", sa.String),
    sa.Column("placeholder", sa.String, nullable=False),
    sa.Column("sealed", sa.LargeBinary, nullable=False),
    sa.Column("updated_at", sa.Double, nullable=False),
)


@dataclasses.dataclass(frozen=True)
class SecretRecord:
    """A secret without its value, and so safe to show."""

    project_id: str
    name: str
    hosts: list[str]
    header: str
    basic_user: str | None
    env: str | None
    placeholder: str
    updated_at: float


def read(
    connection: sa.Connection, project_id: str, names: Collection[str] | None = None
) -> dict[str, tuple[SecretRecord, bytes]]:
    """The project's secrets by name, each with its sealed value."""
    query = table.select().where(table.c.project_id == project_id).order_by(table.c.name)
    found = {}
    for row in connection.execute(query if names is None else query.where(table.c.name.in_(names))):
        values = row._asdict()
        sealed = values.pop("sealed")
        found[row.name] = SecretRecord(**values), sealed
    return found


def put(connection: sa.Connection, record: SecretRecord, sealed: bytes) -> None:
    remove(connection, record.project_id, record.name)
    connection.execute(table.insert(), vars(record) | {"sealed": sealed})


def remove(connection: sa.Connection, project_id: str, name: str) -> None:
    connection.execute(table.delete().where(table.c.project_id == project_id, table.c.name == name))
