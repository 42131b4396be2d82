"""What a sandbox with `recover` has been told to do, and has sent out, since its latest checkpoint."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

import sqlalchemy as sa

from torpor.errors import DamagedError
from torpor.records.schema import Serial, metadata

VERSION = 2  # 1 had no `PRINTED` entries, and no marks among the effects


class EntryKind(enum.StrEnum):
    CALL = "call"  # a changing call is about to run
    DONE = "done"  # that call has been answered
    ENDED = "ended"  # a caller has learnt that a process exited
    PRINTED = "printed"  # a caller has read the output of a process that was still running
    REPLAYING = "replaying"  # the guest has yet to catch up with the other entries


class EffectState(enum.StrEnum):
    """How far the present guest has got with a recorded request's outcome."""

    OPEN = "open"  # it has asked, and may not have the answer yet
    SETTLED = "settled"
    WAITING = "waiting"  # it was rewound to before it asked
    RESERVED = "reserved"  # it asked before its latest checkpoint: only the ticket or the key finds this


def _common() -> list[sa.Column[Any]]:
    return [
        sa.Column("number", Serial, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("sandbox_id", sa.String, nullable=False, index=True),
        sa.Column("version", sa.Integer, nullable=False, default=VERSION),
        sa.Column("id", sa.String, nullable=False, index=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("body", sa.LargeBinary),
        sa.Column("body_file", sa.String),  # in place of a large `body`
    ]


entries = sa.Table(
    "journal",
    metadata,
    *_common(),
    sa.Column("step", sa.String, nullable=False),
    sa.Column("data", sa.JSON, nullable=False),
)
effects = sa.Table(
    "effects",
    metadata,
    *_common(),
    sa.Column("host", sa.String, nullable=False),
    sa.Column("fingerprint", sa.String, nullable=False, index=True),  # of the method, the URL and the body
    sa.Column("key", sa.String, index=True),  # the `Idempotency-Key` that it was sent with
    sa.Column("keyed", sa.Boolean, nullable=False),  # whether the caller chose that key
    sa.Column("ticket", sa.String, index=True),  # names one run of `torpor request`
    sa.Column("use", sa.String, nullable=False),
    sa.Column("outcome", sa.JSON(none_as_null=True)),  # the response's head, or an error; null if unknown
)


@dataclasses.dataclass(frozen=True)
class Entry:
    number: int
    id: str
    step: EntryKind
    at: float
    data: dict[str, Any]
    body: bytes | None
    body_file: str | None


def require_readable(version: int) -> None:
    if version > VERSION:
        message = f"a newer Torpor wrote its journal (journal format version {version}); upgrade Torpor"
        raise DamagedError(message, code="format_too_new")


def page(connection: sa.Connection, sandbox_id: str, after: int, limit: int) -> list[Entry]:
    later = entries.c.sandbox_id == sandbox_id, entries.c.number > after
    found = []
    for row in connection.execute(entries.select().where(*later).order_by(entries.c.number).limit(limit)):
        require_readable(row.version)
        found.append(
            Entry(row.number, row.id, EntryKind(row.step), row.at, row.data, row.body, row.body_file)
        )
    return found


def delete(connection: sa.Connection, table: sa.Table, *conditions: sa.ColumnElement[bool]) -> list[str]:
    """Delete rows, and return the files that held their bodies.

    Remove those once the transaction is durable.
    """
    gone = connection.scalars(table.delete().where(*conditions).returning(table.c.body_file))
    return [name for name in gone if name]
