"""The ports of sandboxes that are open to clients."""

from __future__ import annotations

import dataclasses

import sqlalchemy as sa

from torpor.records.schema import metadata

table = sa.Table(
    "listeners",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("sandbox_id", sa.String, nullable=False),
    sa.Column("port", sa.Integer, nullable=False),
    sa.Column("tcp", sa.Boolean, nullable=False),
    sa.Column("public", sa.Boolean, nullable=False),
    sa.Column("host_header", sa.String),
    sa.Column("address", sa.String, nullable=False),
    sa.Column("host_port", sa.Integer, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("agent_id", sa.String),
    sa.Index("ix_listeners_port", "sandbox_id", "port", "tcp", unique=True),
)


@dataclasses.dataclass(frozen=True)
class ListenerRecord:
    id: str  # its token is derived from this and the operator's key, and is stored nowhere
    project_id: str
    sandbox_id: str
    port: int  # in the guest
    tcp: bool
    public: bool
    host_header: str | None
    address: str  # with `host_port`, where clients connect
    host_port: int
    created_at: float
    agent_id: str | None = None  # the agent key that made it; None if an admin did


def where(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[ListenerRecord]:
    return [ListenerRecord(**row._asdict()) for row in connection.execute(table.select().where(*conditions))]


def put(connection: sa.Connection, listener: ListenerRecord) -> None:
    connection.execute(table.delete().where(table.c.id == listener.id))
    connection.execute(table.insert(), vars(listener))
