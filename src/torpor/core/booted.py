"""The cache of booted checkpoints, one for each image. Creating a sandbox restores one instead of booting."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torpor.checkpoints import manifest
from torpor.checkpoints.local import LocalCheckpoints
from torpor.checkpoints.sealing import Sealer
from torpor.core.builds import BASE, image_of
from torpor.core.clock import Clock
from torpor.core.guest import Guest
from torpor.core.hooks import Hooks
from torpor.core.locks import NamedLocks
from torpor.errors import DamagedError, InvalidError, NotFoundError
from torpor.images.model import ImageInfo
from torpor.records.spec import GuestBuild
from torpor.runtime.base import Launch, Runtime

KEPT = 32  # for each project
START = "start"  # the id and the name of a warm image's process


def image_config(image: ImageInfo) -> dict[str, Any]:
    """The guest agent's configuration for a guest that belongs to no sandbox yet."""
    return {
        "id": "torpor",
        "generation": 0,
        "env": dict(image.env),
        "user": image.user,
        "workdir": image.workdir,
    }


def start_spec(image: ImageInfo) -> dict[str, Any]:
    return {"id": START, "name": START, "command": image.start, "env": image.start_env, "background": True}


async def start_again(guest: Guest, image: ImageInfo) -> None:
    """Run the image's `start` command after a fresh boot.

    The sandbox's files may no longer hold the program.
    """
    if image.start:
        with contextlib.suppress(InvalidError, NotFoundError):
            await guest.call("process.start", {"spec": start_spec(image)})


def key_of(project_id: str, build: GuestBuild, *, warm: bool) -> str:
    """The cache key, `OWNER-HASH`. Projects share only `base`, since memory holds the image's settings."""
    image = image_of(build)
    owner = "all" if image.name == BASE and not image.start else _hash(project_id)
    recipe = image.model_dump(exclude={"name"}) if warm and image.start else image_config(image)
    parts = build.digests, build.variant, build.cores, build.memory_mb, build.disk_mb, recipe
    return f"{owner}-{_hash(parts)}"


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


class Booted:
    def __init__(
        self,
        store: LocalCheckpoints,
        runtime: Callable[[str], Runtime],
        clock: Clock,
        features: Sequence[Hooks],
    ) -> None:
        self._runtime, self._clock, self._features = runtime, clock, features
        self._store = store
        self._locks = NamedLocks()
        self._trim()

    async def folder(self, project_id: str, build: GuestBuild, launch: Launch, *, warm: bool) -> Path:
        """A checked checkpoint of this build, just booted. With `warm`, its `start` command has run."""
        key = key_of(project_id, build, warm=warm)
        async with self._locks[key]:
            try:
                await asyncio.to_thread(self._check, key)
            except DamagedError:
                await asyncio.to_thread(self._store.remove, key)
                await self._make(key, build, dataclasses.replace(launch, mounts=(), layer=None), warm)
        return self._store.folder(key)

    def _check(self, key: str) -> None:
        manifest.refuse_other_cpu(found := self._store.manifest(key, None))
        self._store.verify_flat(key, found, to_restore=True)
        os.utime(self._store.folder(key))

    async def _make(self, key: str, build: GuestBuild, launch: Launch, warm: bool) -> None:
        image, staged = image_of(build), self._store.stage()
        try:
            guest = Guest(await self._runtime(build.runtime).prepare(launch), self._clock)
            try:
                await guest.instance.boot()
                await guest.greet(image_config(image))
                if warm and image.start:
                    for feature in self._features:
                        await feature.warm_up(guest, image)
                await guest.hold("booted")
                await guest.save(staged)
            finally:
                await guest.kill()
            with contextlib.closing(Sealer(staged)) as sealer:
                await asyncio.to_thread(
                    sealer.finish, runtime=build.runtime, memory=True, artifacts=build.digests
                )
            await asyncio.to_thread(self._store.publish, staged, key)
        finally:
            await asyncio.shield(asyncio.to_thread(shutil.rmtree, staged, ignore_errors=True))
        await asyncio.to_thread(self._trim, staged_too=False)

    def _trim(self, *, staged_too: bool = True) -> None:
        folders = sorted(self._store.root.iterdir(), key=lambda folder: -folder.stat().st_mtime)
        made = [folder.name for folder in folders if not folder.name.startswith(".")]
        kept, counts = set(), Counter[str]()
        for name in made:
            counts[owner := name.rpartition("-")[0]] += 1
            if owner and counts[owner] <= KEPT:
                kept.add(name)
        if staged_too:
            self._store.sweep(kept)
        for name in set(made) - kept:
            self._store.remove(name)
