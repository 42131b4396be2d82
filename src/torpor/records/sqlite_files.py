"""SQLite databases as files: reading one without changing it, and copying one."""

from __future__ import annotations

import contextlib
import errno
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from torpor import durable

NAME = "records.db"


def companions(path: Path) -> list[Path]:
    """A database's write-ahead log and that log's index."""
    return [path.with_name(path.name + suffix) for suffix in ("-wal", "-shm")]


def size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def driver(connection: sa.Connection) -> sqlite3.Connection:
    found = connection.connection.driver_connection
    assert isinstance(found, sqlite3.Connection)
    return found


@contextlib.contextmanager
def peek(path: Path) -> Iterator[sa.Connection]:
    """Read a database that nobody is writing. An absent one reads as empty.

    An ordinary reader would create or rewrite the companions, and delete the log of an empty database.
    """

    def connect() -> sqlite3.Connection:
        if not size(path):
            return sqlite3.connect(":memory:")
        options = "mode=ro&vfs=unix-none" if size(companions(path)[0]) else "immutable=1"
        connection = sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True)
        connection.execute("PRAGMA locking_mode=EXCLUSIVE")  # which keeps the log's index in memory
        return connection

    with sa.create_engine("sqlite://", creator=connect, poolclass=sa.NullPool).connect() as connection:
        yield connection


def damage(connection: sqlite3.Connection) -> str | None:
    """What is wrong with the database's pages, if anything is."""
    try:
        (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        return str(error)
    return None if verdict == "ok" else str(verdict).rpartition("\n")[2]


def copy(source: sqlite3.Connection, target: Path) -> None:
    """Replace `target` with what `source` sees, as one flushed file."""
    staged = target.with_name(f".{target.name}.tmp")
    remove(staged)
    try:
        staged.touch(0o600)
        with contextlib.closing(sqlite3.connect(staged)) as made:
            made.execute("PRAGMA journal_mode=OFF")
            source.backup(made)
        durable.sync(staged)
        for path in companions(target):
            path.unlink(missing_ok=True)
        durable.publish(staged, target)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
            raise
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(target)) from error
    finally:
        remove(staged)


def remove(path: Path) -> None:
    for each in (path, *companions(path)):
        each.unlink(missing_ok=True)
