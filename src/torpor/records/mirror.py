"""The mirror: a second SQLite file that follows `records.db` row by row, for `torpor repair` to start from.

Triggers note the rows that a transaction changes, and they are written here once it has committed. That takes
no flush, except for the rows that stored data depends on. A mirror that is behind is copied afresh.
"""

from __future__ import annotations

import contextlib
import logging
import sqlite3
import time
from pathlib import Path
from typing import Any

from torpor import durable
from torpor.records import sqlite_files

NAME = "mirror.sqlite"

_FLUSHED = frozenset({"checkpoints", "archived", "images", "volumes"})
_RETRY_SECONDS = 30
_TABLES = "SELECT name FROM main.sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'"
_STATE = "SELECT names, (SELECT id || ' ' || commits FROM runs ORDER BY number DESC) FROM applied_revisions"

log = logging.getLogger(__name__)


class Mirror:
    """Keeps the mirror up to date.

    Only the thread that writes the records uses it, and no failure here undoes or fails a commit.
    """

    def __init__(self, home: Path) -> None:
        self._path = home / NAME
        self._connection: sqlite3.Connection | None = None
        self._source: sqlite3.Connection | None = None
        self._statements: list[tuple[str, str]] = []  # each with its table
        self._retry_at = 0.0
        self.changes: list[tuple[Any, ...]] = []  # the number of a statement, and its values

    def open(self, source: sqlite3.Connection) -> None:
        """Reuse the file that is there if it is whole and up to date, and otherwise copy the records."""
        with contextlib.suppress(sqlite3.Error, UnicodeDecodeError):
            if sqlite_files.size(self._path):
                own = self._connection = self._connect()
                level = own.execute(_STATE).fetchall() == source.execute(_STATE).fetchall()
                if level and not sqlite_files.damage(own):
                    return
        self._copy(source)

    def begin(self, source: sqlite3.Connection) -> None:
        """Start noting changes. Call it before each transaction."""
        self.changes.clear()
        if source is not self._source:
            self._watch(source)

    def _watch(self, source: sqlite3.Connection) -> None:
        source.create_function("mirror", -1, lambda *change: self.changes.append(change))
        self._statements.clear()
        for (table,) in source.execute(_TABLES).fetchall():
            columns = source.execute("SELECT name, pk FROM pragma_table_info(?)", (table,)).fetchall()
            names = [f'"{name}"' for name, _ in columns]
            keys = [f'"{name}"' for name, key in columns if key] or names
            put = self._note(table, f'REPLACE INTO "{table}" VALUES ({",".join("?" * len(names))})')
            drop = self._note(table, f'DELETE FROM "{table}" WHERE {" AND ".join(f"{k} = ?" for k in keys)}')
            new = f"SELECT mirror({put}, {', '.join(f'NEW.{name}' for name in names)})"
            old = f"SELECT mirror({drop}, {', '.join(f'OLD.{key}' for key in keys)})"
            rekeyed = " OR ".join(f"OLD.{key} IS NOT NEW.{key}" for key in keys)
            for event, body in (
                ("INSERT", new),
                ("DELETE", old),
                ("UPDATE", f"{old} WHERE {rekeyed}; {new}"),
            ):
                trigger = f'"mirror {table} {event}" AFTER {event} ON main."{table}"'
                source.execute(f"CREATE TEMP TRIGGER IF NOT EXISTS {trigger} BEGIN {body}; END")
        self._source = source

    def _note(self, table: str, statement: str) -> int:
        self._statements.append((table, statement))
        return len(self._statements) - 1

    def committed(self) -> bool:
        """Write the noted changes. False if the mirror is behind."""
        if (connection := self._connection) is None:
            if self._source is not None and time.monotonic() > self._retry_at:
                self._copy(self._source)
            return self._connection is not None
        flush = any(self._statements[change[0]][0] in _FLUSHED for change in self.changes)
        try:
            connection.execute(f"PRAGMA synchronous={'FULL' if flush else 'NORMAL'}")
            connection.execute("BEGIN")
            for number, *values in self.changes:
                connection.execute(self._statements[number][1], values)
            connection.execute("COMMIT")
        except sqlite3.Error as error:
            self._fall_behind(error)
        return self._connection is not None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA locking_mode=EXCLUSIVE")
        return connection

    def _copy(self, source: sqlite3.Connection) -> None:
        self.close()
        try:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            (size,) = source.execute(query).fetchone()
            durable.require_room(self._path.parent, size, durable.BACKGROUND_MARGIN_BYTES)
            sqlite_files.copy(source, self._path)
            self._connection = self._connect()
            self._connection.execute("PRAGMA journal_mode=WAL")
        except (sqlite3.Error, OSError) as error:
            self._fall_behind(error)

    def _fall_behind(self, error: Exception) -> None:
        log.warning("%s has fallen behind the records, and will be copied again: %s", self._path, error)
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        self.close()

    def close(self) -> None:
        if (connection := self._connection) is not None:
            self._connection = None
            connection.close()
