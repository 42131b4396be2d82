"""A group's checkpoints, each of which names one checkpoint of every member, and rolling back to one."""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
from collections.abc import Mapping

import sqlalchemy as sa

from torpor.core import principal
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.idempotency import Receipt
from torpor.core.ids import looks_like_id, new_id
from torpor.core.lifecycle import attaching, branching, history, launching, resting, saving
from torpor.core.lifecycle.commits import Change
from torpor.core.moves import Move
from torpor.core.slots import Slot
from torpor.errors import ConflictError, InvalidError, NotFoundError, TorporError
from torpor.features.groups import moves, together
from torpor.features.groups.feature import Groups
from torpor.features.groups.membership import Roster
from torpor.features.groups.together import group_operation
from torpor.records import groups
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.groups import GroupCheckpointRecord, GroupRecord, SavedMember, checkpoint_table
from torpor.records.sandboxes import WITH_MEMORY, SandboxRecord, State


async def of(host: Host, group_id: str) -> list[GroupCheckpointRecord]:
    return await host.records.read(lambda connection: groups.checkpoints(connection, group_id))


async def find(host: Host, group_id: str, reference: str) -> GroupCheckpointRecord:
    for each in await of(host, group_id):
        if reference in (each.id, each.name):
            return each
    message = f"group {group_id} has no checkpoint {reference[:80]!r}; `torpor group show` lists its own"
    raise NotFoundError(message, code="checkpoint_not_found")


def _record(
    host: Host, group: GroupRecord, kind: CheckpointKind, name: str | None, points: Mapping[Slot, str]
) -> GroupCheckpointRecord:
    """Make it before the commit, while the members' records are those of the moment."""
    members = {
        groups.member(slot.record).alias: SavedMember(
            sandbox_id=slot.id,
            checkpoint_id=checkpoint_id,
            life=groups.life(slot.record) if slot.record.state in WITH_MEMORY else None,
        )
        for slot, checkpoint_id in points.items()
    }
    return GroupCheckpointRecord(
        new_id("gc"), group.project_id, group.id, name, kind, members, principal.agent_id(), host.clock.now()
    )


@group_operation
async def checkpoint(
    host: Host, group: GroupRecord, *, name: str | None, receipt: Receipt[GroupCheckpointRecord]
) -> GroupCheckpointRecord:
    if name is not None and looks_like_id("gc", name):
        raise InvalidError(f"{name!r} has the form of a checkpoint's id; choose another", code="invalid_name")

    async def save(slot: Slot) -> CheckpointRecord:
        new = await stack.enter_async_context(saving.draft(host, slot.record, CheckpointKind.MANUAL))
        if slot.guest is None or slot.record.saved:
            return await saving.capture(host, slot, new)
        return await saving.save_memory(host, slot, slot.guest, new, lambda: let_go(slot))

    def change(slot: Slot, point: CheckpointRecord) -> Change:
        head = point.id if slot.record.state is State.RUNNING else slot.record.checkpoint_id
        data = {"checkpoint": point.id, "name": None, "memory": point.memory, "group": group.id}
        return Change(slot, "checkpointed", data, adds=[point], checkpoint_id=head)

    def write(connection: sa.Connection) -> None:
        groups.insert(connection, made)
        receipt(connection, made)

    async with (
        together.locked(host, group.id, Move.CHECKPOINT) as slots,
        contextlib.AsyncExitStack() as stack,
    ):
        if name is not None and any(each.name == name for each in await of(host, group.id)):
            message = f"group {group.id} has a checkpoint named {name!r}; delete it, or choose another name"
            raise ConflictError(message, code="name_taken")
        await together.for_each(slots, lambda slot: resting.ensure_saved(host, slot))
        async with together.frozen(host, slots) as let_go:
            points = dict(zip(slots, await together.for_each(slots, save), strict=True))
        made = _record(host, group, CheckpointKind.MANUAL, name, {s: p.id for s, p in points.items()})
        await together.commit_all(host, [change(*each) for each in points.items()], write)
    return made


@group_operation
async def delete(
    host: Host, group: GroupRecord, reference: str, *, receipt: Receipt[GroupCheckpointRecord]
) -> GroupCheckpointRecord:
    """Delete a group's checkpoint, and then those of the members that it names."""

    def write(connection: sa.Connection) -> None:
        connection.execute(checkpoint_table.delete().where(checkpoint_table.c.id == found.id))
        receipt(connection, found)

    async with together.locked(host, group.id):
        found = await find(host, group.id, reference)
        principal.require_agent_made(found.agent_id, f"checkpoint {found.id}", "delete")
        await host.records.write(write)
        needed = {m.checkpoint_id for each in await of(host, group.id) for m in each.members.values()}
    for checkpoint_id in {each.checkpoint_id for each in found.members.values()} - needed:
        with contextlib.suppress(TorporError):  # it is gone already, or holds a member's present state
            await history.delete(host, group.project_id, checkpoint_id)
    return found


