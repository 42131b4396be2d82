"""`torpor restore`: fills an empty home from a backup. No daemon may run. Everything here blocks."""

from __future__ import annotations

import dataclasses
import secrets
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

import sqlalchemy as sa

from torpor import durable, faults, wire
from torpor.checkpoints import local, manifest
from torpor.checkpoints.archive import fetch, save
from torpor.checkpoints.archive.chunk_store import ChunkStore
from torpor.checkpoints.archive.manifests import Manifest
from torpor.checkpoints.archive.store import Archive
from torpor.checkpoints.artifacts import Artifacts
from torpor.checkpoints.chunks.parallel import Progress, no_progress
from torpor.checkpoints.local import LocalCheckpoints
from torpor.checkpoints.mapped import MappedFiles
from torpor.core.home_checks import RESTORING
from torpor.core.settings import KEY_FILE, HostSettings, existing_key
from torpor.errors import ConflictError, DamagedError, InvalidError, NotFoundError
from torpor.features.backup import target, volume_index, volume_writer
from torpor.features.backup.snapshot import Contents, reading
from torpor.features.storage import metadata
from torpor.features.storage.settings import OWN_ARCHIVE, StorageSettings
from torpor.records import archived, checkpoints, migrations, sandboxes, sqlite_files, volumes
from torpor.records.archived import CopyState
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.database import HomeRecords, sqlite_engine
from torpor.records.sandboxes import Tier
from torpor.toolchain.process import run

# What an empty home may hold: locks, logs and caches.
_HARMLESS = {
    wire.LOCK,
    wire.SOCKET,
    "start.lock",
    "daemon.log",
    "artifacts",
    "booted",
    "mapped",
    "lost+found",
}


@dataclasses.dataclass(frozen=True)
class Restore:
    name: str
    sandboxes: int
    checkpoints: int
    volumes: int
    were_running: list[str]
    problems: list[str]  # what the backup lacks


def refuse_unless_empty(home: Path) -> None:
    if home.is_dir() and not (home / RESTORING).exists() and (held := _entries(home)):
        message = f"{home} is not empty: it has {held[0].name}; set TORPOR_HOME to a new folder"
        raise ConflictError(message, code="home_not_empty")


def _entries(home: Path) -> list[Path]:
    return sorted(path for path in home.iterdir() if path.name not in _HARMLESS)


def _clear(home: Path) -> None:
    """Empty the home with chmod and rm, which cope with a volume's locked or very deep folders."""
    if made := [path for path in _entries(home) if path.name != RESTORING]:
        for program, *options in (("chmod", "-R", "u+rwX"), ("rm", "-rf")):
            run("clear the home", [shutil.which(program) or f"/bin/{program}", *options, "--", *made], env={})


def restore(home: Path, url: str, name: str | None = None, progress: Progress = no_progress) -> Restore:
    settings = HostSettings.load()
    if settings.database_url is not None:
        raise InvalidError("a backup is of a single host; unset TORPOR_DATABASE_URL", code="single_host_only")
    refuse_unless_empty(home)
    key = existing_key(home, settings) if settings.operator_key else None
    if (folder := target.folder_of(url)) and not folder.is_dir():
        raise NotFoundError(f"there is no backup in {url}", code="backup_not_found")
    with target.opened(url, key) as chunk_store:
        with target.backup_errors():
            found, about = target.read(chunk_store, _choose(url, target.names(chunk_store), name))
        durable.write(home / RESTORING, b"")  # while this is there, no daemon starts
        try:
            _clear(home)
            contents = _Restorer(home, chunk_store, found, settings, progress).run(about)
            faults.point("restore-written")
        except BaseException:
            _clear(home)
            (home / RESTORING).unlink()
            raise
    durable.sync_disk(home)
    (home / RESTORING).unlink()
    durable.sync(home)
    counts = contents.sandboxes, len(contents.checkpoints), len(contents.volumes)
    return Restore(found.name, *counts, contents.running, about.problems)


def _choose(url: str, names: list[str], wanted: str | None) -> str:
    if not names or wanted not in (None, *names):
        there = f" called {(wanted or '')[:80]!r}; there are {', '.join(names)}" if names else ""
        raise NotFoundError(f"there is no backup in {url}{there}", code="backup_not_found")
    return wanted or names[-1]


