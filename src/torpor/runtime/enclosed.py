"""What the runtimes have in common, since each keeps a guest in an `Enclosure`."""

from __future__ import annotations

import asyncio
import functools
import secrets
from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path

from torpor.runtime import cgroups, host_disk
from torpor.runtime.base import Instance, Launch
from torpor.runtime.enclosure import Enclosure


class EnclosedInstance(Instance):
    def __init__(
        self, folder: Path, cache: Path, places: Mapping[str, cgroups.CgroupFolder] | None = None
    ) -> None:
        self.id = folder.name
        self.frozen = False
        self._folder = folder
        self._enclosure = Enclosure(folder, cache, places)

    @abstractmethod
    async def prepare(self, launch: Launch) -> None: ...

    @abstractmethod
    async def rejoin(self) -> bool:
        """Reconnect to an instance that a former daemon left. False if it has died."""

    def on_sigterm(self, callback: Callable[[], None]) -> None:
        """Call back when the guest's host processes are sent SIGTERM, which they outlast."""
        self._enclosure.on_sigterm = callback

    def keep(self) -> None:
        self._enclosure.keep()

    def release(self) -> None:
        self._enclosure.release()

    async def kill(self) -> None:
        await self._enclosure.destroy()

    def limit_cpu(self, cpus: float | None) -> bool:
        return self._enclosure.cgroup.limit_cpu(cpus)

    def limit_memory(self, size: int) -> bool:
        return self._enclosure.cgroup.limit_memory(size)

    def last_words(self) -> str:
        return self._enclosure.last_words()

    def _take_descriptors(self) -> None:
        self.reader, self.writer = self._enclosure.reader, self._enclosure.writer
        self.gateway = self._enclosure.gateway


class EnclosedRuntime:
    """A mixin for runtimes that keep each instance in an enclosure, in a folder of its own."""

    folder: Path
    cache: Path
    instance: Callable[[Path, Path, Mapping[str, cgroups.CgroupFolder] | None], EnclosedInstance]

    @functools.cached_property
    def _cgroups(self) -> dict[str, cgroups.CgroupFolder]:
        return cgroups.claim()

    async def prepare(self, launch: Launch) -> Instance:
        instance = self.instance(self.folder / secrets.token_hex(8), self.cache, self._cgroups)
        try:
            with host_disk.blamed_if_full(self.folder):
                await instance.prepare(launch)
        except BaseException:
            await instance.kill()
            raise
        return instance

    async def adopt(self) -> list[Instance]:
        self.folder.mkdir(parents=True, exist_ok=True)
        found = [self.instance(folder, self.cache, None) for folder in self.folder.iterdir()]
        living = await asyncio.gather(*(instance.rejoin() for instance in found))
        await asyncio.gather(*(each.kill() for each, alive in zip(found, living, strict=True) if not alive))
        return [each for each, alive in zip(found, living, strict=True) if alive]