@group_operation
async def rollback(host: Host, group: GroupRecord, reference: str, *, receipt: Receipt[Roster]) -> Roster:
    """Run every member on from a checkpoint. The present moment becomes a checkpoint of the kind `undo`."""
    async with together.locked(host, group.id, Move.ROLLBACK) as slots, contextlib.AsyncExitStack() as stack:
        await _Rollback(host, group, stack).run(slots, await find(host, group.id, reference), receipt)
    await host.use(Groups).told(group.id)
    return await moves.answer(host, group.id)


class _Rollback:
    """One rollback of locked members. One that has joined since goes on, without its connections."""

    def __init__(self, host: Host, group: GroupRecord, stack: contextlib.AsyncExitStack) -> None:
        self._host, self._group, self._stack = host, group, stack
        self._targets: dict[Slot, CheckpointRecord] = {}
        self._planned: dict[Slot, SandboxRecord] = {}
        self._guests: dict[Slot, Guest] = {}
        self._undo: dict[Slot, str] = {}
        self._added: dict[Slot, CheckpointRecord] = {}

    async def run(self, slots: list[Slot], point: GroupCheckpointRecord, receipt: Receipt[Roster]) -> None:
        host, saved = self._host, {each.sandbox_id: each for each in point.members.values()}
        for alias, each in point.members.items():
            if not any(slot.id == each.sandbox_id for slot in slots):
                message = f"checkpoint {point.id} has the member {alias}, which has been terminated since"
                raise ConflictError(message, code="member_terminated", sandbox_id=each.sandbox_id)
        await together.for_each(slots, lambda slot: self._plan(slot, saved.get(slot.id)))

        def write(connection: sa.Connection) -> None:
            groups.insert(connection, undo)
            moves.answering(receipt, self._group.id)(connection)

        def keep(connection: sa.Connection) -> None:
            for checkpoint_id in self._undo.values():
                branching.keep(connection, checkpoint_id, CheckpointKind.UNDO)

        async with together.frozen(host, slots):
            await together.for_each(slots, self._save)
            with host.use(Groups).planning(list(self._planned.values())):
                async with moves.killed_on_failure(self._guests):
                    await together.for_each(list(self._targets), self._start)
            undo = _record(host, self._group, CheckpointKind.UNDO, None, self._undo)
            async with attaching.committing(*self._guests.values()):
                await together.commit_all(host, list(map(self._change, slots)), write, first=keep)
            for slot, target in self._targets.items():
                await attaching.detach(host, slot, branching.processes_lost(target))
            for slot, guest in self._guests.items():
                attaching.attach(host, slot, guest)

    async def _plan(self, slot: Slot, saved: SavedMember | None) -> None:
        host, record = self._host, slot.record
        if saved is not None:
            for feature in host.features:
                feature.replacing(record)
            found = await history.find_own(host, record, saved.checkpoint_id)
            self._targets[slot] = await self._stack.enter_async_context(launching.pinned(host, found.id))
            self._stack.enter_context(host.ready.using(found.id, linger=True))
            build = await host.builds.to_restore(record.spec, found)
            record = dataclasses.replace(record, build=build, generation=record.generation + 1)
        life = (saved and saved.life) or secrets.token_hex(12)
        member = groups.member(record).model_copy(update={"kept_life": (record.generation, life)})
        self._planned[slot] = dataclasses.replace(record, member=member)

    async def _save(self, slot: Slot) -> None:
        """Keep a member's present state, so that the rollback can be undone."""
        host, record = self._host, slot.record
        if record.state is State.FAILED:
            if newest := record.autosave_id or record.checkpoint_id:
                self._undo[slot] = newest
        elif record.saved:
            self._undo[slot] = record.checkpoint_id or ""
        else:
            new = await self._stack.enter_async_context(saving.draft(host, record, CheckpointKind.UNDO))
            self._added[slot], self._undo[slot] = await saving.capture(host, slot, new), new.id

    async def _start(self, slot: Slot) -> None:
        self._guests[slot] = await launching.start_guest(self._host, self._planned[slot], self._targets[slot])

    def _change(self, slot: Slot) -> Change:
        planned, adds = self._planned[slot], [self._added[slot]] if slot in self._added else []
        if (guest := self._guests.get(slot)) is None:
            return Change(slot, None, adds=adds, member=groups.member(planned))
        values = attaching.running(guest)
        values |= {"build": planned.build, "generation": planned.generation, "member": groups.member(planned)}
        values["checkpoint_id"] = self._targets[slot].id
        data = {"checkpoint": self._targets[slot].id, "undo": self._undo.get(slot), "group": self._group.id}
        return Change(slot, "rolled_back", data, adds=adds, guest=guest, **values)
