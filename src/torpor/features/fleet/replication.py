"""Copies to shared storage whatever another host would need, before a record points to it, and fetches it."""

from __future__ import annotations

import asyncio
import contextlib
import platform
import secrets
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import sqlalchemy as sa

from torpor import durable, faults
from torpor.checkpoints import manifest
from torpor.checkpoints.artifacts import discard
from torpor.core.host import Host
from torpor.core.slots import OvertakenError, Slot
from torpor.errors import DamagedError
from torpor.features.storage import metadata
from torpor.features.storage.feature import Storage
from torpor.features.storage.transfers import Transfers
from torpor.network import pipes
from torpor.records import archived, checkpoints, copies, hosts, images, journal, sandboxes
from torpor.records.archived import CopyState
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.copies import files
from torpor.records.sandboxes import SandboxRecord, Tier

_FILE = "file"  # the label of a shared file that is no artifact
_SEED_SECONDS = 600  # how long a superseded folder stays on a host that its sandbox may come back to
_SEEDS = 2


def own_cpu() -> list[str]:
    return [platform.machine(), *manifest.cpu_features()]


def _cpu_needed(folder: Path) -> list[str]:
    """What a host's CPU must have to restore a checkpoint. Without its manifest, all that this one has."""
    try:
        found = manifest.parse((folder / manifest.NAME).read_bytes())
    except (OSError, DamagedError):
        return own_cpu()
    return [found.machine, *found.cpu_features]


