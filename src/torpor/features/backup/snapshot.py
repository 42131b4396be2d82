"""Takes a snapshot of a live home: a copy of the records, and hard links to the files that they name.

Those files never change, and the daemon removes one only after a commit. So links that all succeed within one
read transaction are of that transaction's moment. Everything here blocks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from torpor import sparse
from torpor.checkpoints import manifest
from torpor.errors import ConflictError, DamagedError, UnavailableError
from torpor.features.storage.metadata import needs
from torpor.records import archived, checkpoints, images, journal, sandboxes, sqlite_files, stamp, volumes
from torpor.records.archived import CopyState
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.database import sqlite_engine
from torpor.records.sandboxes import State

_STAGING, _LOCK = "backup.staging", "backup.lock"
_ATTEMPTS = 50


def checkpoint_folder(home: Path, checkpoint_id: str) -> Path:
    return home / _STAGING / "checkpoints" / checkpoint_id


def home_folder(home: Path) -> Path:
    return home / _STAGING / "home"


@contextlib.contextmanager
def staging(home: Path) -> Iterator[None]:
    """Make the staging folder, and hold the lock that keeps out other backups of the home."""
    with (home / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"another backup of {home} is running; wait for it"
            raise ConflictError(message, code="backup_running", retryable=True) from None
        shutil.rmtree(home / _STAGING, ignore_errors=True)
        try:
            for folder in ("", "checkpoints", "home", "home/journal"):
                (home / _STAGING / folder).mkdir(0o700)
            yield
        finally:
            shutil.rmtree(home / _STAGING, ignore_errors=True)


def clear_leftovers(home: Path) -> None:
    """Remove a killed backup's links, which would keep deleted checkpoints on the disk."""
    if (home / _STAGING).exists():
        with contextlib.suppress(ConflictError, OSError), staging(home):
            pass


@contextlib.contextmanager
def reading(path: Path) -> Iterator[sa.Connection]:
    """Open one read transaction on the records, beside the daemon's own."""
    engine = sqlite_engine(path)
    try:
        with engine.begin() as connection:
            yield connection
    finally:
        engine.dispose()


def lineage(connection: sa.Connection) -> str:
    return str(connection.scalar(sa.select(stamp.runs.c.id).order_by(stamp.runs.c.number).limit(1)))


@dataclasses.dataclass(frozen=True)
class Contents:
    """The sandboxes, checkpoints, artifacts, volumes and journal files that a copy of the records names."""

    sandboxes: int
    running: list[str]
    checkpoints: list[CheckpointRecord]
    in_archive: set[str]
    artifacts: set[str]
    volumes: dict[str, str]  # names by id
    journal: set[str]

    @classmethod
    def of(cls, connection: sa.Connection) -> Contents:
        living = sandboxes.where(connection, sandboxes.table.c.state != State.TERMINATED)
        points = checkpoints.where(connection)
        complete = sa.select(archived.table.c.checkpoint_id).where(
            archived.table.c["copy"] == CopyState.COMPLETE
        )
        bodies = sa.union(*(sa.select(table.c.body_file) for table in (journal.entries, journal.effects)))
        artifacts = {digest for point in points for digest in needs(point.build, point.memory)}
        artifacts |= {digest for each in living for digest in needs(each.build, each.spec.recover)}
        return cls(
            sandboxes=len(living),
            running=[each.name or each.id for each in living if each.state is State.RUNNING],
            checkpoints=points,
            in_archive=set(connection.scalars(complete)),
            artifacts=artifacts | images.digests(connection),
            volumes={each.id: each.name for each in volumes.where(connection)},
            journal=set(filter(None, connection.scalars(bodies))),
        )


def link_ahead(home: Path) -> None:
    """Do most of the work of `take`, so that it is quick."""
    for folder in home.glob("checkpoints/[!.]*"):
        _link_checkpoint(home, folder.name)


def take(home: Path) -> tuple[Contents, set[str]]:
    """Take the snapshot. Returns its contents, and the checkpoints and journal files that the home lacks."""
    former: set[str] = set()
    for _ in range(_ATTEMPTS):
        with reading(home / sqlite_files.NAME) as connection:
            if not (position := stamp.latest(connection)):
                raise DamagedError(
                    "the records are not the daemon's; run `torpor repair`", code="records_damaged"
                )
            for checkpoint_id in connection.scalars(sa.select(checkpoints.table.c.id)):
                _link_checkpoint(home, checkpoint_id)  # before the slower reading of all rows
            found = Contents.of(connection)
            lacking = {each.id for each in found.checkpoints if not checkpoint_folder(home, each.id).exists()}
            lacking -= found.in_archive
            lacking |= {name for name in found.journal if not _link_journal_file(home, name)}
            if lacking <= former:  # what two moments both name and lack was not merely superseded
                sqlite_files.copy(sqlite_files.driver(connection), home_folder(home) / sqlite_files.NAME)
                return found, lacking
            former = lacking
    raise UnavailableError(
        f"the home kept changing after commit {position}; try again", code="backup_overtaken"
    )


def _link_checkpoint(home: Path, checkpoint_id: str) -> None:
    source, target = home / "checkpoints" / checkpoint_id, checkpoint_folder(home, checkpoint_id)
    if not target.exists():
        try:
            paths = manifest.parse((source / manifest.NAME).read_bytes()).stored(source)
            target.mkdir()
            for path in paths:
                sparse.link_or_copy(path, target / path.name)
        except (FileNotFoundError, DamagedError):
            shutil.rmtree(target, ignore_errors=True)


def _link_journal_file(home: Path, name: str) -> bool:
    target = home_folder(home) / "journal" / name
    with contextlib.suppress(FileNotFoundError, FileExistsError):
        os.link(home / "journal" / name, target)
    return target.exists()
