"""The tree of checkpoints."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from torpor.errors import ConflictError
from torpor.records import images, parts, sandboxes
from torpor.records.intervals import released
from torpor.records.sandboxes import State, Tier
from torpor.records.schema import Serial, metadata
from torpor.records.spec import GuestBuild, Spec


class CheckpointKind(enum.StrEnum):
    MANUAL = "manual"
    GUEST = "guest"  # a manual one that the guest took itself; it ends with its sandbox, named or not
    FORK = "fork"
    ASK = "ask"  # taken for an approval; the latest few are kept
    PROMOTE = "promote"
    IMAGE = "image"  # the files of a committed image; it lasts while the catalogue names it
    UNDO = "undo"  # what a rollback or a promotion replaced
    # These last only while they are some sandbox's `checkpoint_id`.
    PAUSE = "pause"
    STOP = "stop"
    AUTO = "auto"
    DELETED = "deleted"
    AUTOSAVE = "autosave"  # a sandbox's files, saved in the background; it is in no history


TRANSIENT = (CheckpointKind.PAUSE, CheckpointKind.STOP, CheckpointKind.AUTO, CheckpointKind.DELETED)
UNLISTED = (CheckpointKind.DELETED, CheckpointKind.AUTOSAVE, CheckpointKind.IMAGE)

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
    sa.Column("added_bytes", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("held_bytes", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("held_since", sa.Double),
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
    size_bytes: int  # of all that it restores
    digest: str  # of its manifest, which holds the digest of each file
    spec: Spec
    build: GuestBuild
    created_at: float
    tier: Tier = Tier.DISK
    agent_id: str | None = None  # the agent key that took it by hand, or else that made its sandbox
    number: int = 0
    added_bytes: int = 0  # what its save wrote
    held_bytes: int = 0  # what counts for it; see `parts`
    held_since: float | None = None  # when that last changed, if it has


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


def insert(
    connection: sa.Connection, record: CheckpointRecord, sizes: Mapping[str, int] | None = None
) -> None:
    """Add a checkpoint. `sizes` are those of its `parts`; without them it shares nothing."""
    refuse_taken_name(connection, record.sandbox_id, record.name)
    sizes = {record.id: record.size_bytes} if sizes is None else sizes
    values = vars(record) | {"spec": record.spec.model_dump(), "build": record.build.model_dump()}
    held = parts.holders(connection, record.project_id, list(sizes))
    values |= {"held_bytes": sum(sizes[name] for name in sizes.keys() - held), "held_since": None}
    del values["number"]
    number = connection.execute(table.insert().returning(table.c.number), values).scalar_one()
    parts.add(connection, record.id, record.project_id, number, sizes)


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


def alike(connection: sa.Connection, record: CheckpointRecord) -> list[str]:
    """The checkpoints that a new one most likely shares bytes with, the likeliest first."""
    own = table.c.sandbox_id == record.sandbox_id, table.c.id != record.id
    same = table.c.memory == record.memory, table.c.kind != CheckpointKind.AUTOSAVE
    latest = connection.scalar(
        sa.select(table.c.id).where(*own, *same).order_by(table.c.number.desc()).limit(1)
    )
    return list(filter(None, (record.parent_id, latest) if record.memory else (latest, record.parent_id)))


def unneeded(connection: sa.Connection, among: sa.ColumnElement[bool]) -> list[CheckpointRecord]:
    """The checkpoints that are kept by no name, no living owner and no sandbox's present state.

    An autosave stays for the next to build on, until there is one or its sandbox is stopped or archived.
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
    put_away = (box.tier == Tier.ARCHIVE) | (box.state == State.STOPPED)
    unused = sa.exists().where(box.id == table.c.sandbox_id, put_away)
    spent = (table.c.kind == CheckpointKind.AUTOSAVE) & (sa.exists().where(*later) | unused)
    catalogued = sa.exists().where(
        images.table.c.project_id == table.c.project_id, table.c.id == images.CHECKPOINT
    )
    is_image = table.c.kind == CheckpointKind.IMAGE
    transient = sa.or_(table.c.kind.in_(TRANSIENT), ~is_image & ~owned, spent, is_image & ~catalogued)
    unnamed = table.c.name.is_(None) | (table.c.kind == CheckpointKind.GUEST)
    return where(connection, among, unnamed, ~current, transient)


def remove(connection: sa.Connection, checkpoint_id: str, now: float) -> None:
    """Take a checkpoint out of the tree. Its children go to its parent, and what it shares to its heirs."""
    if (gone := get(connection, checkpoint_id)) is None:
        return
    _meter(connection, gone, now)
    _add_held(connection, parts.remove(connection, checkpoint_id), now)
    connection.execute(
        table.update().where(table.c.parent_id == checkpoint_id), {"parent_id": gone.parent_id}
    )
    connection.execute(table.delete().where(table.c.id == checkpoint_id))


def recount(connection: sa.Connection, checkpoint_id: str, sizes: Mapping[str, int], now: float) -> None:
    """Replace the parts of a checkpoint whose files have been written anew, as by a download."""
    if (record := get(connection, checkpoint_id)) is None:
        return
    changes = parts.remove(connection, checkpoint_id)
    changes[record.number] -= record.held_bytes
    held = parts.holders(connection, record.project_id, list(sizes))
    for name, size in sizes.items():
        if name not in held or held[name] > record.number:
            changes[record.number] += size
            changes[held.get(name, -1)] -= size
    parts.add(connection, checkpoint_id, record.project_id, record.number, sizes)
    _add_held(connection, changes, now)


def _add_held(connection: sa.Connection, by_number: Mapping[int, int], now: float) -> None:
    for number, size in by_number.items():
        for each in where(connection, table.c.number == number) if size else ():
            since = _meter(connection, each, now)
            update(connection, each.id, held_bytes=each.held_bytes + size, held_since=since)


def _meter(connection: sa.Connection, record: CheckpointRecord, now: float) -> float:
    """Note for how long a checkpoint has held its present bytes. Returns the end of that time."""
    since = record.held_since or record.created_at
    row = {"project_id": record.project_id, "sandbox_id": record.sandbox_id, "size_bytes": record.held_bytes}
    connection.execute(released.insert(), row | {"created_at": since, "ended_at": max(since, now)})
    return max(since, now)
