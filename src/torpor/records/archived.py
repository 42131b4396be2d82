"""Which checkpoints have a copy in the archive. A row is written before its manifest, and removed after it.

So a collection deletes only manifests that these records have disowned, never those of another home.
"""

from __future__ import annotations

import enum
from typing import Any

import sqlalchemy as sa

from torpor.records import checkpoints
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.schema import metadata


class CopyState(enum.StrEnum):
    BEGUN = "begun"
    COMPLETE = "complete"
    UNWANTED = "unwanted"  # its checkpoint is gone


table = sa.Table(
    "archived",
    metadata,
    sa.Column("checkpoint_id", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("copy", sa.String, nullable=False, index=True),
    # When the local folder was last needed, or when the copy became unwanted.
    sa.Column("since", sa.Double, nullable=False),
    sa.Column("borrowed", sa.Boolean),  # a repair found it, and another home may own it
)


def copy_of(connection: sa.Connection, checkpoint_id: str) -> CopyState | None:
    found = connection.scalar(sa.select(table.c.copy).where(table.c.checkpoint_id == checkpoint_id))
    return CopyState(found) if found else None


def begin(connection: sa.Connection, checkpoint: CheckpointRecord) -> None:
    if copy_of(connection, checkpoint.id) is None:
        row = {"checkpoint_id": checkpoint.id, "project_id": checkpoint.project_id}
        connection.execute(table.insert(), row | {"copy": CopyState.BEGUN, "since": checkpoint.created_at})


def update(connection: sa.Connection, checkpoint_id: str, **changes: Any) -> None:
    connection.execute(table.update().where(table.c.checkpoint_id == checkpoint_id), changes)


def disown(connection: sa.Connection, checkpoint_id: str, now: float) -> None:
    """Mark a checkpoint's manifest for the next collection. A borrowed one is only forgotten."""
    connection.execute(table.delete().where(table.c.checkpoint_id == checkpoint_id, table.c.borrowed))
    update(connection, checkpoint_id, copy=CopyState.UNWANTED, since=now)


def ids(connection: sa.Connection, project_id: str, copy: CopyState) -> list[str]:
    chosen = table.c.project_id == project_id, table.c.copy == copy
    return list(connection.scalars(sa.select(table.c.checkpoint_id).where(*chosen)))


def complete(connection: sa.Connection, project_id: str) -> list[CheckpointRecord]:
    chosen = sa.select(table.c.checkpoint_id).where(table.c.copy == CopyState.COMPLETE)
    own = checkpoints.table.c.project_id == project_id
    return checkpoints.where(connection, own, checkpoints.table.c.id.in_(chosen))
