"""The tree of checkpoints."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

import sqlalchemy as sa

from torpor.errors import ConflictError
from torpor.records import sandboxes
from torpor.records.sandboxes import State, Tier
from torpor.records.schema import Serial, metadata
from torpor.records.spec import GuestBuild, Spec


class CheckpointKind(enum.StrEnum):
    MANUAL = "manual"
    GUEST = "guest"  # a manual one that the guest took itself; it ends with its sandbox, named or not
    FORK = "fork"
    ASK = "ask"  # taken for an approval; the latest few are kept
    PROMOTE = "promote"
    UNDO = "undo"  # what a rollback or a promotion replaced
    # These last only while they are some sandbox's `checkpoint_id`.
    PAUSE = "pause"
    STOP = "stop"
    AUTO = "auto"
    DELETED = "deleted"
    AUTOSAVE = "autosave"  # a sandbox's files, saved in the background; it is in no history


TRANSIENT = (CheckpointKind.PAUSE, CheckpointKind.STOP, CheckpointKind.AUTO, CheckpointKind.DELETED)
UNLISTED = (CheckpointKind.DELETED, CheckpointKind.AUTOSAVE)

table = sa.Table(
    "checkpoints",
    metadata,
    sa.Column("number", Serial, primary_key=True),
    sa.Column("id", sa.String, nullable=False, unique=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("sandbox_id", sa.String, nullable=False, index=True),
    sa.Column("parent_id", sa.String, index=True),
    sa.Column("name", sa.String),
    sa.Column("kind", sa.String, nullable=False),
    sa.Column("memory", sa.Boolean, nullable=False),
    sa.Column("tier", sa.String, nullable=False),
    sa.Column("size_bytes", sa.BigInteger, nullable=False),
    sa.Column("digest", sa.String, nullable=False),
    sa.Column("spec", sa.JSON, nullable=False),
    sa.Column("build", sa.JSON, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("agent_id", sa.String),
    sa.Index("ix_checkpoints_name", "project_id", "name"),
)
# Checkpoints that the whole project finds by name. A guest's names count in its own sandbox alone.
SHARED_NAME = table.c.name.is_not(None) & (table.c.kind != CheckpointKind.GUEST)


@dataclasses.dataclass(frozen=True)
class CheckpointRecord:
    id: str
    project_id: str
    sandbox_id: str
    parent_id: str | None
    name: str | None
    kind: CheckpointKind
    memory: bool  # False for files alone
    size_bytes: int
    digest: str  # of its manifest, which holds the digest of each file
    spec: Spec
    build: GuestBuild
    created_at: float
    tier: Tier = Tier.DISK
    agent_id: str | None = None  # the agent key that took it by hand, or else that made its sandbox
    number: int = 0


def _from_row(row: sa.Row[Any]) -> CheckpointRecord:
    values: dict[str, Any] = row._asdict() | {"kind": CheckpointKind(row.kind), "tier": Tier(row.tier)}
    values.update(spec=Spec.model_validate(row.spec), build=GuestBuild.model_validate(row.build))
    return CheckpointRecord(**values)


def where(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[CheckpointRecord]:
    return list(
        map(_from_row, connection.execute(table.select().where(*conditions).order_by(table.c.number)))
    )


_by_id = table.select().where(table.c.id == sa.bindparam("id"))


def get(connection: sa.Connection, checkpoint_id: str) -> CheckpointRecord | None:
    row = connection.execute(_by_id, {"id": checkpoint_id}).first()
    return _from_row(row) if row else None


def refuse_taken_name(connection: sa.Connection, sandbox_id: str, name: str | None) -> None:
    if name is not None and where(connection, table.c.sandbox_id == sandbox_id, table.c.name == name):
        raise ConflictError(
            f"it already has a checkpoint named {name!r}; delete that one, or choose another name",
            code="name_taken",
            sandbox_id=sandbox_id,
        )


def insert(connection: sa.Connection, record: CheckpointRecord) -> None:
    refuse_taken_name(connection, record.sandbox_id, record.name)
    values = vars(record) | {"spec": record.spec.model_dump(), "build": record.build.model_dump()}
    del values["number"]
    connection.execute(table.insert(), values)


def update(connection: sa.Connection, checkpoint_id: str, **changes: Any) -> None:
    connection.execute(table.update().where(table.c.id == checkpoint_id), changes)


def history(connection: sa.Connection, sandbox: sandboxes.SandboxRecord) -> list[CheckpointRecord]:
    """The sandbox's own checkpoints and those that it descends from, oldest first."""
    own = sa.or_(table.c.sandbox_id == sandbox.id, table.c.id == sandbox.checkpoint_id)
    line = sa.select(table.c.id, table.c.parent_id).where(own).cte(recursive=True)
    line = line.union(sa.select(table.c.id, table.c.parent_id).join(line, table.c.id == line.c.parent_id))
    return where(connection, table.c.id.in_(sa.select(line.c.id)), table.c.kind.not_in(UNLISTED))


def autosaves(connection: sa.Connection, sandbox_id: str) -> list[CheckpointRecord]:
    """A sandbox's background saves, newest last. An older one remains only while it is being read."""
    return where(connection, table.c.sandbox_id == sandbox_id, table.c.kind == CheckpointKind.AUTOSAVE)


def unneeded(connection: sa.Connection, among: sa.ColumnElement[bool]) -> list[CheckpointRecord]:
    """The checkpoints that are kept by no name, no living owner and no sandbox's present state.

    An autosave stays for the next to build on, until there is one or its sandbox has gone to the archive.
    """
    living = sa.select(sandboxes.table.c.id).where(sandboxes.table.c.state != State.TERMINATED)
    current = living.where(sandboxes.table.c.checkpoint_id == table.c.id).exists()
    owned = living.where(sandboxes.table.c.id == table.c.sandbox_id).exists()
    box, other = sandboxes.table.c, table.alias().c
    later = (
        other.sandbox_id == table.c.sandbox_id,
        other.kind == CheckpointKind.AUTOSAVE,
        other.number > table.c.number,
    )
    archived = sa.exists().where(box.id == table.c.sandbox_id, box.tier == Tier.ARCHIVE)
    spent = (table.c.kind == CheckpointKind.AUTOSAVE) & (sa.exists().where(*later) | archived)
    transient = sa.or_(table.c.kind.in_(TRANSIENT), ~owned, spent)
    unnamed = table.c.name.is_(None) | (table.c.kind == CheckpointKind.GUEST)
    return where(connection, among, unnamed, ~current, transient)


def remove(connection: sa.Connection, checkpoint_id: str) -> None:
    """Take a checkpoint out of the tree. Its children go to its parent."""
    parent_id = connection.scalar(sa.select(table.c.parent_id).where(table.c.id == checkpoint_id))
    connection.execute(table.update().where(table.c.parent_id == checkpoint_id), {"parent_id": parent_id})
    connection.execute(table.delete().where(table.c.id == checkpoint_id))
