"""A limit in bytes on the events that a guest can cause by itself. The oldest of each kind are deleted."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from torpor.records.events import table
from torpor.units import MIB

DROPPED = "events_dropped"  # one for each sandbox, with the number that have gone of each kind
KEPT_BYTES = 8 * MIB  # of each kind, so that a flood of one pushes out no other
KINDS = frozenset(
    (
        *("approval_cancelled", "approval_expired", "asked", "diverged", "egress_denied", "out_of_memory"),
        "archived_by_guest",
        *("outcome_unknown", "process_limit", "recovered", "save_failed", "slept", "webhook_failed", "woke"),
    )
)

_ROW_BYTES = 256  # beside its data, with its share of the indexes
_STEP = MIB  # added to one kind between two trims
_TRACKED = 4096


class EventLimits:
    def __init__(self) -> None:
        self._added: OrderedDict[tuple[str, str], int] = OrderedDict()  # since the last trim, latest last

    def count(self, sandbox_id: str, kind: str, data: Mapping[str, Any]) -> bool:
        """Count a committed event, and return whether it is time for a `trim`."""
        if kind not in KINDS:
            return False
        added = self._added.pop((sandbox_id, kind), 0) + _ROW_BYTES + len(json.dumps(data, default=str))
        if added < _STEP:
            self._added[sandbox_id, kind] = added
            if len(self._added) > _TRACKED:
                self._added.popitem(last=False)
        return added >= _STEP


def trim(connection: sa.Connection, sandbox_id: str, kind: str) -> dict[str, int] | None:
    """Delete a sandbox's oldest events of one kind. If any go, return the data of the new `DROPPED` event."""
    own, size = table.c.sandbox_id == sandbox_id, sa.func.length(sa.cast(table.c.data, sa.Text))
    newer = sa.func.sum(size + _ROW_BYTES).over(order_by=table.c.id.desc()).label("bytes")
    rows = sa.select(table.c.id, newer).where(own, table.c.kind == kind).subquery()
    old = table.c.id.in_(sa.select(rows.c.id).where(rows.c.bytes > KEPT_BYTES))
    if not (count := connection.execute(table.delete().where(old)).rowcount):
        return None
    former = table.delete().where(own, table.c.kind == DROPPED).returning(table.c.data)
    counts: dict[str, int] = connection.scalar(former) or {}
    return counts | {kind: counts.get(kind, 0) + count}
