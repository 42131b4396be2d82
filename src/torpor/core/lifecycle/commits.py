"""Committing changes to sandboxes: rows, meter, events and checkpoints in one transaction."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import sqlalchemy as sa

from torpor.checkpoints import local
from torpor.core.guest import Guest
from torpor.core.hooks import failure_logged
from torpor.core.host import Host
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.meter import Sample
from torpor.core.slots import Slot
from torpor.records import checkpoints, sandboxes
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.sandboxes import WITH_MEMORY, SandboxFields, SandboxRecord, State, Tier


class Change:
    """New values for one sandbox's row. Make it under the sandbox's lock, just before `commit`.

    `adds` are checkpoints whose files are durable. `guest` is a new guest, whose meter begins here.
    With `unseen`, the former state is metered only as far as it was last seen.
    """

    def __init__(
        self,
        slot: Slot,
        event: str | None,
        data: Mapping[str, Any] | None = None,
        *,
        adds: Sequence[CheckpointRecord] = (),
        guest: Guest | None = None,
        unseen: bool = False,
        **values: Unpack[SandboxFields],
    ) -> None:
        self.slot, self.event, self.data = slot, event, data
        self.adds, self.guest, self.unseen, self.values = adds, guest, unseen, values
        self.before = self.after = slot.record
        spec = values.get("spec", self.before.spec)
        self.moves = values.get("state", self.before.state) != self.before.state
        resizes = (spec.cpus, spec.memory_mb) != (self.before.spec.cpus, self.before.spec.memory_mb)
        running = self.before.state is State.RUNNING
        remeters = self.moves or resizes or (running and guest is not None)
        self.sample = Sample(slot.guest, running=running) if remeters else None

    def _transition(self, host: Host) -> SandboxFields:
        values: SandboxFields = self.values | {"changed_at": host.clock.now()}
        after = dataclasses.replace(self.before, **values)
        if after.spec.pending and after.state not in WITH_MEMORY:
            values["spec"] = after.spec.settled()
            after = dataclasses.replace(after, spec=values["spec"])
        for feature in host.features:
            if (spec := feature.before_transition(self.before, after)) is not after.spec:
                values["spec"], after = spec, dataclasses.replace(after, spec=spec)
        return values

    def _newest_files(self, connection: sa.Connection) -> SandboxFields:
        """The fields that say where the sandbox's newest saved files are, if the change moves them."""
        before, head = self.before, self.values.get("checkpoint_id", self.before.checkpoint_id)
        replaced = self.values.get("generation", before.generation) != before.generation
        taken = any(each.id == head for each in self.adds)
        if not (replaced or taken or (head != before.checkpoint_id and before.autosave_id is None)):
            return {}
        found = checkpoints.get(connection, head) if head else None
        if not (replaced or taken):  # the checkpoint that held them is being deleted
            for saved in checkpoints.autosaves(connection, before.id)[-1:]:
                if found is None or saved.created_at > found.created_at:
                    return {"autosave_id": saved.id, "files_saved_at": saved.created_at}
        values: SandboxFields = {"autosave_id": None, "files_saved_at": found.created_at if found else None}
        return values | {"warning": None} if replaced else values

    def write(self, host: Host, connection: sa.Connection, at: float) -> list[CheckpointRecord]:
        """Write the change, and return the checkpoints whose rows it deleted because nothing needs them."""
        before = self.before
        for checkpoint in self.adds:
            add_checkpoint(host, connection, checkpoint)
        values = self._transition(host) if self.moves else self.values
        after = self.after = sandboxes.update(connection, before, **self._newest_files(connection) | values)
        if self.sample is not None:
            host.meter.advance(connection, before.id, self.sample, None if self.unseen else at, close=True)
            host.meter.begin(connection, after, self.guest or self.slot.guest, at)
        if self.event is not None:
            host.events.add(connection, before.project_id, before.id, self.event, self.data)
        for feature in host.features:
            feature.row_updated(connection, before, after)
        former_head = checkpoints.table.c.id == before.checkpoint_id
        if after.state is State.TERMINATED:
            return collect(host, connection, former_head | (checkpoints.table.c.sandbox_id == before.id))
        gone = []
        if before.checkpoint_id not in (None, after.checkpoint_id):
            gone += collect(host, connection, former_head)
        folded = after.state is State.STOPPED and host.checkpoints.has_layer(after.checkpoint_id or "")
        superseded = any(each.kind is CheckpointKind.AUTOSAVE for each in self.adds)
        if folded or superseded or after.tier is Tier.ARCHIVE:
            point = checkpoints.table.c
            gone += collect(
                host, connection, (point.sandbox_id == before.id) & (point.kind == CheckpointKind.AUTOSAVE)
            )
        return gone


async def commit(
    host: Host,
    change: Change,
    *others: Change,
    receipt: Receipt[SandboxRecord] = no_receipt,
    first: Callable[[sa.Connection], object] | None = None,
    wait_for_files: bool = False,
) -> SandboxRecord:
    """Make the changes durable together, and return the first one's record. `first` runs before them.

    The files of checkpoints that are no longer needed go in the background, unless `wait_for_files`.
    """
    changes = change, *others
    for checkpoint in (checkpoint for each in changes for checkpoint in each.adds):
        await host.cluster.share_checkpoint(checkpoint)
    at = host.clock.steady()

    def write(connection: sa.Connection) -> list[CheckpointRecord]:
        if first is not None:
            first(connection)
        gone = [checkpoint for each in changes for checkpoint in each.write(host, connection, at)]
        receipt(connection, change.after)
        return gone

    for each in changes:
        each.slot.writing = True
    try:
        gone = await host.records.write(write)
    finally:
        for each in changes:
            each.slot.writing = False
    for each in changes:
        each.slot.record = each.after
        if each.sample is not None:
            each.sample.written()
        if each.before.saved and not each.after.saved:
            host.ready.review(each.before.checkpoint_id or "")
        for feature in host.features:
            with failure_logged(feature):
                feature.after_commit(each.before, each.after)
    if gone and wait_for_files:
        await remove_files(host, gone)
    elif gone:
        host.tasks.spawn(remove_files(host, gone))
    return change.after


def add_checkpoint(host: Host, connection: sa.Connection, checkpoint: CheckpointRecord) -> None:
    checkpoints.insert(connection, checkpoint, local.parts(host.checkpoints.folder(checkpoint.id)))
    for feature in host.features:
        feature.checkpoint_added(connection, checkpoint)


def collect(host: Host, connection: sa.Connection, among: sa.ColumnElement[bool]) -> list[CheckpointRecord]:
    """Delete the rows of those checkpoints that nothing needs. Call `remove_files` after the commit."""
    gone = [each for each in checkpoints.unneeded(connection, among) if not host.pinned.get(each.id)]
    for checkpoint in reversed(gone):  # so that none first inherits what it shares with an older one
        checkpoints.remove(connection, checkpoint.id, host.clock.now())
        for feature in host.features:
            feature.checkpoint_removed(connection, checkpoint)
    return gone


async def remove_files(host: Host, gone: Sequence[CheckpointRecord]) -> None:
    for checkpoint in gone:
        await asyncio.to_thread(host.checkpoints.remove, checkpoint.id)
    host.ready.review()
