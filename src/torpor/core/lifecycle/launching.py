"""Starting a guest: from an image, from a checkpoint's memory, or from its files."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from torpor import faults
from torpor.channel import Channel, check_config
from torpor.checkpoints.manifest import LAYER
from torpor.checkpoints.ready import StaleCopyError
from torpor.core import booted, waits
from torpor.core.builds import image_of
from torpor.core.guest import Guest, Reading
from torpor.core.host import Host
from torpor.core.lifecycle import commits, readying, saved_files
from torpor.errors import NotFoundError, TorporError, UnavailableError
from torpor.records import checkpoints
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import SandboxRecord
from torpor.runtime import host_disk
from torpor.runtime.base import Launch

log = logging.getLogger(__name__)


def checkpoint_not_found(reference: str) -> NotFoundError:
    message = f"there is no checkpoint {reference[:80]!r}; `torpor history` or checkpoints() lists them"
    return NotFoundError(message, code="checkpoint_not_found")


@contextlib.asynccontextmanager
async def pinned(host: Host, checkpoint_id: str) -> AsyncIterator[CheckpointRecord]:
    """Keep a checkpoint from being collected while it is read."""
    host.pinned[checkpoint_id] += 1
    try:
        # As a write, so that it comes after any transaction that did not see the pin.
        checkpoint = await host.records.write(lambda connection: checkpoints.get(connection, checkpoint_id))
        if checkpoint is None:
            raise checkpoint_not_found(checkpoint_id)
        yield checkpoint
    finally:
        host.pinned[checkpoint_id] -= 1
        if not host.pinned[checkpoint_id]:
            del host.pinned[checkpoint_id]
            host.tasks.spawn(_collect(host, checkpoint_id))


async def _collect(host: Host, checkpoint_id: str) -> None:
    this = checkpoints.table.c.id == checkpoint_id
    await commits.remove_files(host, await host.records.write(lambda c: commits.collect(host, c, this)))


async def config_of(host: Host, record: SandboxRecord) -> dict[str, Any]:
    """The configuration for the sandbox's guest agent. The sandbox's own variables win over all others."""
    config = booted.image_config(image_of(record.build))
    config.update(id=record.id, generation=record.generation)
    for feature in host.features:
        await feature.configure(record, config)
    config["env"] |= record.spec.env
    return config


async def check_start(
    host: Host, record: SandboxRecord, checkpoint: CheckpointRecord | None, count: int
) -> None:
    """Run the `before_start` hooks, to refuse early what would be refused once the guests had started."""
    for feature in host.features:
        await feature.before_start(record, checkpoint, count)


async def start_guest(
    host: Host,
    record: SandboxRecord,
    checkpoint: CheckpointRecord | None,
    *,
    is_ready: bool = False,
    after: asyncio.Future[Any] | None = None,
    channel: Channel | None = None,
    halt: bool = False,
) -> Guest:
    """Start a guest for this sandbox from `record.build`. It dies with the daemon until it is committed.

    With `is_ready`, the caller holds a checked copy of the checkpoint. It is frozen until `after` is done.
    `channel` has streams to continue. With `halt`, every process but the guest agent is ended at once.
    """
    pending = slot.waits if (slot := host.slots.get(record.id)) else waits.Waits()

    async def check_checkpoint() -> None:
        nonlocal is_ready
        if checkpoint is not None and not is_ready:
            await readying.make_ready(host, checkpoint)
            is_ready = True

    host.pool.starting += 1
    try:
        with host.ready.using(checkpoint.id) if checkpoint else contextlib.nullcontext():
            async with pending.interruptible():
                await check_start(host, record, checkpoint, 0 if halt else 1)
                # Its processes run for a moment before they are ended, and must not reach the volumes.
                mounts = [] if halt else [m for each in host.features for m in await each.mounts(record)]
                launch = await host.builds.launch(
                    record.project_id, record.build, record.spec.memory_mb, mounts
                )
                config = await config_of(host, record) | ({"halt": True} if halt else {})
                check_config(config)
                for feature in host.features:
                    await feature.make_room(record, checkpoint, check_checkpoint)
                if checkpoint is None:
                    guest = await host.pool.booted(record.project_id, record.build, launch, warm=True)
                elif checkpoint.memory:
                    guest = await _restore(host, record, launch, checkpoint, is_ready)
                else:
                    await check_checkpoint()
                    guest = await _boot_for_files(host, record, launch, checkpoint)
    finally:
        host.pool.starting -= 1
    try:
        faults.point("guest-restored")
        if after is not None:
            async with contextlib.nullcontext() if after.done() else guest.held():
                await asyncio.shield(after)
        guest.waits = pending
        guest.use_channel(record.id, channel)
        with host_disk.blamed_if_full(host.home):
            await guest.greet(config)
        with fail_streams_on_exit(guest):
            for feature in host.features:
                await feature.after_handshake(record, guest)
        if checkpoint is not None and not checkpoint.memory:
            await _unpack_files(host, guest, checkpoint, launch.image)
            if not halt:
                with fail_streams_on_exit(guest):
                    await guest.call("services.start")
                    await booted.start_again(guest, image_of(record.build))
        cpu_seconds = guest.metered.cpu_seconds or guest.instance.usage().cpu_seconds
        guest.metered = Reading(guest.frozen_seconds(), cpu_seconds)
    except BaseException:
        await guest.kill()
        raise
    return guest


async def _restore(
    host: Host, record: SandboxRecord, launch: Launch, checkpoint: CheckpointRecord, is_ready: bool
) -> Guest:
    """Restore a checkpoint's memory, which loads while it is being checked."""
    folder, late = host.checkpoints.folder(checkpoint.id), host.runtime(record.build.runtime).checked_late
    if is_ready and (folder / LAYER).exists():  # a fork's checkpoint may have no manifest yet
        found = host.checkpoints.mapped.find(folder / LAYER)
        launch = dataclasses.replace(launch, layer=found.path if found else folder / LAYER)
    elif not is_ready and await readying.has_layer(host, checkpoint):
        launch = dataclasses.replace(launch, layer=await readying.layer(host, checkpoint))

    async def check() -> None:
        try:
            if not is_ready:
                await readying.make_ready(host, checkpoint, late, loadable.set)
        finally:
            loadable.set()

    for attempt in itertools.count():
        guest, loadable = None, asyncio.Event()
        checked = asyncio.ensure_future(check())
        try:
            guest = await host.pool.prepared(record.build, launch)
            await loadable.wait()
            if checked.done():
                checked.result()
            await guest.instance.restore(folder, checked)
            await checked
            break
        except BaseException as error:
            if guest is not None:
                await guest.kill()
            await asyncio.gather(checked, return_exceptions=True)
            if attempt or not isinstance(error, StaleCopyError):
                raise
            late = frozenset()
    assert guest is not None
    return guest


