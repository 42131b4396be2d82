"""Runs a step's command, with its mounts."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from pydantic import SecretStr

from torpor import durable
from torpor.errors import InvalidError, NotFoundError
from torpor.images import packages, sources
from torpor.images.cache import Blob, key_of
from torpor.images.recipe import FromDockerfile
from torpor.images.steps import Execute, Mount
from torpor.images.workshop import TAIL, Command, Draft, Mounted, Workshop


async def run(
    shop: Workshop, draft: Draft, step: Execute, find_stage: sources.FindStage, *, installs: bool = False
) -> Blob:
    """The layer that the command makes. Its cache key also holds what it could reach and read."""
    config, tail = draft.config, ""
    prepared = [each for mount in step.mounts if (each := await _prepare(shop, mount, find_stage))]
    mounts = [mounted for mounted, _ in prepared]
    env = config.env | step.env | {each.mount.variable: _text(each) for each in mounts if each.mount.variable}
    command = Command(step.command, env, step.user or config.build_user, config.workdir)

    def log(text: str) -> None:
        nonlocal tail
        tail = (tail + text)[-TAIL:]
        shop.log(text)

    async def make() -> Blob:
        image = await shop.work("pack", draft, accounts=[]) if draft.layers else draft.root
        layer = shop.scratch()
        async with _with_caches(shop, [each for each in mounts if each.mount.target]) as filled:
            exit_code = await shop.host.run(image, command, filled, log, layer, offline=step.offline)
        if draft.layers:
            await asyncio.to_thread(image.path.unlink)
        if not exit_code:
            return await shop.work("check", draft, layer)
        if installs and (unknown := packages.unknown(tail)):
            raise NotFoundError(f"there is no package {', '.join(unknown)}\n{tail}", code="package_not_found")
        raise InvalidError(f"it exited with {exit_code}\n{tail}".rstrip(), code="build_step_failed")

    egress = [] if step.offline else shop.recipe.egress
    key = draft.key("run", vars(command), egress and sorted(egress), *(key for _, key in prepared))
    return await shop.cached(key, make, reuse=shop.recipe.cache)


def _text(secret: Mounted) -> str:
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (text := base64.b64decode(secret.secret or "").decode()):
            return text
    raise InvalidError(f"the secret {secret.mount.id!r} is not text, so it cannot be a variable")


def _secrets(shop: Workshop) -> Mapping[str, SecretStr]:
    return shop.recipe.source.secrets if isinstance(shop.recipe.source, FromDockerfile) else {}


async def _prepare(
    shop: Workshop, mount: Mount, find_stage: sources.FindStage
) -> tuple[Mounted, object] | None:
    """A mount and its part of the step's cache key. None for a secret that may be missing, and is."""
    described = mount.model_dump(exclude={"files"})
    if mount.kind == "secret":
        if (secret := _secrets(shop).get(mount.id)) is not None:
            # The value is in the key, so that the cache gives the result to nobody who lacks the secret.
            value = secret.get_secret_value()
            return Mounted(mount, secret=value), [described, value]
        message = f"the build was given no secret {mount.id[:100]!r}"
        if mount.required:
            raise InvalidError(f"{message}; pass it with secrets= or --secret", code="build_secret_missing")
        shop.log(f"warning: {message}\n")
        return None
    # What an agent key leaves in a cache must not reach another's image, even by way of a cached step.
    key = [described, shop.host.caller if mount.kind == "cache" else None]
    if mount.files is None:
        return Mounted(mount), key
    source = await sources.locate(shop, mount.files, find_stage)

    async def extract() -> Blob:
        return await shop.work("extract", files=await source.job(), path=mount.source)

    content_key = key_of("extract", source.key, mount.source)
    content = await shop.cached(content_key, extract, quiet=True)
    if not await _is_whole(content):
        content = await shop.cached(content_key, extract, reuse=False)
    return Mounted(mount, content.path), [key, content.facts["identity"]]


async def _is_whole(blob: Blob) -> bool:
    return await asyncio.to_thread(durable.digest, blob.path) == blob.digest


@contextlib.asynccontextmanager
async def _with_caches(shop: Workshop, mounts: list[Mounted]) -> AsyncIterator[list[Mounted]]:
    """Fill the cache mounts, and afterwards keep what the command left in them, even if it failed.

    Each command has a copy of its own, and the last one to end is kept.
    """
    keys = {
        index: key_of(
            "cache mount", shop.host.caller, each.mount.model_dump(include={"id", "uid", "gid", "mode"})
        )
        for index, each in enumerate(mounts)
        if each.mount.kind == "cache"
    }
    async with contextlib.AsyncExitStack() as locks:
        for key in sorted({key for index, key in keys.items() if mounts[index].mount.locked}):
            await locks.enter_async_context(shop.cache.lock(key))
        filled = list(mounts)
        for index, key in keys.items():
            former, mounted = await asyncio.to_thread(shop.cache.get, key, shop.folder), mounts[index]
            usable = former and shop.recipe.cache and await _is_whole(former)
            filled[index] = dataclasses.replace(
                mounted,
                content=former.path if former and usable else mounted.content,
                keep_in=None if mounted.mount.read_only else shop.scratch(),
            )
        yield filled
        for index, key in keys.items():
            if (kept := filled[index].keep_in) and kept.exists():
                await asyncio.to_thread(_keep, shop, key, kept)


def _keep(shop: Workshop, key: str, path: Path) -> None:
    former, blob = shop.cache.get(key, shop.folder), Blob(path, durable.digest(path))
    shop.cache.put(key, blob)
    path.unlink()
    if former and former.digest != blob.digest:
        shop.cache.forget(former.digest)
