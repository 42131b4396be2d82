"""This host's copy of the packs' tables. It is only a cache: deleting it costs a read of each table.

Several processes share it. A table never changes, so a row is never wrong; which packs exist is for each
process to learn from the bucket.
"""

from __future__ import annotations

import fcntl
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from torpor.checkpoints.chunks.packs import Table

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -16384;
CREATE TABLE IF NOT EXISTS packs (number INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT UNIQUE, size INTEGER);
CREATE TABLE IF NOT EXISTS chunks (
    pack INTEGER, offset INTEGER, length INTEGER, name BLOB, PRIMARY KEY (pack, offset)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS chunks_by_prefix ON chunks (substr(name, 1, 6));
CREATE TABLE IF NOT EXISTS trees (label TEXT PRIMARY KEY, root BLOB);
CREATE TEMP TABLE live (name BLOB PRIMARY KEY) WITHOUT ROWID;
"""


class ChunkLocation(NamedTuple):
    pack: str
    offset: int
    length: int


class Index:
    def __init__(self, folder: Path, project: str) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = folder / f"{project}.v1.sqlite"
        # SQLite does not wait for its turn to change the journal mode.
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._db = sqlite3.connect(path, timeout=120)
            self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    def packs(self) -> dict[str, int]:
        """The size that each pack should have."""
        return dict(self._db.execute("SELECT name, size FROM packs"))

    def add(self, pack: str, table: Table) -> None:
        with self._db:
            added = self._db.execute("INSERT OR IGNORE INTO packs VALUES (NULL, ?, ?)", (pack, table.size))
            if added.rowcount:
                rows = [(added.lastrowid, offset, length, name) for name, offset, length in table.rows]
                self._db.executemany("INSERT INTO chunks VALUES (?, ?, ?, ?)", rows)

    def drop(self, packs: Iterable[str]) -> None:
        for pack in packs:
            with self._db:
                self._db.execute(
                    "DELETE FROM chunks WHERE pack = (SELECT number FROM packs WHERE name = ?)", (pack,)
                )
                self._db.execute("DELETE FROM packs WHERE name = ?", (pack,))

    def places(self, name: bytes) -> list[ChunkLocation]:
        rows = self._db.execute(
            "SELECT packs.name, offset, length FROM chunks JOIN packs ON number = pack"
            " WHERE substr(chunks.name, 1, 6) = ? AND chunks.name = ?",
            (name[:6], name),
        )
        return [ChunkLocation(*row) for row in rows]

    def known_root(self, label: str) -> bytes | None:
        row = self._db.execute("SELECT root FROM trees WHERE label = ?", (label,)).fetchone()
        return bytes(row[0]) if row else None

    def remember_root(self, label: str, root: bytes) -> None:
        with self._db:
            self._db.execute("INSERT OR REPLACE INTO trees VALUES (?, ?)", (label, root))

    # The live set is private to this connection, and on disk because it can be larger than memory.

    def mark_live(self, names: Iterable[bytes]) -> None:
        with self._db:
            self._db.executemany("INSERT OR IGNORE INTO live VALUES (?)", ((name,) for name in names))

    def live_names(self) -> Iterator[bytes]:
        return (row[0] for row in self._db.execute("SELECT name FROM live"))

    def live_in(self, pack: str) -> list[tuple[bytes, int]]:
        """The name and stored length of each live chunk in a pack."""
        return self._db.execute(
            "SELECT chunks.name, length FROM packs JOIN chunks ON number = pack"
            " WHERE packs.name = ? AND chunks.name IN live ORDER BY offset",
            (pack,),
        ).fetchall()
