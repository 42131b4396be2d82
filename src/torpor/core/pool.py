"""The pool of runtime processes that are started ahead of need, like those that were last asked for.

A prepared guest waits for any checkpoint. A ready guest is a booted checkpoint, restored and frozen, that
gets its identity when it is claimed. None outlives the daemon.
"""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torpor.core.booted import Booted, image_config, key_of
from torpor.core.builds import image_of
from torpor.core.clock import Clock
from torpor.core.guest import Guest
from torpor.core.tasks import Tasks
from torpor.errors import TorporError
from torpor.records.spec import GuestBuild
from torpor.runtime.base import Launch, Runtime

_POOLED = "pooled"
_QUIET_SECONDS = 0.15  # refilling at once would compete with the new guest's first commands

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _PoolKey:
    runtime: str
    launch: Launch
    booted_key: str | None  # None for a prepared one
    project_id: str = field(default="", compare=False)  # the key says whether projects may share it


@dataclass(frozen=True)
class PoolStatus:
    prepared: int
    ready: int
    memory_bytes: int
    filling: bool


class Pool:
    def __init__(
        self, size: int, booted: Booted, runtime: Callable[[str], Runtime], tasks: Tasks, clock: Clock
    ) -> None:
        self._booted, self._runtime, self._tasks, self._clock = booted, runtime, tasks, clock
        self._size = size
        self._guests: list[tuple[_PoolKey, Guest]] = []
        # The ready kind (True) and the prepared kind (False) that were last asked for.
        self._wanted: dict[bool, tuple[_PoolKey, GuestBuild]] = {}
        self._filler: asyncio.Task[None] | None = None
        self._quiet_at = 0.0
        self.starting = 0  # guests that callers are waiting for
        self.has_room: Callable[[], bool] = lambda: True  # whether the host can spare the memory for one more

    async def prepared(self, build: GuestBuild, launch: Launch) -> Guest:
        """A guest that has yet to boot or restore."""
        return self._claim(_PoolKey(build.runtime, launch, None), build) or await self._prepare(build, launch)

    async def booted(self, project_id: str, build: GuestBuild, launch: Launch, *, warm: bool) -> Guest:
        """A running guest, as its image boots. It has no identity until it is greeted."""
        kind = _PoolKey(build.runtime, launch, key_of(project_id, build, warm=warm), project_id)
        if (warm or not image_of(build).start) and launch.layer is None:
            self._want(_PoolKey(build.runtime, launch, None), build)
            while guest := self._claim(kind, build):
                try:
                    await guest.release(_POOLED)
                    return guest
                except TorporError:
                    await guest.kill()
        folder = await self._booted.folder(project_id, build, launch, warm=warm)
        guest = await self.prepared(build, launch)
        try:
            await guest.instance.restore(folder)
        except BaseException:
            await guest.kill()
            raise
        return guest

    def layers(self) -> Counter[Path]:
        """The saved layers that the pool is set on, with the number of its guests that hold each."""
        held = Counter(kind.launch.layer for kind, _ in self._guests if kind.launch.layer)
        held.update({kind.launch.layer: 0 for kind, _ in self._wanted.values() if kind.launch.layer})
        return held

    async def forget(self, layer: Path) -> None:
        self._wanted = {key: each for key, each in self._wanted.items() if each[0].launch.layer != layer}
        going = [entry for entry in self._guests if entry[0].launch.layer == layer]
        self._guests = [entry for entry in self._guests if entry not in going]
        await asyncio.gather(*(guest.kill() for _, guest in going))

    def status(self) -> PoolStatus:
        ready = sum(kind.booted_key is not None for kind, _ in self._guests)
        memory = sum(guest.instance.usage().memory_bytes for _, guest in self._guests)
        return PoolStatus(
            len(self._guests) - ready, ready, memory, bool(self._filler and not self._filler.done())
        )

    async def empty(self) -> None:
        """End the pooled guests to free their memory.

        The next create or resume begins to fill the pool again.
        """
        self._wanted.clear()
        if self._filler is not None:
            await asyncio.wait([self._filler])
        guests, self._guests = self._guests, []
        await asyncio.gather(*(guest.kill() for _, guest in guests))

    def _claim(self, kind: _PoolKey, build: GuestBuild) -> Guest | None:
        self._want(kind, build)
        for entry in self._guests:
            if entry[0] == kind and entry[1].death is None:
                self._guests.remove(entry)
                return entry[1]
        return None

    def _want(self, kind: _PoolKey, build: GuestBuild) -> None:
        if self._size and not kind.launch.mounts:
            self._wanted[kind.booted_key is not None] = kind, build
            self._quiet_at = asyncio.get_running_loop().time() + _QUIET_SECONDS
            if self._filler is None or self._filler.done():
                self._filler = self._tasks.spawn(self._fill())

    async def _prepare(self, build: GuestBuild, launch: Launch) -> Guest:
        return Guest(await self._runtime(build.runtime).prepare(launch), self._clock)

    def _most_lacking(self) -> tuple[_PoolKey, GuestBuild] | None:
        def count(wanted: tuple[_PoolKey, GuestBuild]) -> int:
            return sum(kind == wanted[0] and guest.death is None for kind, guest in self._guests)

        wanted = min(self._wanted.values(), key=count, default=None)
        return wanted if wanted and count(wanted) < self._size else None

    async def _fill(self) -> None:
        loop = asyncio.get_running_loop()
        while wanted := self._most_lacking():
            if self.starting:
                self._quiet_at = loop.time() + _QUIET_SECONDS
            if (left := self._quiet_at - loop.time()) > 0:
                await asyncio.sleep(left)
                continue
            if not self.has_room():
                return
            kind, build = wanted
            guest = await self._make(kind, build)  # meanwhile `forget` may replace the list
            self._guests.append((kind, guest))
            await self._drop_surplus()

    async def _make(self, kind: _PoolKey, build: GuestBuild) -> Guest:
        guest = await self._prepare(build, kind.launch)
        try:
            if kind.booted_key is not None:
                folder = await self._booted.folder(kind.project_id, build, kind.launch, warm=True)
                await guest.instance.restore(folder)
                # These touch the pages that the real handshake and the first command need.
                await guest.greet(image_config(image_of(build)) | {"id": "pooled"})
                await guest.call("process.warm_up")
                await guest.hold(_POOLED)
                guest.metered = guest.reading()
        except BaseException:
            await guest.kill()
            raise
        return guest

    async def _drop_surplus(self) -> None:
        wanted = [kind for kind, _ in self._wanted.values()]
        dead = [entry for entry in self._guests if entry[1].death]
        stale = [entry for entry in self._guests if entry[0] not in wanted and not entry[1].death]
        # One on a layer would keep a large file that nothing else may need.
        surplus = dead + [each for each in stale if each[0].launch.layer or each in stale[: -self._size]]
        self._guests = [entry for entry in self._guests if entry not in surplus]
        await asyncio.gather(*(guest.kill() for _, guest in surplus))
