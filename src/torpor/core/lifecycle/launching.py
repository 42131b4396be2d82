"""Starting a guest: from an image, from a checkpoint's memory, or from its files."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

from torpor import faults
from torpor.channel import Channel, check_config
from torpor.checkpoints import manifest
from torpor.checkpoints.local import LAYER
from torpor.checkpoints.segments import chain
from torpor.core import booted, waits
from torpor.core.builds import image_of
from torpor.core.guest import Guest, Reading
from torpor.core.host import Host
from torpor.core.lifecycle import commits
from torpor.errors import NotFoundError, UnavailableError
from torpor.guest.streams import BULK_WINDOW
from torpor.guest.trees.pack import gather
from torpor.records import checkpoints
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import SandboxRecord
from torpor.runtime import host_disk
from torpor.runtime.base import Launch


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


async def on_disk(host: Host, checkpoint: CheckpointRecord) -> Path:
    folder = host.checkpoints.folder(checkpoint.id)
    for feature in host.features:
        if not folder.exists():
            await feature.fetch_checkpoint(checkpoint)
    return folder


async def verify(
    host: Host,
    checkpoint: CheckpointRecord,
    *,
    to_restore: bool = True,
    wanted: Callable[[str], bool] = lambda name: True,
) -> None:
    """Check a checkpoint's files against its manifest. `to_restore` skips memory that a restore only maps."""
    await on_disk(host, checkpoint)
    manifest.refuse_other_cpu(
        await asyncio.to_thread(
            host.checkpoints.verify, checkpoint.id, checkpoint.digest, to_restore=to_restore, wanted=wanted
        )
    )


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
    verified: bool = False,
    channel: Channel | None = None,
    halt: bool = False,
) -> Guest:
    """Start a guest for this sandbox from `record.build`. It dies with the daemon until it is committed.

    `channel` has streams to continue. With `halt`, every process but the guest agent is ended at once.
    """
    pending = slot.waits if (slot := host.slots.get(record.id)) else waits.Waits()

    async def check_checkpoint() -> None:
        nonlocal verified
        if checkpoint is not None and not verified:
            await verify(host, checkpoint)
            verified = True

    host.pool.starting += 1
    try:
        async with pending.interruptible():
            await check_start(host, record, checkpoint, 0 if halt else 1)
            # Its processes run for a moment before they are ended, and must not reach the volumes meanwhile.
            mounts = [] if halt else [mount for each in host.features for mount in await each.mounts(record)]
            launch = await host.builds.launch(record.project_id, record.build, record.spec.memory_mb, mounts)
            config = await config_of(host, record) | ({"halt": True} if halt else {})
            check_config(config)
            for feature in host.features:
                await feature.make_room(record, checkpoint, check_checkpoint)
            guest = await _obtain(host, record, launch, checkpoint, verified)
    finally:
        host.pool.starting -= 1
    try:
        faults.point("guest-restored")
        guest.waits = pending
        guest.use_channel(record.id, channel)
        with host_disk.blamed_if_full(host.home):
            await guest.greet(config)
        with fail_streams_on_exit(guest):
            for feature in host.features:
                await feature.after_handshake(record, guest)
        if checkpoint is not None and not checkpoint.memory:
            await _import_files(guest, host.checkpoints.folder(checkpoint.id))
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


async def _obtain(
    host: Host, record: SandboxRecord, launch: Launch, checkpoint: CheckpointRecord | None, verified: bool
) -> Guest:
    if checkpoint is None:
        return await host.pool.booted(record.project_id, record.build, launch, warm=True)
    late = host.runtime(record.build.runtime).checked_late

    async def check(wanted: Callable[[str], bool], after: asyncio.Future[None] | None = None) -> None:
        if after is not None:
            await after
        if not verified:
            await verify(host, checkpoint, wanted=wanted)

    first = asyncio.ensure_future(check(lambda name: name not in late))
    whole = asyncio.ensure_future(check(lambda name: name in late, first))
    guest = None
    try:
        if checkpoint.memory:
            guest = await host.pool.prepared(record.build, launch)
            await first
            await guest.instance.restore(host.checkpoints.folder(checkpoint.id), whole)
        else:
            guest = await host.pool.booted(record.project_id, record.build, launch, warm=False)
        await whole
    except BaseException:
        if guest is not None:
            await guest.kill()
        await asyncio.gather(first, whole, return_exceptions=True)
        raise
    return guest


def _layer(folder: Path) -> Iterator[bytes]:
    """Read the tar of a checkpoint without memory, in large pieces. Blocks."""
    if chain.is_chain(folder):
        yield from filter(None, gather(chain.as_layer(folder), BULK_WINDOW))
    else:
        with (folder / LAYER).open("rb") as file:
            yield from iter(lambda: file.read(BULK_WINDOW), b"")


async def _import_files(guest: Guest, folder: Path) -> None:
    pieces = _layer(folder)
    with guest.channel.open("layer.import") as stream, fail_streams_on_exit(guest):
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
async def scratch(host: Host, record: SandboxRecord, checkpoint: CheckpointRecord) -> AsyncIterator[Guest]:
    """A throwaway guest with a checkpoint's files, in which only the guest agent runs. It has no network."""
    record = dataclasses.replace(record, build=await host.builds.to_restore(record.spec, checkpoint))
    guest = await start_guest(host, record, checkpoint, halt=True)
    try:
        with fail_streams_on_exit(guest):
            yield guest
    finally:
        await asyncio.shield(guest.kill())
