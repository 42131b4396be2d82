"""Writing a checkpoint's files. The checkpoint exists only once a commit has added its record."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

from torpor import faults
from torpor.channel import Stream
from torpor.checkpoints.local import reporting_damage
from torpor.checkpoints.manifest import CHANGES, LAYER, File
from torpor.checkpoints.sealing import Sealer
from torpor.core import principal, waits
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.ids import new_id
from torpor.core.lifecycle import launching, readying, saved_files
from torpor.core.slots import Slot
from torpor.errors import DamagedError
from torpor.records import checkpoints
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.sandboxes import SandboxRecord
from torpor.units import MIB

_TAR_OVERHEAD = 1024 * MIB


@contextlib.asynccontextmanager
async def draft(
    host: Host, record: SandboxRecord, kind: CheckpointKind, name: str | None = None, *, memory: bool = True
) -> AsyncIterator[CheckpointRecord]:
    """A record for a new checkpoint. Its files are removed if the block fails before it is committed."""
    new = CheckpointRecord(
        id=new_id("cp"),
        project_id=record.project_id,
        sandbox_id=record.id,
        parent_id=record.checkpoint_id,
        name=name,
        kind=kind,
        memory=memory,
        size_bytes=0,
        digest="",
        spec=record.spec,
        build=record.build,
        created_at=host.clock.now(),
        agent_id=principal.agent_id() if kind is CheckpointKind.MANUAL else record.agent_id,
    )
    try:
        with host.ready.using(new.id):
            yield new
    except Exception:
        if await host.records.read(lambda connection: checkpoints.get(connection, new.id)) is None:
            await asyncio.to_thread(host.checkpoints.remove, new.id)
        raise
    if kind is not CheckpointKind.PAUSE and host.checkpoints.folder(new.id).exists():
        await host.ready.settle(new.id)


async def head(host: Host, record: SandboxRecord) -> CheckpointRecord:
    """The sandbox's latest checkpoint. Nothing collects it while the sandbox is locked."""
    found = await host.records.read_inline(
        lambda connection: checkpoints.get(connection, record.checkpoint_id or "")
    )
    if found is None:
        raise DamagedError(
            "its checkpoint has no record; roll it back or terminate it", code="checkpoint_damaged"
        )
    return found


def link_layer(guest: Guest, folder: Path) -> None:
    """Make the layer that a guest runs on a part of its checkpoint."""
    if (layer := guest.instance.layer) is not None:
        os.link(layer, folder / LAYER)


async def save_memory(
    host: Host, slot: Slot, guest: Guest, new: CheckpointRecord, written: Callable[[], object] = lambda: None
) -> CheckpointRecord:
    """Write the guest's memory into a draft, and make it durable.

    The guest is frozen only until `written` is called. From then on, others may restore the draft's folder.
    """
    folder = host.checkpoints.begin(new.id)
    async with sealing(host, new) as sealer:
        sealer.expect(guest.instance.large_files, appended=guest.instance.only_appends)
        async with guest.held():
            for feature in host.features:
                await feature.saving_memory(slot, guest)
            await guest.save(folder)
            for feature in host.features:
                await feature.memory_saved(slot, guest, new)
        link_layer(guest, folder)
        faults.point("checkpoint-written")
        written()
        return await finish(sealer, new)


async def seal(host: Host, new: CheckpointRecord, known: Mapping[str, File] = {}) -> CheckpointRecord:
    """Store a draft of files, and make it durable. `known` are those that another checkpoint has done."""
    async with sealing(host, new, flat=(is_autosave := new.kind is CheckpointKind.AUTOSAVE)) as sealer:
        if not is_autosave:
            mounts = host.runtime(new.build.runtime).mounts_layers
            image = await host.builds.image_file(new.project_id, new.build) if mounts else None
            await asyncio.to_thread(saved_files.store, host.checkpoints, sealer, image, new.build.disk_mb)
        return await finish(sealer, new, known)


@contextlib.asynccontextmanager
async def sealing(host: Host, new: CheckpointRecord, *, flat: bool = False) -> AsyncIterator[Sealer]:
    """A sealer for a draft's folder. `flat` is for an autosave, whose segments are chunks already."""
    store = host.checkpoints
    formers = await host.records.read_inline(lambda connection: checkpoints.alike(connection, new))
    sealer = Sealer(store.folder(new.id), store.mapped, list(map(store.folder, formers)), flat=flat)
    try:
        with reporting_damage(store, new.id):
            yield sealer
    finally:
        await asyncio.shield(asyncio.to_thread(sealer.close))


async def finish(sealer: Sealer, new: CheckpointRecord, known: Mapping[str, File] = {}) -> CheckpointRecord:
    made = await asyncio.to_thread(
        sealer.finish, runtime=new.build.runtime, memory=new.memory, artifacts=new.build.digests, known=known
    )
    if new.kind is not CheckpointKind.AUTOSAVE:  # which has points of its own, and may come at any time
        faults.point("checkpoint-sealed")
    return dataclasses.replace(
        new, size_bytes=made.manifest.size, digest=made.digest, added_bytes=made.added_bytes
    )


async def capture(host: Host, slot: Slot, new: CheckpointRecord) -> CheckpointRecord:
    """Fill a draft with the sandbox's present state, whichever tier it is in, and make it durable."""
    record, guest = slot.record, slot.guest
    if guest is not None and not record.saved and new.memory:
        return await save_memory(host, slot, guest, new)
    if guest is not None and not record.saved and record.tier is None:
        await write_files(host, guest, new)
        return await seal(host, new)
    former = await head(host, record)
    if former.memory and not new.memory:
        async with launching.scratch(host, record, former) as reader:
            await write_files(host, reader, new)
        return await seal(host, new)
    return await duplicate(host, former, new)


async def duplicate(host: Host, former: CheckpointRecord, new: CheckpointRecord) -> CheckpointRecord:
    """Fill a draft with the state that another checkpoint holds."""
    await readying.verify(host, former)
    await asyncio.to_thread(host.checkpoints.duplicate, former.id, new.id)
    return dataclasses.replace(new, memory=former.memory, size_bytes=former.size_bytes, digest=former.digest)


async def write_files(host: Host, guest: Guest, new: CheckpointRecord) -> None:
    """Write the guest's tar of its changes into a draft. Call `seal` next."""
    path = host.checkpoints.begin(new.id) / CHANGES
    link_layer(guest, path.parent)
    room = 2 * new.build.disk_mb * MIB + _TAR_OVERHEAD
    with (
        guest.channel.open("layer.export") as stream,
        path.open("wb") as file,
        launching.fail_streams_on_exit(guest),
    ):
        stream.widen()
        async with guest.waits.interruptible(path.parent):
            while data := await _next_piece(guest, stream):
                if (room := room - len(data)) < 0:
                    raise DamagedError("its agent sent more files than its disk can hold", code="save_failed")
                await asyncio.to_thread(file.write, data)
    faults.point("checkpoint-written")


async def _next_piece(guest: Guest, stream: Stream) -> bytes:
    """Receive the next piece of a tar.

    The guest agent may send nothing while it scans a sparse file, so ping.
    """
    async with guest.deadline("send more of its files", waits.PACKING_SECONDS):
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(waits.ANSWER_SECONDS / 10):
                    if not (data := await stream.receive()):
                        await stream.result()
                    return data
            await guest.call("ping")
