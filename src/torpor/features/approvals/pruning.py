"""Deletes a guest's old unanswered questions, to bound the space that they take."""

from __future__ import annotations

import sqlalchemy as sa

from torpor.records.approvals import ApprovalKind, Status, exhibit_table, table
from torpor.units import MIB

LAPSED = table.c.status.in_([Status.EXPIRED, Status.CANCELLED])
KEPT_EXHIBIT_BYTES = 16 * MIB


def prune(connection: sa.Connection, sandbox_id: str, kept: int) -> None:
    """Keep the latest `kept` that have lapsed, and the guarded files and output of the latest few."""
    lapsed = table.c.sandbox_id == sandbox_id, table.c.kind != ApprovalKind.OUTSIDE, LAPSED
    exhibit = exhibit_table.c
    size = sa.select(sa.func.sum(sa.func.length(exhibit.content))).where(exhibit.approval_id == table.c.id)
    query = sa.select(table.c.id, table.c.due_at, size.scalar_subquery()).where(*lapsed)
    total = 0
    for number, (approval_id, due_at, stored) in enumerate(
        connection.execute(query.order_by(table.c.number.desc())).all()
    ):
        total += stored or 0
        if stored is not None and (total > KEPT_EXHIBIT_BYTES or number >= kept):
            connection.execute(exhibit_table.delete().where(exhibit.approval_id == approval_id))
        if number >= kept and due_at is None:  # otherwise its sandbox is still owed a wake
            connection.execute(table.delete().where(table.c.id == approval_id))
