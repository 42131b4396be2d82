"""Pages of sandboxes. The work follows the size of the page, and not the number of sandboxes."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import sqlalchemy as sa

from torpor.records import sandboxes
from torpor.records.sandboxes import SandboxRecord, State, label_table, table

sa.Index("ix_sandboxes_page", table.c.project_id, table.c.state, table.c.number)
sa.Index("ix_sandboxes_source_id", table.c.source_id)


def page(
    connection: sa.Connection,
    project_id: str,
    *conditions: sa.ColumnElement[bool],
    states: Collection[State],
    labels: Mapping[str, str],
    limit: int,
    newest_first: bool = False,
) -> list[SandboxRecord]:
    matches = [(label_table.c.key == key) & (label_table.c.value == value) for key, value in labels.items()]
    labelled = (sa.exists().where(label_table.c.sandbox_id == table.c.id, match) for match in matches)
    wanted = sa.select(table.c.number, table.c.state).where(*conditions, *labelled)
    holders = sa.select(label_table.c.sandbox_id).where(label_table.c.project_id == project_id)
    for match in matches:
        ids = connection.scalars(holders.where(match).limit(limit + 1)).all()
        if len(ids) <= limit:  # a rare label leads straight to its rows
            numbers = [
                n for n, state in connection.execute(wanted.where(table.c.id.in_(ids))) if state in states
            ]
            break
    else:  # the index is in order only within one state, so each state gives its own first rows
        firsts = wanted.where(table.c.project_id == project_id, table.c.state == sa.bindparam("state"))
        firsts = firsts.order_by(table.c.number.desc() if newest_first else table.c.number).limit(limit)
        numbers = [n for state in set(states) for n in connection.scalars(firsts, {"state": state})]
    found = sandboxes.where(connection, table.c.number.in_(sorted(numbers, reverse=newest_first)[:limit]))
    return found[::-1] if newest_first else found
