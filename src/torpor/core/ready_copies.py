"""Decides which checkpoints keep their ready copy: the flat files that a restore reads.

A copy stays while a sandbox rests on it or a guest is starting from it. So does that of each sandbox's newest
checkpoint of files, from which many may start, and for a while those that were last restored.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterator

import sqlalchemy as sa

from torpor.checkpoints import ready
from torpor.checkpoints.local import LocalCheckpoints
from torpor.core.clock import Clock
from torpor.core.locks import NamedLocks
from torpor.core.pool import Pool
from torpor.core.tasks import Job, Tasks
from torpor.errors import TorporError
from torpor.records import checkpoints, sandboxes
from torpor.records.checkpoints import CheckpointKind
from torpor.records.database import Records

_SOON_SECONDS = 0.5  # so that it does not compete with a woken guest's first calls
_LINGER_SECONDS, _MAX_LINGERING = 300, 4
_BATCH = 500


def _kept(connection: sa.Connection, ids: Collection[str]) -> set[str]:
    point, box, later = checkpoints.table.c, sandboxes.table.c, checkpoints.table.alias().c
    rested_on = sa.exists().where(box.checkpoint_id == point.id, box.saved)
    of_files = ~later.memory, later.kind != CheckpointKind.AUTOSAVE
    newest = sa.select(sa.func.max(later.number)).where(later.sandbox_id == point.sandbox_id, *of_files)
    wanted = rested_on | (~point.memory & (point.number == newest.scalar_subquery()))
    return set(connection.scalars(sa.select(point.id).where(point.id.in_(ids), wanted)))


class ReadyCopies:
    def __init__(
        self, store: LocalCheckpoints, records: Records, pool: Pool, tasks: Tasks, clock: Clock
    ) -> None:
        self._store, self._records, self._pool, self._tasks, self._clock = store, records, pool, tasks, clock
        self.locks = NamedLocks()  # by checkpoint, while its copy is made, checked or removed
        self._users = Counter[str]()
        self._lingering: dict[str, float] = {}
        self._due: set[str] = set()
        self._recycling = 0
        self._job: Job | None = None

    def start(self, ids: Collection[str]) -> None:
        """Begin, with the checkpoints that the former daemon may have left copies of."""
        self._due |= set(ids)
        self._job = self._tasks.job(self._step)

    @contextlib.contextmanager
    def using(self, checkpoint_id: str, *, linger: bool = False) -> Iterator[None]:
        self._users[checkpoint_id] += 1
        try:
            yield
        finally:
            self._users -= Counter([checkpoint_id])
            if linger:
                self._lingering.pop(checkpoint_id, None)
                self._lingering[checkpoint_id] = self._clock.now() + _LINGER_SECONDS
            self.review(checkpoint_id)

    @contextlib.contextmanager
    def recycling(self) -> Iterator[None]:
        """Keep the mapped files that fall out of use, since a new one may be made of them."""
        self._recycling += 1
        try:
            yield
        finally:
            self._recycling -= 1
            self.review()

    def review(self, *ids: str) -> None:
        """Look soon at these checkpoints' copies, and at the mapped files."""
        self._due.update(ids)
        if self._job is not None and (ids or self._store.mapped):
            self._job.run_by(self._clock.now() + _SOON_SECONDS)

    async def settle(self, *ids: str) -> None:
        """Remove these checkpoints' copies now, unless they are to stay."""
        self._due.difference_update(ids)
        idle = [each for each in ids if each not in self._users and each not in self._lingering]
        with contextlib.suppress(TorporError, OSError):  # a copy that stays harms nothing
            kept = await self._records.read(lambda connection: _kept(connection, idle)) if idle else set()
            for checkpoint_id in set(idle) - kept:
                async with self.locks[checkpoint_id]:
                    if checkpoint_id not in self._users:
                        unlinked = await asyncio.to_thread(ready.drop, self._store.folder(checkpoint_id))
                        self._tasks.spawn(asyncio.to_thread(unlinked.close))

    async def free_spares(self) -> None:
        """End the pooled guests that alone keep a layer in use."""
        for layer, pooled in self._pool.layers().items():
            if not (found := self._store.mapped.find(layer)) or found.holders() <= pooled:
                await self._pool.forget(layer)

    async def _step(self) -> float | None:
        now = self._clock.now()
        for index, (checkpoint_id, until) in enumerate(reversed(list(self._lingering.items()))):
            if until <= now or index >= _MAX_LINGERING:
                del self._lingering[checkpoint_id]
                self._due.add(checkpoint_id)
        while self._due:
            await self.settle(*itertools.islice(self._due, _BATCH))
        if self._store.mapped and not self._recycling:
            await self.free_spares()
            await asyncio.to_thread(self._store.mapped.sweep)
        return min(self._lingering.values(), default=None)
