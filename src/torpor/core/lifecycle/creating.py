"""Creating sandboxes from an image or a checkpoint.

The record comes last, so a crash leaves none half made.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from torpor.core import principal
from torpor.core.builds import image_of
from torpor.core.guest import Guest
from torpor.core.hooks import failure_logged
from torpor.core.host import Host, coded_errors
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.ids import new_id
from torpor.core.lifecycle import attaching, history, launching
from torpor.errors import ConflictError, InvalidError
from torpor.records import sandboxes
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.member import Member
from torpor.records.sandboxes import SandboxRecord
from torpor.records.spec import GuestBuild, Spec

_FIXED_BY_A_CHECKPOINT = ("image", "runtime", "disk_mb")


@dataclasses.dataclass(frozen=True)
class CreateRequest:
    project_id: str
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the given fields of `Spec`
    name: str | None = None
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    ttl: float | None = None
    checkpoint: str | None = None  # an id or a name
    or_get: bool = False  # whether a sandbox that has the name will do
    group_id: str | None = None
    member: Member | None = None
    stays: bool = False  # whether it must be made on this host


async def create(
    host: Host, request: CreateRequest, receipt: Receipt[SandboxRecord] = no_receipt
) -> SandboxRecord:
    """Create a sandbox, or find it with `or_get`. `receipt` is called only for a new one."""
    with coded_errors():
        return await host.tasks.shielded(_create_or_get(host, request, receipt))


async def _create_or_get(
    host: Host, request: CreateRequest, receipt: Receipt[SandboxRecord]
) -> SandboxRecord:
    if (name := request.name) is None:
        return await _create(host, request, receipt)
    # The transaction is what keeps names unique. This spares the losers of a race their guests.
    async with host.locks[f"name/{request.project_id}/{name}"]:
        try:
            await host.records.read(lambda c: sandboxes.refuse_taken_name(c, request.project_id, name, ""))
            return await _create(host, request, receipt)
        except ConflictError as error:
            if error.code != "name_taken" or not request.or_get:
                raise
            return await host.find(request.project_id, error.sandbox_id or name)


async def _create(host: Host, request: CreateRequest, receipt: Receipt[SandboxRecord]) -> SandboxRecord:
    async with contextlib.AsyncExitStack() as stack:
        checkpoint = files = None
        if request.checkpoint is None:
            spec = Spec(**request.settings)
            host.runtime(spec.runtime)
            await _place(host, request, spec, None)
            image = await host.builds.image(request.project_id, spec.image)
            if image.checkpoint_id is not None:
                files = await stack.enter_async_context(launching.pinned(host, image.checkpoint_id))
                image = image_of(files.build)
            build = await host.builds.fresh(spec, image)
        else:
            found = await history.find(host, request.project_id, request.checkpoint)
            checkpoint = await stack.enter_async_context(launching.pinned(host, found.id))
            spec = _inherit(checkpoint, request.settings)
            await _place(host, request, spec, checkpoint)
            build = await host.builds.to_restore(spec, checkpoint)
        record = await new_record(host, request, spec, build, checkpoint)
        if origin := checkpoint or files:
            record = dataclasses.replace(record, checkpoint_id=origin.id)
            stack.enter_context(host.ready.using(origin.id, linger=True))
        guest = await launching.start_guest(host, record, origin)
        (record,) = await register(host, [(record, guest)], request.ttl, lambda c, made: receipt(c, made[0]))
        return record


async def _place(host: Host, request: CreateRequest, spec: Spec, checkpoint: CheckpointRecord | None) -> None:
    if not request.stays:
        await host.cluster.place(request.project_id, spec, checkpoint)


def _inherit(checkpoint: CheckpointRecord, settings: Mapping[str, Any]) -> Spec:
    for field in _FIXED_BY_A_CHECKPOINT if checkpoint.memory else ("image",):
        if settings.get(field, had := getattr(checkpoint.spec, field)) != had:
            raise InvalidError(f"checkpoint {checkpoint.id} has {field}={had!r}; leave {field} out")
    return checkpoint.spec.changed(**{**settings, "env": checkpoint.spec.env | settings.get("env", {})})


async def new_record(
    host: Host,
    request: CreateRequest,
    spec: Spec,
    build: GuestBuild,
    checkpoint: CheckpointRecord | None,
    source_id: str | None = None,
) -> SandboxRecord:
    build.require_room(spec)
    now = host.clock.now()
    record = SandboxRecord(
        id=new_id("sb"),
        project_id=request.project_id,
        host=host.name,
        spec=spec.changed(pending={}),
        build=build,
        created_at=now,
        changed_at=now,
        name=request.name,
        labels=dict(request.labels),
        checkpoint_id=checkpoint.id if checkpoint else None,
        source_id=source_id,
        agent_id=principal.agent_id(),
        group_id=request.group_id,
        member=request.member,
    )
    for feature in host.features:
        record = dataclasses.replace(
            record, spec=await feature.admit(record, checkpoint.spec if checkpoint else None)
        )
    return record


async def start_many(
    host: Host, records: Sequence[SandboxRecord], checkpoint: CheckpointRecord
) -> list[tuple[SandboxRecord, Guest]]:
    """Start a guest for each record, all or none, from a checkpoint whose copy is ready."""
    await launching.check_start(host, records[0], checkpoint, len(records))
    cores = host.runtime(checkpoint.build.runtime).cores_to_restore(host.checkpoints.folder(checkpoint.id))
    turns, started = asyncio.Semaphore(max(1, int((os.cpu_count() or 1) / cores))), {}
    errors: list[Exception] = []

    async def start(record: SandboxRecord) -> None:
        async with turns:
            try:
                if not errors:
                    started[record.id] = await launching.start_guest(host, record, checkpoint, is_ready=True)
            except Exception as error:
                errors.append(error)

    await asyncio.gather(*map(start, records))
    if errors:
        await asyncio.gather(*(guest.kill() for guest in started.values()))
        raise errors[0]
    return [(record, started[record.id]) for record in records]


async def register(
    host: Host,
    started: Sequence[tuple[SandboxRecord, Guest]],
    ttl: float | None,
    receipt: Receipt[list[SandboxRecord]],
    also: Callable[[sa.Connection], object] | None = None,
) -> list[SandboxRecord]:
    """Insert the records of new sandboxes, in one transaction. If that fails, their guests are killed."""
    if host.cluster.shared:
        async with attaching.committing(*(guest for _, guest in started)):
            for record in {record.checkpoint_id: record for record, _ in started}.values():
                await host.cluster.share_build(record)
    at, expires_at = host.clock.steady(), None if ttl is None else host.clock.now() + ttl

    def write(connection: sa.Connection) -> list[SandboxRecord]:
        made = []
        for planned, guest in started:
            planned = dataclasses.replace(planned, instance_id=guest.instance.id, expires_at=expires_at)
            planned = dataclasses.replace(planned, changed_at=host.clock.now())  # it runs from now
            made.append(record := sandboxes.insert(connection, planned))
            host.meter.begin(connection, record, guest, at)
            origin = {
                "image": record.spec.image,
                "checkpoint": record.checkpoint_id,
                "source": record.source_id,
            }
            host.events.add(connection, record.project_id, record.id, "created", origin)
            for feature in host.features:
                feature.created(connection, record)
        if also is not None:
            also(connection)
        receipt(connection, made)
        return made

    async with contextlib.AsyncExitStack() as stack:
        slots = [await stack.enter_async_context(host.slots.locked(each.id, each)) for each, _ in started]
        async with attaching.committing(*(guest for _, guest in started)):
            records = await host.records.write(write)
        for slot, record, (_, guest) in zip(slots, records, started, strict=True):
            slot.record = record
            attaching.attach(host, slot, guest)
            for feature in host.features:
                with failure_logged(feature):
                    feature.after_commit(None, record)
    return records
