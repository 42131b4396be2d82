"""Finds the best surviving copy of a single host's records. Everything here blocks."""

from __future__ import annotations

import contextlib
import dataclasses
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from torpor.records import migrations, mirror, sandboxes, sqlite_files, stamp
from torpor.records.database import sqlite_engine

_SCHEMA_TABLES = ("alembic_version", "applied_revisions")


@dataclasses.dataclass(frozen=True)
class RecordsFile:
    name: str  # of its file
    whole: bool
    current: bool  # it is whole, and the stamp or the mirror shows that it has every commit
    commits: int


def best(home: Path, *, records_are_right: bool) -> RecordsFile | None:
    found = {name: source for name in (mirror.NAME, sqlite_files.NAME) if (source := _inspect(home, name))}
    own, copy = found.get(sqlite_files.NAME), found.get(mirror.NAME)
    if own and records_are_right:
        return dataclasses.replace(own, current=bool(copy or stamp.read(home)))
    # The records were refused, so a whole mirror is newer than they are, or else it alone is this home's.
    if copy and copy.whole:
        return copy
    if own:
        found[sqlite_files.NAME] = dataclasses.replace(own, current=False)
    return max(
        found.values(), key=lambda source: (source.commits, source.name == sqlite_files.NAME), default=None
    )


def _inspect(home: Path, name: str) -> RecordsFile | None:
    position = stamp.read(home)
    with contextlib.suppress(sa.exc.DatabaseError), sqlite_files.peek(home / name) as connection:
        if not sa.inspect(connection).has_table(sandboxes.table.name):
            return None
        whole, current, commits = not sqlite_files.damage(sqlite_files.driver(connection)), False, 0
        with contextlib.suppress(sa.exc.DatabaseError):
            commits = connection.scalar(sa.select(sa.func.sum(stamp.runs.c.commits))) or 0
            current = whole and (position is None or stamp.reached(connection, position))
        return RecordsFile(name, whole, current, commits)
    return None


def copy(home: Path, source: RecordsFile | None, target: Path) -> list[str]:
    """Write records of today's schema to `target`. Returns the tables that could not be read to their end."""
    sqlite_files.remove(target)
    if source is not None and source.whole:
        with sqlite_files.peek(home / source.name) as old:
            sqlite_files.copy(sqlite_files.driver(old), target)
    target.touch(0o600)
    migrations.upgrade(engine := sqlite_engine(target))
    engine.dispose()
    if source is None or source.whole:
        return []
    with (
        sqlite_files.peek(home / source.name) as old,
        contextlib.closing(sqlite3.connect(target)) as new,
        new,
    ):
        tables = new.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return [
            table
            for (table,) in tables
            if table not in _SCHEMA_TABLES and not _copy_table(sqlite_files.driver(old), new, table)
        ]


def _copy_table(old: sqlite3.Connection, new: sqlite3.Connection, table: str) -> bool:
    """Copy a table's rows, reading from each end as far as the damage. False if there was any."""
    query = "SELECT name FROM pragma_table_info(?)"
    shared = set(old.execute(query, (table,))) & set(new.execute(query, (table,)))
    if not (columns := [f'"{name}"' for (name,) in shared]):
        return True
    insert = f'INSERT OR IGNORE INTO "{table}" ({",".join(columns)}) VALUES ({",".join("?" * len(columns))})'

    def rows(order: str) -> Iterator[Any]:
        yield from old.execute(f'SELECT {",".join(columns)} FROM "{table}" ORDER BY rowid {order}')

    for order in ("ASC", "DESC"):
        with contextlib.suppress(sqlite3.DatabaseError):
            new.executemany(insert, rows(order))
            return order == "ASC"
    return False
