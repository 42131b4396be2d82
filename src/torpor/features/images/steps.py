"""Runs a build's commands, each in a guest of its own that is on no record and dies with the daemon."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import dataclasses
import io
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import IO, Any

from torpor.core import booted, principal
from torpor.core.builds import BASE
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.ids import new_id
from torpor.core.lifecycle import launching
from torpor.errors import ConflictError
from torpor.features.egress.feature import Egress
from torpor.features.images import committing, downloads, pulls
from torpor.features.images.catalogue import BUILT_IN, Image
from torpor.features.processes import commands
from torpor.images.cache import Blob
from torpor.images.layers import too_large
from torpor.images.model import ImageInfo
from torpor.images.recipe import ImageConfig, Login
from torpor.images.workshop import Command, Log, Mounted
from torpor.records.spec import Spec
from torpor.units import MIB


async def run_logged(guest: Guest, spec: dict[str, Any], log: Log) -> commands.ProcessInfo:
    texts = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
    async with contextlib.aclosing(commands.run_on(guest.channel, {"id": new_id("p"), **spec})) as output:
        async for item in output:
            if isinstance(item, commands.Chunk):
                log(texts[item.kind % 2].decode(item.data))
            else:
                info = item
    return info


async def _mount(guest: Guest, mounts: Sequence[Mounted]) -> None:
    for number, each in enumerate(mounts):
        if each.content:
            with each.content.open("rb") as file:
                await _send(guest, "build.fill", number, file)
        elif each.secret is not None:
            await _send(guest, "build.add_secret", number, io.BytesIO(each.secret.encode()))
    if mounts:
        fields = {"kind", "target", "read_only", "uid", "gid", "mode", "size"}
        wanted = [each.mount.model_dump(include=fields) | {"number": n} for n, each in enumerate(mounts)]
        await guest.channel.call("build.mount", {"mounts": wanted})


async def _send(guest: Guest, method: str, number: int, file: IO[bytes]) -> None:
    with guest.channel.open(method, {"number": number}) as stream:
        while data := await asyncio.to_thread(file.read, MIB):
            await stream.send(data)
        stream.end()
        await stream.result()


@dataclasses.dataclass(frozen=True)
class StepRunner:
    """Implements the builder's `BuildHost`. `spec` gives the guests' size and egress rules."""

    host: Host
    project_id: str
    spec: Spec
    limit: int
    find: Callable[[str], Awaitable[Image | None]]
    access: pulls.PullAccess
    name: str | None  # of the image that is being built

    @property
    def pull_scope(self) -> object:
        return vars(self.access)

    async def pull(self, reference: str, login: Login | None, folder: Path, log: Log) -> None:
        await pulls.pull(self.host, self.access, reference, login, folder, self.limit, log)

    @property
    def caller(self) -> str | None:
        return principal.agent_id()

    async def download(self, url: str, target: Path) -> int:
        return await downloads.download(self.host, self.spec.egress, url, target, self.limit)

    async def local_image(
        self, names: Sequence[str], workspace: Path, *, or_registry: bool, strict: bool = False
    ) -> tuple[str, Blob, ImageConfig, list[Blob]] | None:
        for name in names:
            # A registry's image of that name is something else, and no image is built on its former self.
            if or_registry and not strict and name in (BASE, *BUILT_IN, self.name):
                continue
            if (image := await self.find(name)) is None:
                continue
            if or_registry and not strict and image.agent_id not in (None, self.caller):
                continue
            # Or an agent could name an image `python:3.12`, and get an admin's arguments and egress.
            if not (or_registry and image.agent_id and not principal.agent()):
                return await self._files_of(image, workspace)
            if strict:
                raise ConflictError(
                    f"an agent key made the local image {name!r}. For a registry's, write its host too, as "
                    f"in docker.io/{name}. To build on the agent's, first make it yours with "
                    f"Image.from_image({name!r}).build({name!r})",
                    code="image_ambiguous",
                )
        return None

    async def _files_of(self, image: Image, workspace: Path) -> tuple[str, Blob, ImageConfig, list[Blob]]:
        digest = (await self.host.builds.image(self.project_id, image.name)).digest
        layers = (
            await committing.as_layers(self.host, image.checkpoint_id, workspace)
            if image.checkpoint_id
            else []
        )
        return image.name, Blob(self.host.artifacts.path(digest), digest), image.config, layers

    async def run(
        self,
        image: Blob,
        command: Command,
        mounts: Sequence[Mounted],
        log: Log,
        layer: Path,
        *,
        offline: bool,
    ) -> int:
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
                await _mount(guest, mounts)
                async with host.use(Egress).lend(guest, [] if offline else self.spec.egress):
                    spec = {"command": command.argv, "user": command.user, "cwd": command.workdir}
                    exit_code = (await run_logged(guest, spec, log)).exit_code
                if mounts:
                    await guest.channel.call("build.unmount", {})
                for number, each in enumerate(mounts):
                    if each.keep_in:
                        await self._export(guest, "build.keep", {"number": number}, each.keep_in)
                if exit_code == 0:
                    await self._export(guest, "layer.export", {"halt": True}, layer)
            return 1 if exit_code is None else exit_code
        finally:
            await asyncio.shield(guest.kill())

    async def _export(self, guest: Guest, method: str, params: dict[str, Any], target: Path) -> None:
        with guest.channel.open(method, params) as stream, target.open("wb") as file:
            stream.widen()
            async for data in stream:
                if file.tell() > self.limit:
                    raise too_large(self.limit)
                await asyncio.to_thread(file.write, data)
            await stream.result()
