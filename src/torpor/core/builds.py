"""The artifacts that a guest is made of: runtime, image, interpreter and guest agent.

Each is obtained into the cache, copied into the home, and checked before it runs.
"""

from __future__ import annotations

import asyncio
import logging
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from torpor import durable, toolchain
from torpor.checkpoints.artifacts import Artifacts
from torpor.core.hooks import Hooks
from torpor.errors import DamagedError, NotFoundError
from torpor.images.model import ImageInfo
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.spec import GuestBuild, Spec
from torpor.runtime.base import Launch, Mount, Runtime
from torpor.toolchain import Artifact
from torpor.toolchain.agent import write_agent
from torpor.toolchain.cache import last_setup

BASE = "base"

log = logging.getLogger(__name__)


class Builds:
    def __init__(
        self, cache: Path, artifacts: Artifacts, runtime: Callable[[str], Runtime], features: Sequence[Hooks]
    ) -> None:
        self._cache, self._artifacts, self._runtime, self._features = cache, artifacts, runtime, features
        self._digests: dict[str, str] = {}  # of what this version of Torpor uses
        self._makers: dict[str, Callable[[], str]] = {}  # by digest: how to get it into the home again
        self._versions: dict[str, str] = {}  # by digest
        self._setup_at = last_setup(cache)
        self._reported: set[str] = set()
        self._obtaining = asyncio.Lock()

    @property
    def in_use(self) -> set[str]:
        """The digests that new guests are made of, whether or not a sandbox has them yet."""
        return set(self._makers)

    def is_built_in(self, digest: str) -> bool:
        """Whether it is one of the parts that this version of Torpor gives every project."""
        return digest in self._digests.values()

    async def image(self, project_id: str, name: str) -> ImageInfo:
        """The image, with its file in the home."""
        if name == BASE:
            digest = await self._current(BASE, lambda: self._from_cache(toolchain.ensure_base))
            return ImageInfo(name=BASE, digest=digest, user="user")
        for feature in self._features:
            if found := await feature.find_image(project_id, name):
                return await self.take_image(*found)
        message = (
            f"there is no image {name[:80]!r}; `torpor image ls` shows those that exist, and "
            "`torpor image import` or Image.from_registry() brings one from a registry"
        )
        raise NotFoundError(message, code="image_not_found")

    async def fresh(self, spec: Spec, image: ImageInfo) -> GuestBuild:
        """A build of the image with this version's runtime and guest agent."""
        runtime = self._runtime(spec.runtime)
        variant, program = runtime.variant(), await self._program(runtime)
        return GuestBuild(
            runtime=runtime.name,
            variant=variant,
            memory_mb=spec.memory_mb if runtime.fixed_memory else None,
            program=program,
            version=self._versions[program],
            image=image.digest,
            interpreter=await self._current(
                "interpreter", lambda: self._from_cache(toolchain.ensure_interpreter)
            ),
            agent=await self._current("agent", self._write_agent),
            cores=math.ceil(spec.cpus),
            disk_mb=spec.disk_mb,
            image_config=image.model_dump(),
        )

    async def _program(self, runtime: Runtime) -> str:
        """The digest of the runtime's program. After `torpor setup`, that is decided afresh."""
        name = f"runtime {runtime.name}"
        if (setup_at := last_setup(self._cache)) not in (None, self._setup_at):
            self._setup_at = setup_at
            self._digests = {
                key: each for key, each in self._digests.items() if not key.startswith("runtime ")
            }
        return await self._current(name, lambda: self._from_cache(lambda _, show: runtime.obtain(show)))

    async def to_restore(self, spec: Spec, checkpoint: CheckpointRecord) -> GuestBuild:
        return checkpoint.build if checkpoint.memory else await self.fresh(spec, image_of(checkpoint.build))

    async def launch(self, project_id: str, build: GuestBuild, memory_mb: int, mounts: list[Mount]) -> Launch:
        paths = {part: await self._checked_path(project_id, build, part) for part in build.digests}
        memory_mb = build.memory_mb or memory_mb
        return Launch(
            **paths,
            cores=build.cores,
            memory_mb=memory_mb,
            disk_mb=build.disk_mb,
            mounts=tuple(mounts),
            variant=build.variant,
        )

    async def image_file(self, project_id: str, build: GuestBuild) -> Path:
        """The path of a build's image, checked."""
        return await self._checked_path(project_id, build, "image")

    async def _checked_path(self, project_id: str, build: GuestBuild, part: str) -> Path:
        if not self._artifacts.known_whole(digest := build.digests[part]):
            await self._check(project_id, build.runtime, part, digest)
        return self._artifacts.path(digest)

    async def _check(self, project_id: str, runtime: str, part: str, digest: str) -> None:
        artifacts = self._artifacts
        if await asyncio.to_thread(artifacts.whole, digest):
            return
        path = artifacts.path(digest)
        # Damage is reported once before it is repaired, since it means that the disk cannot be trusted.
        if digest in self._reported or not path.exists():
            self._reported.discard(digest)
            await asyncio.to_thread(artifacts.remove, digest)
            await self._replace(project_id, runtime, part, digest)
            if await asyncio.to_thread(artifacts.whole, digest):
                return
        self._reported.add(digest)
        raise DamagedError(
            f"the {part} at {path} is damaged or missing; repeat the call to replace it from the cache, "
            "or else put it back from a backup",
            code="image_damaged" if part == "image" else "runtime_damaged",
        )

    async def _replace(self, project_id: str, runtime: str, part: str, digest: str) -> None:
        if digest not in self._makers:  # learn what today's parts are, in case it is one of them
            await self.fresh(Spec(runtime=runtime), await self.image(project_id, BASE))
        if (make := self._makers.get(digest)) and await asyncio.to_thread(make) != digest:
            self._digests = {name: each for name, each in self._digests.items() if each != digest}
        for feature in self._features:
            if not self._artifacts.path(digest).exists():
                await feature.fetch_artifact(project_id, digest)

    async def _current(self, name: str, make: Callable[[], str]) -> str:
        if name not in self._digests:
            async with self._obtaining:
                if name not in self._digests:
                    digest = await asyncio.to_thread(make)
                    self._digests[name], self._makers[digest] = digest, make
        return self._digests[name]

    async def take_image(self, image: ImageInfo, path: Path) -> ImageInfo:
        """Copy the image's file into the home, unless it is there."""

        def make() -> str:
            if not self._pin(Artifact(path, image.digest)):
                message = f"the file of image {image.name!r}, {path}, is damaged or missing; build it again"
                raise DamagedError(message, code="image_damaged")
            return image.digest

        if image.digest not in self._digests.values():
            self._makers[image.digest] = make  # first, so that nothing collects the copy
        if not self._artifacts.path(image.digest).exists():
            await asyncio.to_thread(make)
        return image

    def forget(self, digest: str | None) -> None:
        """Let an image's file be collected once no record names it."""
        if digest and digest not in self._digests.values():
            self._makers.pop(digest, None)

    def _pin(self, artifact: Artifact) -> bool:
        artifacts = self._artifacts
        if artifacts.path(artifact.digest).exists():
            return True
        return artifact.path.exists() and artifacts.pin(artifact.path, artifact.digest)

    def _from_cache(self, obtain: Callable[[Path, toolchain.Progress], Artifact]) -> str:
        artifact = obtain(self._cache, log.info)
        if not self._pin(artifact):
            toolchain.forget(self._cache, artifact)
            message = f"{artifact.path} was damaged and has been removed; repeat the call to make it again"
            raise DamagedError(
                message, code="image_damaged" if "image" in artifact.path.name else "runtime_damaged"
            )
        self._versions[artifact.digest] = artifact.version
        return artifact.digest

    def _write_agent(self) -> str:
        with tempfile.TemporaryDirectory(prefix=".staged-", dir=self._artifacts.root) as scratch:
            write_agent(folder := Path(scratch, "agent"))
            self._pin(artifact := Artifact(folder, durable.digest(folder)))
        return artifact.digest


def image_of(build: GuestBuild) -> ImageInfo:
    return ImageInfo.model_validate(build.image_config)
