"""Copies checkpoints to the archive and back."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from blake3 import blake3

from torpor import faults
from torpor.checkpoints import local, manifest
from torpor.checkpoints.archive import jobs
from torpor.checkpoints.archive.save import Source
from torpor.checkpoints.artifacts import discard
from torpor.core.host import Host
from torpor.core.locks import NamedLocks
from torpor.errors import DamagedError, InvalidError, UnavailableError
from torpor.features.storage import metadata
from torpor.features.storage.settings import StorageSettings
from torpor.records import archived, checkpoints, copies, sandboxes
from torpor.records.archived import CopyState
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import Tier

_AT_ONCE = 4  # of each direction, so that a wake never queues behind uploads
_CHECK_SECONDS = 3

log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Transfer:
    """The progress of one job on the archive."""

    job: str
    project_id: str
    checkpoint_id: str | None
    sandbox_id: str | None
    started_at: float
    done_bytes: int = 0
    total_bytes: int = 0

    def report(self, done: int, total: int) -> None:
        self.done_bytes, self.total_bytes = done, total


class Transfers:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.settings = StorageSettings.load()
        self.location = self.settings.location(host.home, host.operator_key)
        self.partial = host.home / "fetching"  # outlives the daemon, so that a fetch carries on
        # In a fleet, every pause and every migration waits for one.
        self.workers = jobs.Workers(kept=int(host.settings.database_url is not None))
        self.running: list[Transfer] = []
        self.arriving: Counter[str] = Counter()  # artifacts that an import needs, and no record names yet
        self._limits = {"save": asyncio.Semaphore(_AT_ONCE), "fetch": asyncio.Semaphore(_AT_ONCE)}
        self._locks = NamedLocks()

    async def check(self) -> None:
        """Check the archive at the daemon's start.

        Wrong settings stop the daemon. An archive that is only down does not on a single host, since much
        runs without it.
        """
        self.partial.mkdir(mode=0o700, exist_ok=True)
        used = await self.host.records.read(lambda c: c.scalar(sa.select(archived.table.c.copy).limit(1)))
        # A folder that held something and is gone may be a mount that is missing. It must not look empty.
        if self.location.url.startswith("file://") and not used:
            try:
                Path(self.location.url.removeprefix("file://")).mkdir(0o700, parents=True, exist_ok=True)
            except OSError as error:
                message = f"cannot make {error.filename} ({error.strerror}); check TORPOR_ARCHIVE_URL"
                raise InvalidError(message, code="invalid_setting") from error
        if self.settings.archive_url or self.settings.archive_encrypt:
            try:
                hasty = dataclasses.replace(self.location, patience=1, timeout=_CHECK_SECONDS)
                await self.workers.run(hasty, "check")
            except UnavailableError as error:
                if self.host.cluster.shared:
                    raise
                log.warning("%s; what rests on disk stays there until it is back", error)

    @contextlib.contextmanager
    def tracked(self, job: str, project_id: str, of: CheckpointRecord | None = None) -> Iterator[Transfer]:
        transfer = Transfer(
            job, project_id, of.id if of else None, of.sandbox_id if of else None, self.host.clock.now()
        )
        self.running.append(transfer)
        try:
            yield transfer
        finally:
            self.running.remove(transfer)

    async def run(self, job: str, project_id: str, of: CheckpointRecord | None = None, **options: Any) -> Any:
        with self.tracked(job, project_id, of) as transfer:
            async with self._limits.get(job, contextlib.nullcontext()):
                return await self.workers.run(
                    self.location, job, transfer.report, project=project_id, **options
                )

    def lock_for(self, name: str) -> asyncio.Lock:
        """The lock that is held while a checkpoint's folder, or an artifact, is fetched or removed."""
        return self._locks[name]

    async def save(self, checkpoint: CheckpointRecord, *, read_back: bool = True) -> int:
        """Make the archive's copy complete, and return the bytes that this added. Pin the checkpoint first.

        A copy that is there already is read back, since the local one is about to go on the strength of it.
        """
        host, folder = self.host, self.host.checkpoints.folder(checkpoint.id)
        if not folder.exists() and await self.has(checkpoint.id):
            return 0
        text = await asyncio.to_thread(self._manifest_text, checkpoint)
        source = Source.of_checkpoint(metadata.CHECKPOINT, folder, text)
        own = dataclasses.asdict(source) | await self._shared_with_former(checkpoint, source.digests)
        shared = [
            {"label": digest, "path": str(path), "shared": True}
            for digest, path in (await metadata.artifacts_of(host, checkpoint)).items()
        ]
        await host.records.write(lambda connection: archived.begin(connection, checkpoint))
        faults.point("archive-begun")
        owner = await host.records.read_inline(
            lambda connection: sandboxes.get(connection, checkpoint.sandbox_id)
        )
        about = metadata.for_archive(checkpoint, owner, text.decode())
        options = {"name": checkpoint.id, "sources": [own, *shared], "about": about, "read_back": read_back}
        result = await self.run("save", checkpoint.project_id, checkpoint, **options)
        faults.point("archive-saved")
        await host.records.write(lambda c: archived.update(c, checkpoint.id, copy=CopyState.COMPLETE))
        return int(result["new_bytes"])

    async def _shared_with_former(
        self, checkpoint: CheckpointRecord, digests: Mapping[str, str]
    ) -> dict[str, Any]:
        """Name the files that an autosave shares with the one before it, which the archive may hold."""
        if checkpoint.kind is checkpoints.CheckpointKind.AUTOSAVE:
            found = await self.host.records.read(lambda c: checkpoints.autosaves(c, checkpoint.sandbox_id))
            for former in (each for each in reversed(found) if each.id != checkpoint.id):
                with contextlib.suppress(DamagedError):  # its folder is on another host
                    files = manifest.parse(await asyncio.to_thread(self._manifest_text, former)).files
                    unchanged = [name for name, file in files.items() if digests.get(name) == file.digest]
                    return {"former": former.id, "unchanged": unchanged}
        return {}

    def _manifest_text(self, checkpoint: CheckpointRecord) -> bytes:
        path = self.host.checkpoints.folder(checkpoint.id) / manifest.NAME
        with contextlib.suppress(OSError):
            if blake3(text := path.read_bytes()).hexdigest() == checkpoint.digest:
                return text
        message = f"{path} is not what was written, so it was not archived; run `torpor verify`"
        raise DamagedError(message, code="checkpoint_damaged")

    async def has(self, checkpoint_id: str) -> bool:
        return (
            await self.host.records.read(lambda c: archived.copy_of(c, checkpoint_id)) is CopyState.COMPLETE
        )

    async def fetch(self, checkpoint: CheckpointRecord, seeds: Sequence[str] = ()) -> None:
        """Download a checkpoint to its folder.

        `seeds` are local checkpoints that may have many of its chunks.
        """
        host, staged = self.host, self.partial / checkpoint.id

        def record(connection: sa.Connection) -> None:
            checkpoints.update(connection, checkpoint.id, tier=Tier.DISK)
            checkpoints.recount(connection, checkpoint.id, local.parts(staged), host.clock.now())
            archived.update(connection, checkpoint.id, since=host.clock.now())
            if host.cluster.shared:
                copies.add(connection, checkpoint, host.name)

        async with self.lock_for(checkpoint.id):
            if host.checkpoints.folder(checkpoint.id).exists() or not await self.has(checkpoint.id):
                return
            targets = {metadata.CHECKPOINT: str(staged)}
            near = [(seed, metadata.CHECKPOINT, str(host.checkpoints.folder(seed))) for seed in seeds]
            await self.run(
                "fetch", checkpoint.project_id, checkpoint, name=checkpoint.id, targets=targets, seeds=near
            )
            faults.point("fetch-arrived")
            # The record first: a folder that the records do not know of would never be archived again.
            await host.records.write(record)
            faults.point("fetch-recorded")
            await asyncio.to_thread(host.checkpoints.publish, staged, checkpoint.id)
            faults.point("fetch-published")

    async def fetch_artifact(self, project_id: str, digest: str) -> None:
        stored = await self.host.records.read(lambda connection: archived.complete(connection, project_id))
        holder = next((each for each in stored if digest in metadata.needs(each.build, each.memory)), None)
        async with self.lock_for(digest):
            if holder is not None and not self.host.artifacts.path(digest).exists():
                staged = self.partial / digest
                await self.run("fetch", project_id, holder, name=holder.id, targets={digest: str(staged)})
                if not await asyncio.to_thread(self.host.artifacts.adopt, staged, digest):
                    await asyncio.to_thread(discard, staged)
