"""Writes a backup.

Its manifest comes last, so one that is cut short harms no other. Everything here blocks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from blake3 import blake3

from torpor import faults
from torpor.checkpoints import manifest
from torpor.checkpoints.archive import gc, manifests, save, verify
from torpor.checkpoints.archive.chunk_store import ChunkStore
from torpor.checkpoints.archive.manifests import Manifest
from torpor.core import home_contents
from torpor.core.settings import KEY_FILE, HostSettings, existing_key
from torpor.errors import ConflictError, DamagedError, InvalidError, TorporError, UnavailableError
from torpor.features.backup import snapshot, target, volume_index
from torpor.features.backup.volume_reader import VolumeReader
from torpor.records import sqlite_files
from torpor.records.checkpoints import CheckpointRecord

_VOLUME_PASSES = 4


class Daemon(Protocol):
    """What a backup needs from the running daemon."""

    key_check: str
    archive_url: str

    def while_prepared(self, work: Callable[[], None]) -> list[str]:
        """See `preparing.prepared`."""

    def fetch(self, checkpoint_id: str) -> None:
        """See `preparing.fetch`."""


@dataclasses.dataclass
class Backup:
    url: str
    name: str = ""
    sandboxes: int = 0
    checkpoints: int = 0
    volumes: int = 0
    new_bytes: int = 0
    holds_key: bool = False
    encrypted: bool = False
    damage: list[str] = dataclasses.field(default_factory=list)  # in earlier backups; this one has none of it
    problems: list[str] = dataclasses.field(default_factory=list)  # what this one lacks


def back_up(
    home: Path, url: str, daemon: Daemon, *, encrypt: bool = False, keep: int = 3, read_back: bool = True
) -> Backup:
    key = existing_key(home, HostSettings.load())
    if encrypt and (key is None or target.key_check(key) != daemon.key_check):
        raise InvalidError(
            "--encrypt needs the daemon's key; set TORPOR_OPERATOR_KEY", code="backup_key_mismatch"
        )
    folder = target.folder_of(url)
    is_archive = (folder or url) == (target.folder_of(daemon.archive_url) or daemon.archive_url)
    if is_archive or (folder and folder.is_relative_to(home.resolve())):
        raise InvalidError("a backup must be outside the home and the archive; choose another place")
    if folder:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    with (
        snapshot.staging(home),
        target.opened(url, key, encrypt=encrypt) as chunk_store,
        target.backup_errors(),
    ):
        writer = _Writer(home, chunk_store, daemon, Backup(url, encrypted=encrypt))
        writer.read_earlier(read_back)
        writer.write()
        if not writer.result.problems:  # or a backup with gaps would push out a whole one
            writer.prune(keep)
        return writer.result


class _Writer:
    def __init__(self, home: Path, chunk_store: ChunkStore, daemon: Daemon, result: Backup) -> None:
        self._home, self._chunks, self._daemon, self.result = home, chunk_store, daemon, result
        self._earlier: dict[str, bytes] = {}  # roots by label
        self._roots: dict[str, bytes] = {}
        self._readers: dict[str, VolumeReader] = {}
        self._began_at = time.time()
        own_key = existing_key(home, HostSettings.model_construct(operator_key=None))
        self._key_in_home = own_key is not None and target.key_check(own_key) == daemon.key_check
        with snapshot.reading(home / sqlite_files.NAME) as connection:
            self._lineage = snapshot.lineage(connection)

    def read_earlier(self, read_back: bool) -> None:
        for name in target.names(self._chunks):
            try:
                found, about = target.read(self._chunks, name)
            except DamagedError as error:
                if error.code == "format_too_new":
                    raise
                continue
            if about.home != self._lineage:
                message = f"{self.result.url} holds the backups of another home; choose another place"
                raise ConflictError(message, code="backup_foreign")
            self._earlier |= found.roots
        if read_back:  # which condemns damaged packs, so that their chunks are written again
            self.result.damage = [
                f"{each.object}: {each.problem}" for each in verify.verify(self._chunks).damage
            ]
        self._chunks.refresh()

    def write(self) -> None:
        home, result = self._home, self.result
        for volume_id in home_contents.volumes(home):
            with contextlib.suppress(FileNotFoundError):
                self._reader(volume_id).read()
        snapshot.link_ahead(home)
        result.problems += self._daemon.while_prepared(self._take_snapshot)
        found = self._contents
        for volume_id in found.volumes.keys() & self._readers.keys():
            nodes = self._readers.pop(volume_id).nodes
            self._roots[target.volume_label(volume_id)] = volume_index.store(self._chunks, nodes)
        for checkpoint in found.checkpoints:
            self._store_checkpoint(checkpoint)
        for digest in sorted(found.artifacts):
            try:
                if not self._reuse(digest):
                    self._store(save.Source(digest, str(home / "artifacts" / digest), shared=True))
            except (FileNotFoundError, DamagedError):
                result.problems.append(
                    f"the image or runtime {digest[:12]}: it is missing or damaged in the home"
                )
        self._store_home()
        result.sandboxes, result.checkpoints = found.sandboxes, len(found.checkpoints)
        result.volumes = len(found.volumes)
        self._commit()

    def _reader(self, volume_id: str) -> VolumeReader:
        if volume_id not in self._readers:
            former = []
            with contextlib.suppress(KeyError, DamagedError):
                former = volume_index.load(self._chunks, self._earlier[target.volume_label(volume_id)])
            self._readers[volume_id] = VolumeReader(self._chunks, self._home / "volumes" / volume_id, former)
        return self._readers[volume_id]

    def _take_snapshot(self) -> None:
        """Take the snapshot and the last pass over each volume, while the volumes' writers are frozen."""
        self._contents, self._lacking = snapshot.take(self._home)
        for volume_id, name in self._contents.volumes.items():
            reader, problems = self._reader(volume_id), self.result.problems
            try:
                if not any(reader.read() for _ in range(_VOLUME_PASSES)):
                    problems.append(f"volume {name}: it kept changing, so its files are of several moments")
            except FileNotFoundError:
                del self._readers[volume_id]
                problems.append(f"volume {name}: its folder is gone")
            if reader.unread:
                problems.append(
                    f"volume {name}: {len(reader.unread)} entries were not read, as {reader.unread[0]}"
                )
        for name in self._lacking & self._contents.journal:
            self.result.problems.append(f"the journal's file {name}: it is missing from the home")

    def _store_checkpoint(self, checkpoint: CheckpointRecord) -> None:
        label, folder = (
            target.checkpoint_label(checkpoint.digest),
            snapshot.checkpoint_folder(self._home, checkpoint.id),
        )
        try:
            if self._reuse(label):
                return
            if not folder.exists() and checkpoint.id in self._contents.in_archive:
                self._fetch(checkpoint)
            if blake3(text := (folder / manifest.NAME).read_bytes()).hexdigest() != checkpoint.digest:
                raise DamagedError("its manifest has changed")
            self._store(save.Source.of_checkpoint(label, folder, text))
        except (FileNotFoundError, DamagedError):
            what = f"checkpoint {checkpoint.name or checkpoint.id} of sandbox {checkpoint.sandbox_id}"
            self.result.problems.append(f"{what}: it is missing or damaged; run `torpor verify`")
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _fetch(self, checkpoint: CheckpointRecord) -> None:
        try:
            self._daemon.fetch(checkpoint.id)
        except DamagedError:
            raise
        except TorporError as error:  # under a code of its own, since it is not about the backup's place
            message = f"checkpoint {checkpoint.id} could not be fetched: {error.message}"
            raise UnavailableError(message, code="backup_fetch_failed") from error

    def _store_home(self) -> None:
        staged = snapshot.home_folder(self._home)
        self.result.holds_key = self._key_in_home and not self.result.encrypted
        for name in ["loopback.json", *([KEY_FILE] if self.result.holds_key else [])]:
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(self._home / name, staged / name)
        self._store(save.Source(target.HOME, str(staged)))

    def _reuse(self, label: str) -> bool:
        """Reuse the stored data for a label that names its content. False if it has to be stored."""
        if (
            label not in self._roots
            and label in self._earlier
            and save.is_stored(self._chunks, self._earlier[label])
        ):
            self._roots[label] = self._earlier[label]
        return label in self._roots

    def _store(self, source: save.Source) -> None:
        self._roots[source.label] = save.store(self._chunks, [source])[source.label][0]

    def _commit(self) -> None:
        chunk_store, result = self._chunks, self.result
        number = 1 + max(map(target.number_of, target.names(chunk_store)), default=0)
        result.name = time.strftime(f"%Y%m%dT%H%M%SZ-{number}", time.gmtime())
        about = target.About(
            home=self._lineage,
            key_check=self._daemon.key_check,
            key_in_home=self._key_in_home,
            problems=result.problems,
        )
        faults.point("backup-stored")
        manifests.write(chunk_store, Manifest(result.name, self._roots, [], about.model_dump()))
        chunk_store.refresh()
        if not all(save.is_stored(chunk_store, root) for root in self._roots.values()):
            chunk_store.bucket.delete(chunk_store.key("manifests", result.name))
            message = f"something else removed data from {result.url} during the backup; try again"
            raise UnavailableError(message, code="backup_overtaken")
        result.new_bytes = chunk_store.written_bytes

    def prune(self, keep: int) -> None:
        for name in target.names(self._chunks)[:-keep]:
            self._chunks.bucket.delete(self._chunks.key("manifests", name))
        self.result.damage += map(
            target.reword, gc.collect(self._chunks, spare_since=self._began_at).problems
        )
