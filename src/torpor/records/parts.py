"""The files that hold each checkpoint, so that bytes which several share are counted once.

They count for the oldest checkpoint that has them, as its `held_bytes`, and pass to the next when it goes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from torpor.records.schema import metadata

_BATCH = 500

table = sa.Table(
    "checkpoint_parts",
    metadata,
    sa.Column("checkpoint_id", sa.String, primary_key=True),
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("number", sa.BigInteger, nullable=False),  # its checkpoint's
    sa.Column("size_bytes", sa.BigInteger, nullable=False),
    sa.Index("ix_checkpoint_parts_name", "project_id", "name", "number"),
)


def holders(connection: sa.Connection, project_id: str, names: Sequence[str]) -> dict[str, int]:
    """For each of these parts that the project has, the number of the checkpoint that it counts for."""
    found: dict[str, int] = {}
    for start in range(0, len(names), _BATCH):
        rows = [(name,) for name in names[start : start + _BATCH]]
        wanted = sa.values(sa.column("name", sa.String), name="wanted").data(rows).cte("wanted")
        same = table.c.project_id == project_id, table.c.name == wanted.c.name
        oldest = sa.select(sa.func.min(table.c.number)).where(*same).scalar_subquery()
        held = connection.execute(sa.select(wanted.c.name, oldest))
        found |= {name: number for name, number in held if number is not None}
    return found


def add(
    connection: sa.Connection, checkpoint_id: str, project_id: str, number: int, sizes: Mapping[str, int]
) -> None:
    own = {"checkpoint_id": checkpoint_id, "project_id": project_id, "number": number}
    if sizes:
        connection.execute(
            table.insert(), [own | {"name": n, "size_bytes": size} for n, size in sizes.items()]
        )


def remove(connection: sa.Connection, checkpoint_id: str) -> Counter[int]:
    """Forget a checkpoint's parts. Returns the bytes that pass to others, by their checkpoints' numbers."""
    other, passed = table.alias().c, Counter[int]()
    same = other.project_id == table.c.project_id, other.name == table.c.name, other.number != table.c.number
    oldest = sa.select(sa.func.min(other.number)).where(*same).scalar_subquery()
    own = table.c.checkpoint_id == checkpoint_id
    for number, size, heir in connection.execute(
        sa.select(table.c.number, table.c.size_bytes, oldest).where(own)
    ):
        if heir is not None and heir > number:
            passed[heir] += size
    connection.execute(table.delete().where(own))
    return passed


def total(connection: sa.Connection, checkpoint_ids: sa.Select[str]) -> int:
    """The bytes that these checkpoints hold together."""
    columns = table.c.project_id, table.c.name, table.c.size_bytes
    distinct = sa.select(*columns).where(table.c.checkpoint_id.in_(checkpoint_ids)).distinct().subquery()
    return int(connection.scalar(sa.select(sa.func.sum(distinct.c.size_bytes))) or 0)
