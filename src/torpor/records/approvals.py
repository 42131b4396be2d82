"""Questions for a person, the files that they guard, and their answers."""

from __future__ import annotations

import dataclasses
import enum
import json
from typing import Any

import sqlalchemy as sa

from torpor.records.schema import Serial, metadata


class Status(enum.StrEnum):
    PENDING = "pending"
    APPROVED = "approved"
    DENIED = "denied"
    EXPIRED = "expired"
    STALE = "stale"  # approved, but a guarded file had changed
    CANCELLED = "cancelled"


class ApprovalKind(enum.StrEnum):
    OUTSIDE = "outside"  # sb.ask()
    INSIDE = "inside"  # torpor ask
    CONNECTION = "connection"  # unlisted="ask"


table = sa.Table(
    "approvals",
    metadata,
    sa.Column("number", Serial, primary_key=True),
    sa.Column("id", sa.String, nullable=False, unique=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("sandbox_id", sa.String, nullable=False),
    sa.Column("kind", sa.String, nullable=False),
    sa.Column("status", sa.String, nullable=False),
    sa.Column("question", sa.Text, nullable=False),
    *(sa.Column(name, sa.JSON) for name in ("action", "command", "allow", "guards")),
    *(sa.Column(name, sa.Text) for name in ("action_text", "cwd", "key", "comment", "reason")),
    *(sa.Column(name, sa.String) for name in ("binding", "asked_by", "decided_by", "delivered_to")),
    *(sa.Column(name, sa.String) for name in ("checkpoint_id", "previous_id", "from_sandbox_id")),
    sa.Column("asker", sa.String, index=True),
    *(
        sa.Column(name, sa.Boolean, nullable=False)
        for name in ("may_have_run", "always", "unchecked", "undone")
    ),
    sa.Column("generation", sa.BigInteger),
    sa.Column("exit_code", sa.Integer),
    *(
        sa.Column(f"{name}_at", sa.Double)
        for name in ("created", "expires", "decided", "delivered", "finished")
    ),
    sa.Column("open_until", sa.Double),
    sa.Column("due_at", sa.Double, index=True),
    sa.Index("ix_approvals_sandbox", "sandbox_id", "status"),
    sa.Index("ix_approvals_project", "project_id", "status", "number"),
    sa.Index("ix_approvals_decided", "project_id", "decided_at", "number"),
)
# What a reviewer reads, kept out of the row so that lists stay light: the guarded files by their
# position, and the asker's recent output at `OUTPUT`.
exhibit_table = sa.Table(
    "approval_exhibits",
    metadata,
    sa.Column("approval_id", sa.String, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("content", sa.LargeBinary, nullable=False),
)
OUTPUT = -2
MIXED_OUTPUT = -1  # in older records: the output of any of the sandbox's processes, terminals included


@dataclasses.dataclass(frozen=True)
class Guard:
    path: str
    size: int
    sha256: str
    truncated: bool  # the record holds only its first bytes


@dataclasses.dataclass(frozen=True)
class ApprovalRecord:
    id: str
    project_id: str
    sandbox_id: str
    kind: ApprovalKind
    question: str
    created_at: float
    asked_by: str
    binding: str  # a digest of all that a decision covers, but for the guarded files' contents
    status: Status = Status.PENDING
    action: Any = None
    action_text: str | None = None  # the action as it was written, if it came as text
    command: list[str] | None = None
    cwd: str | None = None
    allow: list[str] = dataclasses.field(default_factory=list)
    guards: list[Guard] = dataclasses.field(default_factory=list)
    key: str | None = None
    asker: str | None = None  # a token of the `torpor ask` that opened it; its copies in forks share it
    checkpoint_id: str | None = None
    previous_id: str | None = None  # the approval that this one asks again
    from_sandbox_id: str | None = None  # where that one was, if in another sandbox
    may_have_run: bool = False
    expires_at: float | None = None
    comment: str | None = None
    decided_by: str | None = None
    decided_at: float | None = None  # when it ceased to be pending, for whatever reason
    always: bool = False
    reason: str | None = None  # why it is stale or cancelled
    unchecked: bool = False  # approved, and its guarded files have not been compared since
    delivered_at: float | None = None
    delivered_to: str | None = None
    generation: int | None = None  # the sandbox's, at delivery
    undone: bool = False  # the sandbox has gone back to before its delivery, or left it behind
    open_until: float | None = None  # while set, `allow` is open
    finished_at: float | None = None
    exit_code: int | None = None
    due_at: float | None = None  # when it expires, or when its sandbox became due to be woken
    number: int = 0


def where(
    connection: sa.Connection,
    *conditions: sa.ColumnElement[bool],
    limit: int | None = None,
    newest_first: bool = False,
) -> list[ApprovalRecord]:
    order = table.c.number.desc() if newest_first else table.c.number
    rows = connection.execute(table.select().where(*conditions).order_by(order).limit(limit))
    return [_from_row(row) for row in rows]


def _from_row(row: sa.Row[Any]) -> ApprovalRecord:
    values = row._asdict()
    values.update(
        kind=ApprovalKind(row.kind), status=Status(row.status), guards=[Guard(**g) for g in row.guards]
    )
    if row.action_text is not None:  # SQLite rounds a JSON column that holds a bare number
        values["action"] = json.loads(row.action_text)
    return ApprovalRecord(**values)


def ended(
    connection: sa.Connection,
    *conditions: sa.ColumnElement[bool],
    before: tuple[float, int] | None,
    limit: int,
) -> list[ApprovalRecord]:
    """Those that have ended, the latest first. `before` is a `decided_at` and a `number`."""
    order = table.c.decided_at, table.c.number
    query = table.select().where(*conditions, table.c.decided_at.is_not(None))
    if before is not None:
        query = query.where(sa.tuple_(*order) < before)
    rows = connection.execute(query.order_by(*(each.desc() for each in order)).limit(limit))
    return [_from_row(row) for row in rows]


def latest(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> ApprovalRecord | None:
    return next(iter(where(connection, *conditions, limit=1, newest_first=True)), None)


def unbound_yes_at(connection: sa.Connection, sandbox_id: str) -> float | None:
    """The time of a sandbox's latest approval, if any of its approvals named no command.

    Any call may be acting on such an approval.
    """
    asked = table.c.sandbox_id == sandbox_id, table.c.kind != ApprovalKind.CONNECTION
    query = sa.select(table.c.command, table.c.decided_at).where(*asked, table.c.status == Status.APPROVED)
    rows = connection.execute(query).all()
    return None if all(row.command for row in rows) else float(max(row.decided_at for row in rows))


def get(connection: sa.Connection, approval_id: str) -> ApprovalRecord | None:
    return latest(connection, table.c.id == approval_id)


def insert(connection: sa.Connection, record: ApprovalRecord, exhibits: dict[int, bytes]) -> ApprovalRecord:
    values = vars(record) | {"guards": [vars(guard) for guard in record.guards]}
    del values["number"]
    number = connection.execute(table.insert().returning(table.c.number), values).scalar_one()
    own = {"approval_id": record.id, "project_id": record.project_id}
    for position, content in exhibits.items():
        connection.execute(exhibit_table.insert(), own | {"position": position, "content": content})
    return dataclasses.replace(record, number=number)


def update(connection: sa.Connection, record: ApprovalRecord, **changes: Any) -> ApprovalRecord | None:
    """Apply the changes.

    Returns None if another transaction has decided or delivered it since `record` was read.
    """
    unchanged = table.c.status == record.status, table.c.delivered_at == record.delivered_at
    done = connection.execute(table.update().where(table.c.id == record.id, *unchanged), changes)
    return dataclasses.replace(record, **changes) if done.rowcount else None


def exhibits(connection: sa.Connection, approval_id: str) -> dict[int, bytes]:
    rows = connection.execute(exhibit_table.select().where(exhibit_table.c.approval_id == approval_id))
    return {row.position: row.content for row in rows}
