"""The stamp: a file in the home that says how far its records had come.

Each run of a daemon counts its commits in a row of `runs`, and copies the count to the stamp after each one.
So the right records are never behind the stamp, even if a power cut takes its last writes, and it needs no
flush. Records that are behind it, or that lack its run, are an old copy or another home's.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from torpor import durable
from torpor.errors import DamagedError
from torpor.records.schema import Serial, metadata

NAME = "home.stamp"
VERSION = 1
_BYTES = 128  # always the same, and within one sector, so that a write needs no space and cannot tear

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("number", Serial, primary_key=True),
    sa.Column("id", sa.String, nullable=False, unique=True),
    sa.Column("commits", sa.BigInteger, nullable=False),
)
_COUNT = (
    runs.update()
    .where(runs.c.id == sa.bindparam("run"), runs.c.commits >= sa.bindparam("seen"))
    .values(commits=sa.bindparam("now"))
)


class Position(NamedTuple):
    run: str
    commits: int


def read(home: Path) -> Position | None:
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        fields = json.loads((home / NAME).read_bytes())
        if fields["version"] > VERSION:
            message = f"a newer Torpor wrote {home / NAME} (version {fields['version']}); upgrade Torpor"
            raise DamagedError(message, code="format_too_new")
        return Position(str(fields["run"]), int(fields["commits"]))
    return None


def has_runs(connection: sa.Connection) -> bool:
    return sa.inspect(connection).has_table(runs.name)


def latest(connection: sa.Connection) -> Position | None:
    """How far a single host's records have come."""
    query = sa.select(runs.c.id, runs.c.commits).order_by(runs.c.number.desc()).limit(1)
    row = connection.execute(query).first() if has_runs(connection) else None
    return Position(*row) if row else None


def reached(connection: sa.Connection, position: Position) -> bool:
    query = sa.select(runs.c.commits).where(runs.c.id == position.run)
    return has_runs(connection) and (connection.scalar(query) or 0) >= position.commits


class Stamp:
    """This run's count of its commits. Only the thread that writes the records changes it."""

    def __init__(self, home: Path) -> None:
        self._path = home / NAME
        self.is_new = read(home) is None
        self.position = Position(secrets.token_hex(16), 0)

    def count(self, connection: sa.Connection) -> None:
        """Count a commit in `runs`. Call it inside that transaction."""
        run, seen = self.position
        if connection.execute(_COUNT, {"run": run, "seen": seen, "now": seen + 1}).rowcount:
            return
        if seen:
            raise went_back()
        connection.execute(runs.insert(), {"id": run, "commits": 1})

    def committed(self, *, flush: bool = False) -> None:
        self.position = Position(self.position.run, self.position.commits + 1)
        text = json.dumps({"version": VERSION, **self.position._asdict()}).ljust(_BYTES - 1) + "\n"
        # The commit stands whatever happens here, and a stamp that lags refuses nothing that is right.
        with contextlib.suppress(OSError):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.pwrite(descriptor, text.encode(), 0)
                if flush or self.is_new:
                    os.fdatasync(descriptor)
            finally:
                os.close(descriptor)
            if self.is_new:
                durable.sync(self._path.parent)
                self.is_new = False


def went_back() -> DamagedError:
    return DamagedError(
        "the records have lost what this host last wrote to them, so it changes nothing more; put the right "
        "ones back, or stop the daemon and run `torpor repair`",
        code="records_outdated",
    )
