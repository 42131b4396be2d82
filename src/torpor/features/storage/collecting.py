"""`torpor gc`: frees what no checkpoint needs, in the archive and in the home."""

from __future__ import annotations

import asyncio
import math
from pathlib import Path

import sqlalchemy as sa
from pydantic import BaseModel

from torpor import faults
from torpor.checkpoints.artifacts import discard, size_of
from torpor.core.builds import BASE
from torpor.features.storage import pressure
from torpor.features.storage.transfers import Transfers
from torpor.records import archived, checkpoints, images, sandboxes
from torpor.records.archived import CopyState
from torpor.records.sandboxes import State
from torpor.records.spec import GuestBuild

_BATCH = 500
_UPLOAD_SECONDS = 900  # one that began before that is taken for abandoned
_GATHERING = 0.25  # of the delay


class Collection(BaseModel):
    dry_run: bool
    removed_checkpoints: int
    removed_packs: int
    removed_artifacts: int
    freed_bytes: int
    kept_bytes: int  # in the archive
    problems: list[str]


async def collect(
    transfers: Transfers, project_id: str, *, dry_run: bool = False, unwanted_by: float = math.inf
) -> Collection:
    """Remove a project's unwanted checkpoints and unused packs from the archive, and tidy the home.

    Any number of hosts may run this at once, beside any saves: the archive's own protocol sees to that.
    """
    host, table = transfers.host, archived.table.c
    own = table.project_id == project_id
    gone = sa.select(table.checkpoint_id).where(
        own, table["copy"] == CopyState.UNWANTED, table.since <= unwanted_by
    )
    unwanted = list(await host.records.read(lambda connection: connection.scalars(gone).all()))
    if unwanted and not dry_run:
        await transfers.run("forget", project_id, names=unwanted)
        faults.point("gc-forgotten")
    spare_since = min([host.clock.now(), *(t.started_at for t in transfers.running if t.job == "save")])
    if host.cluster.shared:  # or other hosts' pauses would have to send their packs again
        begun = own, table["copy"] == CopyState.BEGUN, table.since > spare_since - _UPLOAD_SECONDS
        first = await host.records.read(lambda c: c.scalar(sa.select(sa.func.min(table.since)).where(*begun)))
        spare_since = min(spare_since, first or spare_since)
    result = await transfers.run(
        "collect", project_id, spare_since=spare_since, dry_run=dry_run, without=unwanted
    )
    faults.point("gc-collected")

    def forget(connection: sa.Connection) -> None:
        for start in range(0, len(unwanted), _BATCH):
            chosen = archived.table.c.checkpoint_id.in_(unwanted[start : start + _BATCH])
            connection.execute(archived.table.delete().where(chosen))

    if not dry_run:
        await host.records.write(forget)
    artifacts, freed = await tidy_home(transfers, dry_run=dry_run)
    result["freed_bytes"] += freed
    return Collection(
        dry_run=dry_run, removed_checkpoints=len(unwanted), removed_artifacts=artifacts, **result
    )


async def tidy_home(transfers: Transfers, *, dry_run: bool = False) -> tuple[int, int]:
    """Remove the artifacts and partial downloads that nothing needs.

    Returns the artifacts' count and all bytes.
    """
    (artifacts, leftovers), freed = await _unneeded(transfers, dry_run), 0
    for path in (*artifacts, *leftovers):
        freed += await asyncio.to_thread(size_of, path)
        if not dry_run:
            await asyncio.to_thread(discard, path)
    return len(artifacts), freed


async def _unneeded(transfers: Transfers, dry_run: bool) -> tuple[list[Path], list[Path]]:
    """The unused artifacts, and the partial downloads of things that are gone, across all projects."""
    host = transfers.host
    if host.cluster.shared:  # a write fails if the database has been swapped for an older one
        await host.records.write(lambda connection: None)
    artifacts, partial = host.artifacts.digests(), {path.name for path in transfers.partial.iterdir()}
    needed = set(transfers.arriving) | await host.records.read(named_by_records)
    # Nothing is awaited from here until they are set aside, so nobody begins to use one in between.
    needed |= set(transfers.arriving) | host.builds.in_use
    place = host.artifacts.path if dry_run else host.artifacts.set_aside
    return (
        [place(digest) for digest in (artifacts & host.artifacts.digests()) - needed],
        [transfers.partial / name for name in partial - needed],
    )


def named_by_records(connection: sa.Connection) -> set[str]:
    """The artifact digests and checkpoint ids that the records still need."""
    box, point = sandboxes.table.c, checkpoints.table.c
    # The next sandbox is likely to be made of what the last one was, and the cache may have been cleared.
    latest = sa.select(box.build).where(box.spec["image"].as_string() == BASE).order_by(box.number.desc())
    queries = (
        sa.select(box.build).where(box.state != State.TERMINATED),
        sa.select(point.build),
        latest.limit(1),
    )
    builds = (GuestBuild.model_validate(row) for query in queries for row in connection.scalars(query))
    digests = {digest for build in builds for digest in build.digests.values()}
    return digests | images.digests(connection) | set(connection.scalars(sa.select(point.id)))


async def step(transfers: Transfers) -> float | None:
    """Collect what has been unwanted for the delay, since a backup of the records may name it until then.

    The oldest waits a little longer, or a busy project would be collected without a break.
    """
    host, table, delay = transfers.host, archived.table.c, pressure.gc_delay(transfers)
    first = sa.func.min(table.since)
    query = (
        sa.select(table.project_id, first).where(table.copy == CopyState.UNWANTED).group_by(table.project_id)
    )
    row = await host.records.read(lambda connection: connection.execute(query.order_by(first)).first())
    if row is None:
        return None
    if (due := float(row[1]) + delay * (1 + _GATHERING)) <= (now := host.clock.now()):
        await collect(transfers, row[0], unwanted_by=now - delay)
    return pressure.next_check(transfers, due)
