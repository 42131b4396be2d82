"""`torpor repair`: makes the records account for the home again.

No daemon may run. Everything here blocks.
"""

from __future__ import annotations

import dataclasses
import os
import tempfile
import time
from pathlib import Path

import sqlalchemy as sa

from torpor import durable, faults
from torpor.checkpoints.archive.store import Archive
from torpor.core import home_checks, home_contents, open_records
from torpor.core.settings import FleetSettings, HostSettings, existing_key
from torpor.errors import DamagedError, InvalidError
from torpor.features.repair import describing, salvage
from torpor.features.repair.rebuilding import Rebuilder
from torpor.features.storage.settings import StorageSettings
from torpor.records import checkpoints, journal, mirror, sandboxes, sqlite_files, stamp
from torpor.records.database import HomeRecords, sqlite_engine
from torpor.records.sandboxes import State

_REFUSALS = ("records_missing", "records_damaged", "records_outdated")
_BEYOND = "what else was recorded {}: API keys, secrets, approvals, listeners, quotas, events and usage"


@dataclasses.dataclass
class Repair:
    problem: str | None = None  # the code with which the daemon refuses the records
    source: str | None = None  # the file that the new records began as
    changed: bool = False
    sandboxes: int = 0
    checkpoints: int = 0  # the named ones
    added: list[str] = dataclasses.field(default_factory=list)  # what the source did not know
    lost: list[str] = dataclasses.field(default_factory=list)
    set_aside: str | None = None  # the folder with the former records


def repair(home: Path, cache: Path) -> Repair:
    settings = HostSettings.load()
    open_records.check_kind(home, settings)
    job = _Job(home, cache, settings)
    if settings.database_url is None:
        job.local()
    else:
        job.shared(settings.database_url.get_secret_value())
    return job.result


class _Job:
    def __init__(self, home: Path, cache: Path, settings: HostSettings) -> None:
        self._home, self._cache, self._settings = home, cache, settings
        self._found = home_contents.checkpoints(home / home_contents.SET_ASIDE)
        self._unnamed: list[Path] = []  # what the daemon would remove as leftovers
        self.result = Repair()

    def _note_refusal(self, error: DamagedError) -> None:
        if error.code not in _REFUSALS:
            raise error
        self.result.problem = error.code

    def local(self) -> None:
        home, result, staged = self._home, self.result, self._home / ".repaired.sqlite"
        try:
            home_checks.check_local(home)
        except DamagedError as error:
            self._note_refusal(error)
        source = salvage.best(home, records_are_right=result.problem is None)
        result.source, current = source.name if source else None, bool(source and source.current)
        try:
            unread = salvage.copy(home, source, staged)
            result.lost += [f"some rows of the table {table}: they cannot be read" for table in unread]
            with (engine := sqlite_engine(staged)).begin() as connection:
                self._rebuild(connection, current=current)
            engine.dispose()
            if result.changed:
                durable.sync(staged)
                self._replace_records(staged)
        finally:
            sqlite_files.remove(staged)

    def _replace_records(self, staged: Path) -> None:
        """Set the old records aside, and publish the staged ones.

        After a crash in here, the daemon still refuses, and another repair finds the same sources.
        """
        records, copy = self._home / sqlite_files.NAME, self._home / mirror.NAME
        self._set_aside(records, *sqlite_files.companions(records), move=False)
        faults.point("repair-set-aside")
        for path in sqlite_files.companions(records):
            path.unlink(missing_ok=True)
        self._set_aside(*self._unnamed)
        durable.publish(staged, records)
        self._set_aside(*sqlite_files.companions(copy), copy, self._home / stamp.NAME)
        HomeRecords(self._home).close()  # which writes a new stamp and mirror

    def shared(self, url: str) -> None:
        from torpor.records.postgres import SharedRecords

        def check(connection: sa.Connection) -> None:
            try:
                home_checks.check_shared(self._home, connection)
            except DamagedError as error:
                self._note_refusal(error)

        records = SharedRecords(url, self._settings.host_name, FleetSettings.load().lease, check=check)
        try:
            with records.unfenced() as connection:
                self.result.source = "PostgreSQL"
                self._rebuild(
                    connection, current=self.result.problem is None and bool(stamp.read(self._home))
                )
        finally:
            records.close()
        if self.result.changed:
            self._set_aside(*self._unnamed, self._home / stamp.NAME)

    def _rebuild(self, connection: sa.Connection, *, current: bool) -> None:
        """Add what the records lack, and list what is lost.

        If they are `current`, what they do not name was left by a crash, and stays for the daemon to clear.
        """
        home, result = self._home, self.result
        bases = describing.base_images(self._cache) if self._found or not current else {}
        work, folders = (
            Rebuilder(home, self._settings.host_name, connection, bases),
            home_contents.checkpoints(home),
        )
        if not current:
            work.add_volumes()
            work.add_guests()
            self._search_archive(work)
            work.add_folders(folders)
        work.add_folders(self._found)
        if result.problem and not current:
            work.drop_ttls()
            work.add_images()
            work.lost.append(_BEYOND.format("since these records" if result.source else "on this host"))
        work.list_missing([*folders, *self._found])
        result.added += work.added
        result.lost += work.lost
        result.changed = bool(result.problem or work.added)
        box, point = sandboxes.table.c, checkpoints.table.c
        result.sandboxes = (
            connection.scalar(sa.select(sa.func.count()).where(box.state != State.TERMINATED)) or 0
        )
        result.checkpoints = connection.scalar(sa.select(sa.func.count(point.name))) or 0
        named = sa.union(*(sa.select(table.c.body_file) for table in (journal.entries, journal.effects)))
        kept = {*connection.scalars(named), *connection.scalars(sa.select(point.id))}
        if not current:
            self._unnamed = [path for path in home.glob("journal/*") if path.name not in kept]
            self._unnamed += [path for path in home.glob("checkpoints/[!.]*") if path.name not in kept]
        # Before the commit, as data comes before its record. If that fails, the next start puts them back.
        for name, folder in self._found.items():
            if name in kept and name not in folders:
                durable.publish(folder, home / "checkpoints" / name)

    def _search_archive(self, work: Rebuilder) -> None:
        storage, key = StorageSettings.load(), existing_key(self._home, self._settings)
        if storage.archive_url is None and not (self._home / "archive").exists():
            return
        if storage.archive_encrypt and key is None:
            message = "the archive is encrypted, and the home has lost operator.key; set TORPOR_OPERATOR_KEY"
            raise InvalidError(message, code="archive_key_mismatch")
        found = describing.in_archive(
            Archive(storage.location(self._home, key or b"")), work.known_in_archive()
        )
        # Other homes may share an archive that is outside this one. A fleet's is its own.
        work.add_archived(
            found, borrowed=storage.archive_url is not None and self._settings.database_url is None
        )

    def _set_aside(self, *paths: Path, move: bool = True) -> None:
        for path in filter(os.path.lexists, paths):
            if self.result.set_aside is None:
                (parent := self._home / home_contents.SET_ASIDE).mkdir(0o700, exist_ok=True)
                prefix = time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime())
                self.result.set_aside = tempfile.mkdtemp(prefix=prefix, dir=parent)
            target = Path(self.result.set_aside, path.relative_to(self._home))
            target.parent.mkdir(exist_ok=True)
            (os.rename if move else os.link)(path, target)
        if self.result.set_aside is not None:
            durable.sync_disk(self._home)