async def _boot_for_files(
    host: Host, record: SandboxRecord, launch: Launch, files: CheckpointRecord
) -> Guest:
    """A guest as its image boots, with the checkpoint's layer mounted if there is one and it can be."""
    if host.runtime(record.build.runtime).mounts_layers and await readying.has_layer(host, files):
        layered = dataclasses.replace(launch, layer=await readying.layer(host, files))
        try:
            guest = await host.pool.booted(record.project_id, record.build, layered, warm=False)
            try:
                await guest.greet(booted.image_config(image_of(record.build)))
                await guest.call("layer.mount")
            except BaseException:
                await guest.kill()
                raise
            return guest
        except TorporError as error:  # it rests on details of gVisor, which a later release may change
            if error.code not in ("no_layer", "restore_failed"):
                raise
            log.warning("sandbox %s unpacks its files, since they could not be mounted: %s", record.id, error)
    return await host.pool.booted(record.project_id, record.build, launch, warm=False)


async def _unpack_files(host: Host, guest: Guest, files: CheckpointRecord, image: Path) -> None:
    if (has_layer := await readying.has_layer(host, files)) and guest.instance.layer is None:
        await _unpack(guest, saved_files.layer_as_tar(host.checkpoints, files, image), on_top=False)
    await _unpack(guest, saved_files.changes_as_tar(host.checkpoints, files), on_top=has_layer)


async def _unpack(guest: Guest, pieces: Iterator[bytes], *, on_top: bool) -> None:
    with guest.channel.open("layer.import", {"on_top": on_top}) as stream, fail_streams_on_exit(guest):
        while data := await asyncio.to_thread(lambda: next(pieces, b"")):
            async with guest.deadline("unpack its files", waits.UNPACKING_SECONDS):
                await stream.send(data)
        stream.end()
        async with guest.deadline("unpack its files", waits.UNPACKING_SECONDS):
            await stream.result()


@contextlib.contextmanager
def fail_streams_on_exit(guest: Guest) -> Iterator[None]:
    """Fail the guest's streams if it dies within the block.

    A death is normally handled under the sandbox's lock, so whoever holds the lock would wait for ever.
    """
    former = guest.on_death

    def died(why: str) -> None:
        guest.channel.close(UnavailableError(f"the guest died: {why}", code="sandbox_died"))
        if former is not None:
            former(why)

    guest.on_death = died
    try:
        if guest.death is not None:
            died(guest.death)
        yield
    finally:
        if guest.on_death is died:
            guest.on_death = former


@contextlib.asynccontextmanager
async def scratch(
    host: Host, record: SandboxRecord, checkpoint: CheckpointRecord | None
) -> AsyncIterator[Guest]:
    """A throwaway guest in which only the guest agent runs. It has no network.

    Its files are the checkpoint's, or with None those that the sandbox was created with.
    """
    if checkpoint is not None:
        record = dataclasses.replace(record, build=await host.builds.to_restore(record.spec, checkpoint))
    guest = await start_guest(host, record, checkpoint, halt=True)
    try:
        with fail_streams_on_exit(guest):
            yield guest
    finally:
        await asyncio.shield(guest.kill())
