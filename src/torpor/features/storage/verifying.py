"""`torpor verify`: reads all that a project stores, and reports what is damaged and whom that affects."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection

from pydantic import BaseModel

from torpor import durable
from torpor.checkpoints.artifacts import size_of
from torpor.checkpoints.chunks import recipes
from torpor.checkpoints.chunks.reading import FileDamagedError, LostChunks
from torpor.core.host import Host
from torpor.errors import DamagedError, UnavailableError
from torpor.features.storage.transfers import Transfers
from torpor.records import archived, checkpoints, sandboxes
from torpor.records.archived import CopyState
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import SandboxRecord, State, Tier

_SHARED_DAMAGE = (
    "it has changed, and these checkpoints need it; put it back from a backup, or delete them. Later saves "
    "do not rely on it"
)


class Damage(BaseModel):
    object: str
    problem: str
    checkpoints: list[str]
    sandboxes: list[str]


class Verification(BaseModel):
    ok: bool = True
    objects: int = 0
    bytes: int = 0
    damage: list[Damage] = []


async def verify(transfers: Transfers, project_id: str) -> Verification:
    check = _Check(transfers, project_id)
    await check.run()
    check.report.ok = not check.report.damage
    return check.report


def _chunks_in(error: DamagedError) -> tuple[int, str] | None:
    """The inode and path of the damaged file, if it is one that checkpoints share."""
    if isinstance(cause := error.__cause__, FileDamagedError) and cause.path.suffix in recipes.SUFFIXES:
        with contextlib.suppress(OSError):
            return cause.path.stat().st_ino, str(cause.path)
    return None


class _Check:
    def __init__(self, transfers: Transfers, project_id: str) -> None:
        self._transfers, self._project_id = transfers, project_id
        self._host: Host = transfers.host
        self._points: list[CheckpointRecord] = []
        self._living: list[SandboxRecord] = []
        self._seen: LostChunks = {}
        self._shared: dict[int, tuple[str, list[str]]] = {}  # damaged files and their checkpoints, by inode
        self.report = Verification()

    async def run(self) -> None:
        await self._read_records()
        local = [each for each in self._points if each.tier is Tier.DISK]
        with self._transfers.tracked("verify", self._project_id) as transfer:
            for checkpoint in local:
                transfer.report(self.report.bytes, sum(each.held_bytes for each in local))
                await self._checkpoint(checkpoint)
            for path, points in self._shared.values():
                self._add(path, _SHARED_DAMAGE, points)
            builds = [each.build for each in self._points] + [each.build for each in self._living]
            for digest, part in {d: part for build in builds for part, d in build.digests.items()}.items():
                await self._artifact(part, digest)
        await self._archive()

    async def _read_records(self) -> None:
        points = checkpoints.table.c.project_id == self._project_id
        living = sandboxes.table.c.project_id == self._project_id, sandboxes.table.c.state != State.TERMINATED
        self._points, self._living = await self._host.records.read(
            lambda connection: (checkpoints.where(connection, points), sandboxes.where(connection, *living))
        )

    def _add(self, name: str, problem: str, points: Collection[str], also: Collection[str] = ()) -> None:
        owners = {each.sandbox_id for each in self._points if each.id in points} | set(also)
        affected = [each.id for each in self._living if each.id in owners or each.checkpoint_id in points]
        self.report.damage.append(
            Damage(object=name, problem=problem, checkpoints=sorted(points), sandboxes=affected)
        )

    async def _checkpoint(self, checkpoint: CheckpointRecord) -> None:
        host, folder = self._host, self._host.checkpoints.folder(checkpoint.id)
        self.report.objects += 1
        self.report.bytes += checkpoint.held_bytes
        try:
            await asyncio.to_thread(host.checkpoints.verify, checkpoint.id, checkpoint.digest, self._seen)
        except DamagedError as error:
            # It may have been superseded or archived while it was read.
            if await host.records.read(lambda connection: checkpoints.get(connection, checkpoint.id)):
                if not (is_archived := await self._transfers.has(checkpoint.id)) and (
                    pack := _chunks_in(error)
                ):
                    self._shared.setdefault(pack[0], (pack[1], []))[1].append(checkpoint.id)
                elif not is_archived:
                    self._add(str(folder), error.message, [checkpoint.id])
                elif folder.exists():
                    advice = "the archive has a copy, which is fetched if you delete this folder"
                    self._add(str(folder), f"{error.message.partition(';')[0]}; {advice}", [checkpoint.id])

    async def _artifact(self, part: str, digest: str) -> None:
        path = self._host.artifacts.path(digest)
        self.report.objects += 1
        try:
            self.report.bytes += await asyncio.to_thread(size_of, path)
            if await asyncio.to_thread(durable.digest, path) == digest:
                return
            problem = f"this {part} has changed; delete it, and it is replaced from the cache or the archive"
        except OSError as error:
            if self._host.cluster.shared and not path.exists():  # only other hosts have needed it
                return
            problem = f"this {part} cannot be read ({error.strerror}); the cache or the archive may have it"
        points = [each.id for each in self._points if digest in each.build.digests.values()]
        users = [each.id for each in self._living if digest in each.build.digests.values()]
        self._add(str(path), problem, points, users)

    async def _archive(self) -> None:
        project_id, url = self._project_id, self._transfers.location.url
        expected = await self._host.records.read(lambda c: archived.ids(c, project_id, CopyState.COMPLETE))
        try:
            found = await self._transfers.run("verify", project_id, expected=expected)
        except UnavailableError as error:
            self._add(url, error.message, expected)
            return
        self.report.objects += found["objects"]
        self.report.bytes += found["bytes"]
        await self._read_records()
        present = {each.id for each in self._points}
        for each in found["damage"]:
            points = present.intersection(each["checkpoints"])
            if points or not each["missing"]:  # else it was deleted and collected meanwhile
                self._add(f"{url.removeprefix('file://')}/{each['object']}", each["problem"], points)