class _Restorer:
    def __init__(
        self, home: Path, chunk_store: ChunkStore, found: Manifest, settings: HostSettings, progress: Progress
    ) -> None:
        self._home, self._chunks, self._manifest = home, chunk_store, found
        self._settings, self._progress = settings, progress
        self._staging = home / ".restoring"
        self._staging.mkdir(0o700)
        for name in ("checkpoints", "volumes"):
            (home / name).mkdir(0o700)
        self._local = LocalCheckpoints(home / "checkpoints", MappedFiles(home / "mapped"))

    def _fetch(self, targets: dict[str, Path], seeds: Sequence[tuple[str, str, str]] = ()) -> None:
        with target.backup_errors():
            fetch.fetch(self._chunks, self._manifest, targets, self._progress, seeds)

    def run(self, about: target.About) -> Contents:
        self._fetch({target.HOME: self._staging / target.HOME})
        for path in (self._staging / target.HOME).iterdir():
            path.chmod(0o700 if path.is_dir() else 0o600)
            path.rename(self._home / path.name)
        key = existing_key(self._home, self._settings)
        if key is None or target.key_check(key) != about.key_check:
            message = "set TORPOR_OPERATOR_KEY to the key of the host that wrote this backup"
            raise InvalidError(message, code="backup_key_mismatch")
        if about.key_in_home:  # or a daemon without the variable would make a new key
            durable.write(self._home / KEY_FILE, f"{key.hex()}\n".encode())
        migrations.upgrade(engine := sqlite_engine(self._home / sqlite_files.NAME))
        engine.dispose()
        with reading(self._home / sqlite_files.NAME) as connection:
            contents = Contents.of(connection)
            self._restore_artifacts(contents)
            self._restore_checkpoints(connection, contents, key)
            for table in (sandboxes.table, volumes.table):
                connection.execute(table.update().values(host=self._settings.host_name))
        for volume_id in contents.volumes:
            if root := self._manifest.roots.get(target.volume_label(volume_id)):
                with target.backup_errors():
                    nodes = volume_index.load(self._chunks, root)
                    volume_writer.write(self._chunks, nodes, self._home / "volumes" / volume_id)
        shutil.rmtree(self._staging)
        HomeRecords(self._home).close()  # which writes the stamp and the mirror
        return contents

    def _restore_artifacts(self, contents: Contents) -> None:
        artifacts = Artifacts(self._home / "artifacts")
        lacking = {
            each for each in contents.artifacts & self._manifest.roots.keys() if not artifacts.whole(each)
        }
        self._fetch({digest: self._staging / digest for digest in lacking})
        for digest in lacking:
            if not artifacts.adopt(self._staging / digest, digest):
                raise DamagedError(
                    f"the backup's artifact {digest[:12]} has another digest", code="backup_damaged"
                )

    def _restore_checkpoints(self, connection: sa.Connection, contents: Contents, key: bytes) -> None:
        """Put each checkpoint back in its tier, leaving the former home's part of the archive alone."""
        box, restored = sandboxes.table.c, dict[str, str]()  # the first checkpoint of each label
        latest: dict[tuple[str, bool], str] = {}  # by sandbox, of memory and of files
        sunk = set(connection.scalars(sa.select(box.checkpoint_id).where(box.tier == Tier.ARCHIVE)))
        connection.execute(archived.table.delete())
        durable.write(self._home / OWN_ARCHIVE, f"restored-{secrets.token_hex(6)}\n".encode())
        for point in contents.checkpoints:
            if (label := target.checkpoint_label(point.digest)) not in self._manifest.roots:
                continue
            if point.tier is Tier.ARCHIVE or point.id in sunk:
                self._fetch({label: self._staging / label})
                self._archive(connection, point, self._staging / label, key)
                shutil.rmtree(self._staging / label)
            elif label in restored:
                self._local.duplicate(restored[label], point.id)
            else:  # it shares chunks with these again, or the home could be many times its former size
                near = filter(None, (point.parent_id, latest.get((point.sandbox_id, point.memory))))
                seeds = [(self._manifest.name, "", str(self._local.folder(each))) for each in near]
                self._fetch({label: self._local.folder(point.id)}, seeds)
                restored[label] = latest[point.sandbox_id, point.memory] = point.id
            if (folder := self._local.folder(point.id)).exists():
                checkpoints.recount(connection, point.id, local.parts(folder), time.time())

    def _archive(self, connection: sa.Connection, point: CheckpointRecord, folder: Path, key: bytes) -> None:
        location = StorageSettings.load().location(self._home, key)
        if location.url.startswith("file://"):
            Path(location.url.removeprefix("file://")).mkdir(0o700, parents=True, exist_ok=True)
        needed = [self._home / "artifacts" / digest for digest in metadata.needs(point.build, point.memory)]
        sources = [save.Source(path.name, str(path), shared=True) for path in needed if path.exists()]
        text = (folder / manifest.NAME).read_bytes()
        sources.append(save.Source.of_checkpoint(metadata.CHECKPOINT, folder, text))
        owner = sandboxes.get(connection, point.sandbox_id)
        about = metadata.for_archive(point, owner, text.decode())
        (archive := Archive(location)).check(writing=True)
        with archive.chunk_store(point.project_id) as chunk_store:
            save.save(chunk_store, point.id, sources, about, read_back=False)
        archived.begin(connection, point)
        archived.update(connection, point.id, copy=CopyState.COMPLETE)
        checkpoints.update(connection, point.id, tier=Tier.ARCHIVE)
