"""Getting a checkpoint onto this host's disk, checking it, and making the copy of it that a runtime reads."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Collection
from pathlib import Path

from torpor import durable
from torpor.checkpoints import manifest, ready
from torpor.checkpoints.manifest import LAYER, Manifest
from torpor.core.host import Host
from torpor.errors import TorporError
from torpor.records import checkpoints
from torpor.records.checkpoints import CheckpointRecord

_SPARE_BYTES = 1 << 30


async def on_disk(host: Host, checkpoint: CheckpointRecord) -> Path:
    folder = host.checkpoints.folder(checkpoint.id)
    for feature in host.features:
        if not folder.exists():
            await feature.fetch_checkpoint(checkpoint)
    return folder


async def verify(host: Host, checkpoint: CheckpointRecord) -> None:
    """Check what is stored of a checkpoint against its manifest."""
    await on_disk(host, checkpoint)
    manifest.refuse_other_cpu(
        await asyncio.to_thread(host.checkpoints.verify, checkpoint.id, checkpoint.digest)
    )


async def make_ready(
    host: Host,
    checkpoint: CheckpointRecord,
    late: Collection[str] = (),
    loadable: Callable[[], object] = lambda: None,
) -> None:
    """Make or check the copy that a restore reads. Call it within `host.ready.using`.

    It calls `loadable` when only the check of the `late` files is left, which may raise `StaleCopyError`.
    """

    def make() -> Manifest:
        manifest.refuse_other_cpu(found := store.manifest(checkpoint.id, checkpoint.digest))
        ready.make(store, checkpoint.id, found, late)
        return found

    store = host.checkpoints
    if await has_layer(host, checkpoint) and checkpoint.memory:
        await layer(host, checkpoint)
    async with host.ready.locks[checkpoint.id]:
        found = await asyncio.to_thread(make)
        loadable()
        if late:
            await asyncio.to_thread(ready.check, store, checkpoint.id, found, late)


async def has_layer(host: Host, checkpoint: CheckpointRecord) -> bool:
    await on_disk(host, checkpoint)
    return LAYER in host.checkpoints.manifest(checkpoint.id, checkpoint.digest).files


async def layer(host: Host, checkpoint: CheckpointRecord) -> Path:
    """The checked file that holds a checkpoint's image with its layer. Call it within `host.ready.using`."""
    store, image = host.checkpoints, await host.builds.image_file(checkpoint.project_id, checkpoint.build)
    async with host.ready.locks[checkpoint.id]:
        return await asyncio.to_thread(
            lambda: ready.layer(store, checkpoint.id, store.manifest(checkpoint.id, checkpoint.digest), image)
        )


async def prepare_start(host: Host, checkpoint: CheckpointRecord) -> None:
    """Make the copy of a new checkpoint's layer, out of the one before it if nothing else needs that.

    Call it within the `host.ready.recycling` that the commit was in. If it fails, a start tries again.
    """
    if checkpoint.memory or not host.runtime(checkpoint.build.runtime).mounts_layers:
        return
    with host.ready.using(checkpoint.id), contextlib.suppress(TorporError, OSError):
        if file := host.checkpoints.manifest(checkpoint.id, checkpoint.digest).files.get(LAYER):
            await host.ready.settle(*await host.records.read(lambda c: checkpoints.alike(c, checkpoint)))
            await host.ready.free_spares()
            if durable.has_room(host.home, file.size + _SPARE_BYTES):
                await layer(host, checkpoint)
