"""Links a question to the earlier one that it repeats, after a fork, a promotion or a rollback."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from torpor.features.approvals.asks import GuestAsk
from torpor.records import approvals, events
from torpor.records.approvals import ApprovalKind, Status, table
from torpor.records.sandboxes import SandboxRecord


def of(connection: sa.Connection, record: SandboxRecord, token: str, ask: GuestAsk) -> dict[str, Any]:
    """The fields that mark a new approval as a repeat, if it is one."""
    promotions = sa.select(events.table.c.data, events.table.c.at).where(
        events.table.c.sandbox_id == record.id, events.table.c.kind == "promoted"
    )
    copies = table.c.asker == token
    if ask.key is not None:
        near = table.c.sandbox_id.in_([record.id, record.source_id or ""])
        copies |= near & (table.c.key == ask.key) & (table.c.kind == ApprovalKind.INSIDE)
    earlier = [each for each in approvals.where(connection, copies) if each.project_id == record.project_id]
    if not earlier:  # after a rollback to before the question, a new process asks it
        alike = table.c.sandbox_id == record.id, table.c.binding == ask.binding()
        last = approvals.latest(connection, *alike, table.c.delivered_at.is_not(None))
        if last is None or not last.undone:
            return {}
        earlier = [last]
    own = [each for each in earlier if each.sandbox_id == record.id]
    promotion = connection.execute(promotions.order_by(events.table.c.id.desc()).limit(1)).first()
    if promotion and not (own and own[-1].created_at > promotion.at):
        origin = promotion.data["fork"]
    else:  # its own line comes before a sibling that happened to ask first
        origin = record.id if own else record.source_id or earlier[-1].sandbox_id
    return {
        "previous_id": ([each for each in earlier if each.sandbox_id == origin] or own or earlier)[-1].id,
        "from_sandbox_id": None if origin == record.id else origin,
        "may_have_run": any(each.status is Status.APPROVED and each.delivered_at for each in earlier),
    }
