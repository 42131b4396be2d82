"""Images that are made of a sandbox's files. Each is its source's image and a checkpoint of files."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Iterable
from pathlib import Path

import sqlalchemy as sa

from torpor import durable
from torpor.core.builds import image_of
from torpor.core.host import Host, operation
from torpor.core.idempotency import Receipt
from torpor.core.lifecycle import launching, readying, resting, saved_files, saving
from torpor.core.lifecycle.attaching import locked_for
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.moves import Move
from torpor.features.images import catalogue
from torpor.features.images.catalogue import Image
from torpor.images.cache import Blob
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord


@operation
async def commit_image(host: Host, sandbox_id: str, name: str, receipt: Receipt[Image]) -> Image:
    """Put a sandbox's present files in the catalogue, as the current caller. The sandbox stays as it is."""
    replaced: list[Image] = []

    def record(connection: sa.Connection, _: object) -> None:
        replaced[:] = catalogue.write(host, connection, project_id, image, [name])
        receipt(connection, image)

    with host.ready.recycling():
        async with locked_for(host, sandbox_id, Move.CHECKPOINT) as slot:
            await catalogue.check_may_put(host, project_id := slot.record.project_id, [name])
            await resting.ensure_saved(host, slot)
            async with saving.draft(host, slot.record, CheckpointKind.IMAGE, memory=False) as new:
                made = dataclasses.replace(await saving.capture(host, slot, new), parent_id=None)
                image = await _describe(host, name, made)
                await commit(host, Change(slot, "committed", {"image": name}, adds=[made]), receipt=record)
        await catalogue.release(host, replaced, image)
        await readying.prepare_start(host, made)
    return image


async def _describe(host: Host, name: str, files: CheckpointRecord) -> Image:
    """An image with the settings of the sandbox's. Its `env` is left out, since that may hold credentials."""
    info = image_of(files.build)
    source = await catalogue.find(host, files.project_id, files.spec.image)
    config = source.config if source and source.digest == info.digest else catalogue.BASE_CONFIG
    size = (await host.builds.image_file(files.project_id, files.build)).stat().st_size + files.size_bytes
    facts = {"name": name, "size": size, "built_at": files.created_at, "checkpoint_id": files.id}
    return Image.model_validate(config.model_dump() | info.model_dump(exclude_none=True) | facts)


async def as_layers(host: Host, checkpoint_id: str, workspace: Path) -> list[Blob]:
    """A committed image's own files, as tars for a build that begins from it."""

    def write(path: Path, pieces: Iterable[bytes]) -> Blob:
        with path.open("wb") as file:
            file.writelines(pieces)
        return Blob(path, durable.digest(path))

    async with launching.pinned(host, checkpoint_id) as files:
        await readying.verify(host, files)
        tars = [saved_files.changes_as_tar(host.checkpoints, files)]
        if await readying.has_layer(host, files):
            image = await host.builds.image_file(files.project_id, files.build)
            tars.insert(0, saved_files.layer_as_tar(host.checkpoints, files, image))
        return [
            await asyncio.to_thread(write, workspace / f"{files.id}-{n}", each) for n, each in enumerate(tars)
        ]
