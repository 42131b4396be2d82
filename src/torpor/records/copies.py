"""What a fleet keeps where: which hosts have a checkpoint's folder, and what else is in shared storage."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from torpor.records import checkpoints
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import Tier
from torpor.records.schema import metadata

table = sa.Table(
    "copies",
    metadata,
    sa.Column("checkpoint_id", sa.String, primary_key=True),
    sa.Column("host", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("sandbox_id", sa.String, nullable=False, index=True),
    sa.Column("drop_at", sa.Double),  # set once the checkpoint is gone
    sa.Index("ix_copies_host", "host", "drop_at"),
)
# The processor that a checkpoint with memory was written on.
needs = sa.Table(
    "checkpoint_needs",
    metadata,
    sa.Column("checkpoint_id", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("cpu", sa.JSON, nullable=False),
)
# Artifacts and the journal's files. `name` is that of a manifest in the archive.
files = sa.Table(
    "shared_files",
    metadata,
    sa.Column("project_id", sa.String, primary_key=True),
    sa.Column("label", sa.String, primary_key=True),
    sa.Column("name", sa.String, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
)


def held_by(host: str) -> sa.Select[Any]:
    return sa.select(table.c.checkpoint_id).where(table.c.host == host)


def holders(connection: sa.Connection, checkpoint_id: str | None) -> set[str]:
    return set(connection.scalars(sa.select(table.c.host).where(table.c.checkpoint_id == checkpoint_id)))


def add(connection: sa.Connection, checkpoint: CheckpointRecord, host: str) -> None:
    if host not in holders(connection, checkpoint.id):
        row = {"project_id": checkpoint.project_id, "sandbox_id": checkpoint.sandbox_id}
        connection.execute(table.insert(), row | {"checkpoint_id": checkpoint.id, "host": host})


def drop(connection: sa.Connection, checkpoint_id: str, host: str) -> None:
    """Record that a host's folder has gone.

    If no host has one now, the checkpoint's tier becomes `archive`. A single host has no rows here, and its
    folder is the only one.
    """
    connection.execute(table.delete().where(table.c.checkpoint_id == checkpoint_id, table.c.host == host))
    if not holders(connection, checkpoint_id):
        checkpoints.update(connection, checkpoint_id, tier=Tier.ARCHIVE)
