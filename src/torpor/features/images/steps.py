"""Runs a build's commands, each in a guest of its own that is on no record and dies with the daemon."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import dataclasses
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from torpor.core import booted, principal
from torpor.core.builds import BASE
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.ids import new_id
from torpor.core.lifecycle import launching
from torpor.errors import ConflictError
from torpor.features.egress.feature import Egress
from torpor.features.images import committing, pulls
from torpor.features.images.catalogue import Image
from torpor.features.processes import commands
from torpor.images.builder import Command, Log
from torpor.images.cache import Blob
from torpor.images.layers import too_large
from torpor.images.model import ImageInfo
from torpor.images.recipe import ImageConfig, Login
from torpor.records.spec import Spec


async def run_logged(guest: Guest, spec: dict[str, Any], log: Log) -> commands.ProcessInfo:
    texts = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
    async with contextlib.aclosing(commands.run_on(guest.channel, {"id": new_id("p"), **spec})) as output:
        async for item in output:
            if isinstance(item, commands.Chunk):
                log(texts[item.kind % 2].decode(item.data))
            else:
                info = item
    return info


@dataclasses.dataclass(frozen=True)
class StepRunner:
    """Implements the builder's `BuildHost`. `spec` gives the guests' size and egress rules."""

    host: Host
    project_id: str
    spec: Spec
    limit: int
    find: Callable[[str], Awaitable[Image | None]]
    access: pulls.PullAccess

    @property
    def pull_scope(self) -> object:
        return vars(self.access)

    async def pull(self, reference: str, login: Login | None, folder: Path, log: Log) -> None:
        await pulls.pull(self.host, self.access, reference, login, folder, self.limit, log)

    async def local_image(
        self, name: str, workspace: Path, *, or_registry: bool
    ) -> tuple[Blob, ImageConfig, list[Blob]] | None:
        if (image := await self.find(name)) is None:
            return None
        # Or an agent could call an image `python:3.12`, and have it run with an admin's arguments and egress.
        if or_registry and image.agent_id and not principal.agent():
            raise ConflictError(
                f"an agent key made the local image {name!r}. For a registry's, write its host too, as in "
                f"docker.io/{name}. To build on the agent's, first make it yours with "
                f"Image.from_image({name!r}).build({name!r})",
                code="image_ambiguous",
            )
        digest = (await self.host.builds.image(self.project_id, name)).digest
        layers = (
            await committing.as_layers(self.host, image.checkpoint_id, workspace)
            if image.checkpoint_id
            else []
        )
        return Blob(self.host.artifacts.path(digest), digest), image.config, layers

    async def run(self, image: Blob, command: Command, log: Log, layer: Path) -> int:
        host = self.host
        # A step's image is no artifact, so it takes the place of one that is.
        build = await host.builds.fresh(self.spec, await host.builds.image(self.project_id, BASE))
        launch = await host.builds.launch(self.project_id, build, self.spec.memory_mb, [])
        launch = dataclasses.replace(launch, image=image.path, cores=len(os.sched_getaffinity(0)))
        guest = Guest(await host.runtime(build.runtime).prepare(launch), host.clock)
        try:
            await guest.instance.boot()
            await guest.greet(booted.image_config(ImageInfo(name="", digest=image.digest, env=command.env)))
            with launching.fail_streams_on_exit(guest):
                async with host.use(Egress).lend(guest, self.spec.egress):
                    spec = {"command": command.argv, "user": command.user, "cwd": command.workdir}
                    exit_code = (await run_logged(guest, spec, log)).exit_code
                if exit_code == 0:
                    await self._export(guest, layer)
            return 1 if exit_code is None else exit_code
        finally:
            await asyncio.shield(guest.kill())

    async def _export(self, guest: Guest, layer: Path) -> None:
        with guest.channel.open("layer.export", {"halt": True}) as stream, layer.open("wb") as file:
            stream.widen()
            async for data in stream:
                if file.tell() > self.limit:
                    raise too_large(self.limit)
                await asyncio.to_thread(file.write, data)
            await stream.result()
