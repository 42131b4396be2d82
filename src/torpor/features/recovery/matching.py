"""Matches an outbound request to the recorded one that it repeats, in the `effects` table.

A recovery puts the guest back to before it made some requests. Their rows then wait, and each answers the
first request that is like it. While the replay repeats calls that were answered, a request is also like one
that differs from it in its body alone, as by a timestamp.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import sqlalchemy as sa

from torpor.errors import ConflictError
from torpor.features.recovery.allowance import ROW_BYTES, Allowance
from torpor.features.recovery.bodies import StoredBody
from torpor.features.recovery.unrecorded import IS_MARK
from torpor.records import approvals, journal
from torpor.records.journal import EffectState, effects

_WORTH_RETRYING = (408, 409, 425, 429)


@dataclasses.dataclass(frozen=True)
class Effect:
    """One recorded request, with its outcome if that is known."""

    id: str
    key: str | None
    is_new: bool = False
    outcome: dict[str, Any] | None = None
    body: StoredBody = dataclasses.field(default_factory=StoredBody)
    differs: bool = False  # it stands in for a request that is not quite the same


def _from_row(row: sa.Row[Any]) -> Effect:
    journal.require_readable(row.version)
    return Effect(row.id, row.key, False, row.outcome, StoredBody(row.body, row.body_file))


def get(connection: sa.Connection, effect_id: str) -> Effect | None:
    row = connection.execute(effects.select().where(effects.c.id == effect_id)).first()
    return _from_row(row) if row else None


def claim(
    connection: sa.Connection,
    fresh: dict[str, Any],
    allowance: Allowance,
    place: str,
    repeating: tuple[float, float] | None,
    since: float,
) -> Effect:
    """Find the row of the earlier request that this one repeats, or else insert `fresh`.

    `place` is a digest of its method and URL, and `repeating` is `JournalState.repeating`. Lost requests
    from before `since` are too old to be repeated now.
    """

    def first(*conditions: sa.ColumnElement[bool], newest: bool = False) -> sa.Row[Any] | None:
        order = effects.c.number.desc() if newest else effects.c.number
        query = effects.select().where(effects.c.sandbox_id == fresh["sandbox_id"], *conditions)
        return connection.execute(query.order_by(order).limit(1)).first()

    alike, waiting = effects.c.fingerprint == fresh["fingerprint"], effects.c.use == EffectState.WAITING
    row = first(effects.c.ticket == fresh["ticket"], alike) if fresh["ticket"] else None
    same_key = effects.c.key == fresh["key"], effects.c.host == fresh["host"]
    if row is None and fresh["keyed"] and (latest := first(*same_key, newest=True)):
        if latest.fingerprint != fresh["fingerprint"]:
            message = "this Idempotency-Key was used with another method, URL or body; use a new key"
            raise ConflictError(message, code="idempotency_key_reused")
        status = (latest.outcome or {}).get("status", 0)
        row = first(*same_key, waiting) or (None if status >= 500 or status in _WORTH_RETRYING else latest)
    elif (
        row is None and fresh["use"] is EffectState.OPEN
    ):  # a program that draws its keys at random draws others now
        row = first(alike, waiting)
    if differs := row is None and fresh["use"] is EffectState.OPEN:
        lost = waiting, ~IS_MARK, effects.c.host == fresh["host"]
        if repeating:
            near = *lost, effects.c.at.between(*repeating)
            row = first(*near, effects.c.outcome["place"].as_string() == place) or first(*near)
        elif first(*lost, effects.c.at > since):
            yes_at = approvals.unbound_yes_at(connection, fresh["sandbox_id"])
            row = None if yes_at is None else first(*lost, effects.c.at > max(since, yes_at))
    if row is None:
        allowance.require_room(ROW_BYTES)
        connection.execute(effects.insert(), fresh)
        return Effect(fresh["id"], fresh["key"], is_new=True)
    if row.use == EffectState.WAITING and fresh["use"] is EffectState.OPEN:
        taken = {"use": EffectState.OPEN, "ticket": fresh["ticket"]}
        connection.execute(effects.update().where(effects.c.number == row.number), taken)
    return dataclasses.replace(_from_row(row), differs=differs)


def rewind(connection: sa.Connection, sandbox_id: str) -> None:
    """Mark the requests made since the checkpoint as waiting for the restored guest to repeat them."""
    made = effects.c.sandbox_id == sandbox_id, effects.c.use != EffectState.RESERVED
    connection.execute(effects.update().where(*made), {"use": EffectState.WAITING})
