"""What the runtimes have in common, since each keeps a guest in an `Enclosure`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import secrets
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from torpor import durable
from torpor.runtime import cgroups, host_disk, shares
from torpor.runtime.base import Instance, Launch, Mount
from torpor.runtime.enclosure import Enclosure


def flush(sources: Iterable[str]) -> None:
    """Flush the file systems of these mounts. One that its owner has taken away needs none. Blocks."""
    for source in sources:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            durable.sync_disk(Path(source))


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

    def _make_mount_points(self, top: Path, mounts: Sequence[Mount]) -> list[Path]:
        """Make each mount's place in `top`. Returns the sources of those that are `shares`."""
        for mount in mounts:
            (top / mount.name).mkdir()
            (top / mount.name).chmod(0o755)
            if mount.is_file:
                (top / mount.place).touch()
            if shares.is_share(mount.name):
                shares.add_owner(self._folder, mount.name)
        return [mount.source for mount in mounts if shares.is_share(mount.name)]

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
