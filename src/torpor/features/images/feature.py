"""Builds images, and finds them for new sandboxes."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterable
from pathlib import Path

from blake3 import blake3

from torpor.core import principal
from torpor.core.builds import BASE
from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.lifecycle import creating
from torpor.core.locks import NamedLocks
from torpor.errors import LimitError
from torpor.features.images import catalogue, pulls, warming
from torpor.features.images.catalogue import Image
from torpor.features.images.steps import StepRunner
from torpor.images.builder import Builder
from torpor.images.cache import Blob, BuildCache, key_of
from torpor.images.layers import too_large
from torpor.images.model import ImageInfo
from torpor.images.recipe import Recipe
from torpor.images.workshop import Log, Workshop
from torpor.records.spec import Spec
from torpor.settings import Duration, Section, Size
from torpor.units import MIB, format_duration

_BUILDS_AT_ONCE = 4


class ImageSettings(Section):
    image_max_size: Size = 20 << 30
    image_cache_size: Size = 20 << 30
    build_memory: Size = 4 << 30
    build_timeout: Duration = 7200


class Images(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.settings = ImageSettings.load()
        self.cache = BuildCache(host.cache)
        self._running = asyncio.Semaphore(_BUILDS_AT_ONCE)
        self._first_uses = NamedLocks()

    async def start(self) -> None:
        with contextlib.suppress(OSError):  # a cache that cannot be written matters only to a build
            await asyncio.to_thread(self.cache.sweep)

    async def find_image(self, project_id: str, name: str) -> tuple[ImageInfo, Path] | None:
        image = await self._find(project_id, name)
        # The path serves only to replace a file that has gone from the home.
        return None if image is None else (image.info, self.cache.image_file(project_id, image.info.digest))

    async def warm_up(self, guest: Guest, image: ImageInfo) -> None:
        await warming.warm_up(self.host, guest, image)

    async def _find(self, project_id: str, name: str) -> Image | None:
        found = await catalogue.find(self.host, project_id, name)
        if found:  # another host may have built it
            await self.host.cluster.fetch_artifact(project_id, found.info.digest)
        if found or name not in catalogue.BUILT_IN:
            return found
        async with self._first_uses[f"{project_id}/{name}"]:
            caller = principal.current.set(None)  # its recipe is Torpor's, and so is the image
            try:
                return await catalogue.find(self.host, project_id, name) or await self._build(
                    project_id, name, catalogue.BUILT_IN[name], lambda _: None
                )
            finally:
                principal.current.reset(caller)

    async def has_upload(self, project_id: str, digest: str) -> bool:
        async with (cache := self.cache.of(project_id)).workspace() as workspace:
            return await asyncio.to_thread(cache.get_upload, digest, workspace) is not None

    async def upload(self, project_id: str, body: AsyncIterable[bytes], declared: int = 0) -> str:
        """Keep an archive or a context in the project's cache, and return its digest."""
        limit, digest = self.settings.image_max_size, blake3()
        async with (cache := self.cache.of(project_id)).workspace() as workspace:
            with (path := workspace / "upload").open("wb") as file:
                async for data in body:
                    if max(declared, file.tell() + len(data)) > limit:
                        raise too_large(limit)
                    digest.update(data)
                    await asyncio.to_thread(file.write, data)
            await asyncio.to_thread(cache.put_upload, Blob(path, digest.hexdigest()))
        return digest.hexdigest()

    async def build(self, project_id: str, name: str | None, recipe: Recipe, log: Log) -> Image:
        """Build an image as the current caller. Cancelling stops the build, and keeps the finished steps."""
        if name is not None:
            await catalogue.check_may_put(self.host, project_id, [name])
        recipe = recipe.model_copy(update={"egress": await self._admitted(project_id, recipe.egress)})
        if self._running.locked():
            log("waiting for other builds\n")
        async with self._running:
            return await self._build(project_id, name, recipe, log)

    async def _admitted(self, project_id: str, egress: list[str] | None) -> list[str] | None:
        """The rules that a sandbox would get if the caller asked for these, so that a key's ceiling holds."""
        host, spec = self.host, Spec(egress=egress)
        build = await host.builds.fresh(spec, await host.builds.image(project_id, BASE))
        return (
            await creating.new_record(host, creating.CreateRequest(project_id), spec, build, None)
        ).spec.egress

    async def _build(self, project_id: str, name: str | None, recipe: Recipe, log: Log) -> Image:
        try:
            async with asyncio.timeout(self.settings.build_timeout) as clock:
                image = await self._make(project_id, name, recipe, log)
        except TimeoutError:
            if not clock.expired():
                raise
            message = f"the build took over {format_duration(self.settings.build_timeout)}"
            raise LimitError(f"{message}; raise TORPOR_BUILD_TIMEOUT", code="build_timeout") from None
        finally:
            self.host.tasks.spawn(asyncio.to_thread(self.cache.trim, self.settings.image_cache_size))
        await self.host.cluster.share_artifacts(project_id, [image.info.digest])
        return await self.host.tasks.shielded(catalogue.put(self.host, project_id, image, [image.name]))

    async def _make(self, project_id: str, name: str | None, recipe: Recipe, log: Log) -> Image:
        host, limit = self.host, self.settings.image_max_size
        size = {"memory_mb": self.settings.build_memory // MIB, "disk_mb": max(16, limit // MIB)}
        spec = Spec(egress=recipe.egress).changed(**size)
        access = pulls.PullAccess.of_caller(recipe.egress)
        steps = StepRunner(
            host, project_id, spec, limit, lambda name: self._find(project_id, name), access, name
        )
        async with (cache := self.cache.of(project_id)).workspace() as workspace:
            builder = Builder(Workshop(recipe, steps, cache, workspace, limit, log))
            blob, config = await builder.build()
            facts = {"digest": blob.digest, "size": blob.path.stat().st_size, "built_at": host.clock.now()}
            # Two callers who build the same recipe, and give no name, must not replace each other's image.
            warm = recipe.warm and [recipe.warm.model_dump(), recipe.egress]
            name = (
                name or f"image-{key_of(blob.digest, config.model_dump(), warm, principal.agent_id())[:12]}"
            )
            image = Image.model_validate(config.model_dump() | facts | {"name": name})
            # A check that came with the image below says nothing of another `start` command.
            if config.healthcheck and (builder.wrote_health_check or not (recipe.warm and recipe.warm.start)):
                image = image.model_copy(update={"ready": config.healthcheck.command})
            if recipe.warm:
                image = image.warmed(recipe.warm, recipe.egress)
                log("==> starting, until it is ready\n")
            try:
                await self._boot(project_id, image.info, blob.path)
            except BaseException:
                host.builds.forget(blob.digest)
                raise
        return image

    async def _boot(self, project_id: str, image: ImageInfo, path: Path) -> None:
        """Make the image's booted checkpoint now, so that an image that cannot start fails its build."""
        host, spec = self.host, Spec()
        if not await asyncio.to_thread(host.artifacts.whole, image.digest):
            await asyncio.to_thread(host.artifacts.remove, image.digest)
        build = await host.builds.fresh(spec, await host.builds.take_image(image, path))
        launch = await host.builds.launch(project_id, build, spec.memory_mb, [])
        await host.booted.folder(project_id, build, launch, warm=True)