class Replicator:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._ahead: set[str] = set()  # checkpoints that were shared aside, until their commit

    @property
    def _transfers(self) -> Transfers:
        return self._host.use(Storage).transfers

    async def share(self, checkpoint: CheckpointRecord) -> None:
        if checkpoint.id in self._ahead:
            return self._ahead.remove(checkpoint.id)
        await self.share_artifacts(checkpoint.project_id, metadata.needs(checkpoint.build, checkpoint.memory))
        await self._transfers.save(checkpoint, read_back=False)
        faults.point("checkpoint-shared")

    async def share_aside(
        self, slot: Slot, checkpoint: CheckpointRecord, wanted: Callable[[], bool] = lambda: True
    ) -> None:
        """Upload a background save with the sandbox's lock released, so that no call waits for it.

        The caller holds the lock, and commits next unless this raises `OvertakenError`.
        """

        def standing() -> object:
            record, guest = slot.record, slot.guest
            moment = record.state, record.changed_at, record.generation, record.checkpoint_id, record.saved
            return moment, slot.foreign, guest, guest and guest.death

        async def until_overtaken() -> None:
            while standing() == before:
                await slot.next_change().wait()

        before = standing()
        slot.lock.release()
        try:
            await pipes.first(self.share(checkpoint), until_overtaken())
        finally:
            await slot.lock.acquire()
            if standing() != before or not wanted():
                raise OvertakenError
        self._ahead.add(checkpoint.id)

    async def share_build(self, record: SandboxRecord) -> None:
        """Upload a new sandbox's artifacts. One with `recover` waits, since it may recover from its image."""
        sharing = self.share_artifacts(record.project_id, record.build.digests.values())
        if record.spec.recover:
            await sharing
        else:
            self._host.tasks.spawn(sharing)

    async def share_artifacts(self, project_id: str, digests: Iterable[str]) -> None:
        wanted = set(digests)
        async with self._transfers.lock_for(f"{project_id}/{'/'.join(sorted(wanted))}"):
            lacking = wanted - (await self._names(project_id, wanted)).keys()
            paths = {digest: self._host.artifacts.path(digest) for digest in lacking}
            sources = [
                {"label": d, "path": str(path), "shared": True} for d, path in paths.items() if path.exists()
            ]
            if sources:
                await self._save(project_id, [str(source["label"]) for source in sources], sources)

    async def share_file(self, project_id: str, path: Path) -> None:
        await self._save(project_id, [path.name], [{"label": _FILE, "path": str(path)}])

    async def _save(self, project_id: str, labels: list[str], sources: Iterable[object]) -> None:
        name, now = f"files-{secrets.token_hex(12)}", self._host.clock.now()
        row = {"checkpoint_id": name, "project_id": project_id, "copy": CopyState.BEGUN, "since": now}
        await self._host.records.write(lambda c: c.execute(archived.table.insert(), row).close())
        await self._transfers.run("save", project_id, name=name, sources=sources, about={}, read_back=False)

        def write(connection: sa.Connection) -> None:
            connection.execute(
                files.delete().where(files.c.project_id == project_id, files.c.label.in_(labels))
            )
            own = {"project_id": project_id, "name": name, "created_at": now}
            connection.execute(files.insert(), [own | {"label": label} for label in labels])
            archived.update(connection, name, copy=CopyState.COMPLETE)

        await self._host.records.write(write)

    async def _names(self, project_id: str, labels: Iterable[str]) -> dict[str, str]:
        these = files.c.project_id == project_id, files.c.label.in_(list(labels))
        query = sa.select(files.c.label, files.c.name).where(*these)
        return dict(await self._host.records.read(lambda c: c.execute(query).all()))

    async def _fetch(self, project_id: str, label: str, inside: str) -> Path | None:
        if (name := (await self._names(project_id, [label])).get(label)) is None:
            return None
        staged = self._transfers.partial / label
        self._transfers.arriving[label] += 1  # or gc would take a journal's file for a leftover
        try:
            await self._transfers.run("fetch", project_id, name=name, targets={inside: str(staged)})
        finally:
            self._transfers.arriving -= Counter([label])
        return staged

    async def fetch_artifact(self, project_id: str, digest: str) -> None:
        artifacts = self._host.artifacts
        async with self._transfers.lock_for(digest):
            staged = (
                None if artifacts.path(digest).exists() else await self._fetch(project_id, digest, digest)
            )
            if staged and not await asyncio.to_thread(artifacts.adopt, staged, digest):
                await asyncio.to_thread(discard, staged)

    async def fetch_file(self, project_id: str, path: Path) -> None:
        with contextlib.suppress(DamagedError):  # whoever needs the file says that it is missing
            if not path.exists() and (staged := await self._fetch(project_id, path.name, _FILE)):
                await asyncio.to_thread(durable.publish, staged, path)

    async def fetch(self, checkpoint: CheckpointRecord) -> None:
        copy, family = copies.table.c, copies.table.c.sandbox_id == checkpoint.sandbox_id
        near = copies.held_by(self._host.name).where(family | (copy.checkpoint_id == checkpoint.parent_id))
        near = near.order_by(copy.drop_at.desc().nulls_last()).limit(_SEEDS)
        seeds = await self._host.records.read(lambda connection: connection.scalars(near).all())
        await self._transfers.fetch(checkpoint, [seed for seed in seeds if seed != checkpoint.id])

    def added(self, connection: sa.Connection, checkpoint: CheckpointRecord) -> None:
        copies.add(connection, checkpoint, self._host.name)
        if checkpoint.memory:
            cpu = _cpu_needed(self._host.checkpoints.folder(checkpoint.id))
            row = {"checkpoint_id": checkpoint.id, "project_id": checkpoint.project_id, "cpu": cpu}
            connection.execute(copies.needs.insert(), row)

    def removed(self, connection: sa.Connection, checkpoint: CheckpointRecord) -> None:
        """Forget this host's copy of a deleted checkpoint, and schedule the removal of the others."""
        this = copies.table.c.checkpoint_id == checkpoint.id
        connection.execute(copies.needs.delete().where(copies.needs.c.checkpoint_id == checkpoint.id))
        connection.execute(copies.table.delete().where(this, copies.table.c.host == self._host.name))
        owner = sandboxes.get(connection, checkpoint.sandbox_id)
        seeds = (
            checkpoint.kind is not checkpoints.CheckpointKind.DELETED
            and owner
            and owner.checkpoint_id is not None
        )
        connection.execute(
            copies.table.update().where(this).values(drop_at=hosts.NOW + _SEED_SECONDS if seeds else 0)
        )

    def ended(self, connection: sa.Connection, sandbox_id: str) -> None:
        seeds = copies.table.c.sandbox_id == sandbox_id, copies.table.c.drop_at.is_not(None)
        connection.execute(copies.table.update().where(*seeds).values(drop_at=0))

    async def drop_due(self) -> None:
        due = copies.table.c.host == self._host.name, copies.table.c.drop_at < hosts.NOW
        query = copies.table.delete().where(*due).returning(copies.table.c.checkpoint_id)
        for checkpoint_id in await self._host.records.write(lambda c: c.scalars(query).all()):
            await asyncio.to_thread(self._host.checkpoints.remove, checkpoint_id)

    async def take_stock(self) -> None:
        """Make the records say which checkpoint folders this host has, at start."""
        name, folders = self._host.name, {path.name for path in self._host.checkpoints.root.iterdir()}

        def write(connection: sa.Connection) -> None:
            recorded = set(connection.scalars(copies.held_by(name)))
            for checkpoint_id in recorded - folders:
                copies.drop(connection, checkpoint_id, name)
            for checkpoint_id in folders - recorded:
                if found := checkpoints.get(connection, checkpoint_id):
                    copies.add(connection, found, name)
                    checkpoints.update(connection, checkpoint_id, tier=Tier.DISK)

        await self._host.records.write(write)

    async def disown(self) -> None:
        """Mark for collection what no record names: shared files, and uploads that were never committed."""
        now, point, box, kept = self._host.clock.now(), checkpoints.table, sandboxes.table, archived.table.c
        old = now - max(3600, self._transfers.settings.gc_delay)
        named = sa.union(
            *(sa.select(table.c.body_file) for table in (journal.entries, journal.effects)),
            sa.select(images.table.c.digest),
            *(
                sa.select(table.c.build[part].as_string()).where(condition)
                for table, condition in ((point, sa.true()), (box, hosts.UNENDED))
                for part in ("program", "image", "interpreter", "agent")
            ),
        ).subquery()
        unnamed = ~sa.exists().where(named.c[0] == files.c.label), files.c.created_at < old
        orphaned = (
            ~sa.exists().where(point.c.id == kept.checkpoint_id),
            ~sa.exists().where(files.c.name == kept.checkpoint_id),
        )
        orphans = archived.table.update().where(
            kept["copy"] != CopyState.UNWANTED, kept.since < old, *orphaned
        )

        def write(connection: sa.Connection) -> None:
            connection.execute(files.delete().where(*unnamed))
            connection.execute(orphans.values(copy=CopyState.UNWANTED, since=now))

        await self._host.records.write(write)
