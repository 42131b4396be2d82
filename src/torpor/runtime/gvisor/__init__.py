"""Guests on gVisor, a Linux kernel in user space. It needs neither root nor KVM."""

from __future__ import annotations

import asyncio
import functools
import secrets

from torpor.runtime import cgroups
from torpor.runtime.base import Instance, Launch, Runtime
from torpor.runtime.gvisor.instance import GvisorInstance
from torpor.toolchain import Artifact, Progress, ensure_runsc


class Gvisor(Runtime):
    name = "gvisor"

    @functools.cached_property
    def _cgroups(self) -> dict[str, cgroups.Place]:
        return cgroups.claim()

    def obtain(self, progress: Progress | None) -> Artifact:
        return ensure_runsc(self.cache, progress)

    async def prepare(self, launch: Launch) -> Instance:
        instance = GvisorInstance(self.folder / secrets.token_hex(8), self.cache, self._cgroups)
        try:
            await instance.prepare(launch)
        except BaseException:
            await instance.kill()
            raise
        return instance

    async def adopt(self) -> list[Instance]:
        self.folder.mkdir(parents=True, exist_ok=True)
        found = [GvisorInstance(folder, self.cache) for folder in self.folder.iterdir()]
        living = await asyncio.gather(*(instance.rejoin() for instance in found))
        await asyncio.gather(*(each.kill() for each, alive in zip(found, living, strict=True) if not alive))
        return [each for each, alive in zip(found, living, strict=True) if alive]
