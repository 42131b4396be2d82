"""Webhook messages that have not been delivered yet."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from torpor.records.schema import metadata

table = sa.Table(
    "outbox",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("message", sa.JSON, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("due_at", sa.Double, nullable=False, index=True),
)
# No host sends a receiver anything before its gate opens.
gates = sa.Table(
    "webhook_gates",
    metadata,
    sa.Column("receiver", sa.String, primary_key=True),  # a digest of its URL, which may be a secret
    sa.Column("opens_at", sa.Double, nullable=False),
)


def opens_at(connection: sa.Connection, receiver: str) -> float:
    return connection.scalar(sa.select(gates.c.opens_at).where(gates.c.receiver == receiver)) or 0


def set_gate(connection: sa.Connection, receiver: str, moment: float) -> None:
    if not connection.execute(
        gates.update().where(gates.c.receiver == receiver), {"opens_at": moment}
    ).rowcount:
        connection.execute(gates.insert(), {"receiver": receiver, "opens_at": moment})


def claim(connection: sa.Connection, now: float, until: float, most: int) -> list[sa.Row[Any]]:
    """Take the messages that are due, by putting them off to `until`.

    That keeps other hosts away, and survives a crash in mid-send.
    """
    due = table.select().where(table.c.due_at <= now).order_by(table.c.due_at).limit(most)
    lease = table.update().values(due_at=until)
    return [
        row
        for row in connection.execute(due).all()
        if connection.execute(lease.where(table.c.id == row.id, table.c.due_at == row.due_at)).rowcount
    ]


def next_due(connection: sa.Connection, receiver: str) -> float | None:
    soonest: float | None = connection.scalar(sa.select(sa.func.min(table.c.due_at)))
    return None if soonest is None else max(soonest, opens_at(connection, receiver))
