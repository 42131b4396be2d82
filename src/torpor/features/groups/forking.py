"""Forking a group: every member's forks start from one moment, and all are recorded in one transaction."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import Mapping

import sqlalchemy as sa

from torpor import faults
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.lifecycle import branching, creating, launching, readying, resting, saving
from torpor.core.lifecycle.commits import Change
from torpor.core.moves import Move
from torpor.core.slots import Slot
from torpor.errors import LimitError
from torpor.features.groups import membership, together
from torpor.features.groups.feature import Groups
from torpor.features.groups.membership import Roster
from torpor.features.groups.together import group_operation
from torpor.records import groups
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.groups import GroupRecord
from torpor.records.sandboxes import SandboxRecord

MAX_SANDBOXES = 256  # that one call makes

_Started = list[tuple[SandboxRecord, Guest]]


@group_operation
async def fork(
    host: Host,
    group: GroupRecord,
    *,
    count: int,
    labels: Mapping[str, str],
    ttl: float | None,
    receipt: Receipt[list[Roster]],
) -> list[Roster]:
    """Make `count` copies of a group, all or none. They and their members also get `labels`."""
    copies = [
        membership.new_group(host, group.project_id, None, {**group.labels, **labels}, group.id)
        for _ in range(count)
    ]
    async with contextlib.AsyncExitStack() as pins:
        forking = _Fork(host, copies, labels, pins)
        try:
            async with together.locked(host, group.id, Move.FORK) as slots:
                await forking.begin(slots)
            started = await forking.started(slots)
        except BaseException:
            await forking.abandon()
            raise
        faults.point("group-forked")

        def write(connection: sa.Connection) -> None:
            for copy in copies:
                membership.insert(host, connection, copy)
            forking.note_in_sources(connection)
            receipt(connection, membership.rosters(connection, copies))

        if started:
            await creating.register(host, started, ttl, no_receipt, write)
        else:
            await host.records.write(write)
    await host.ready.settle(*(point.id for point in forking.points.values()))
    return await host.records.read(lambda connection: membership.rosters(connection, copies))


class _Fork:
    def __init__(
        self,
        host: Host,
        copies: list[GroupRecord],
        labels: Mapping[str, str],
        pins: contextlib.AsyncExitStack,
    ) -> None:
        self._host, self._copies, self._labels, self._pins = host, copies, labels, pins
        self.points: dict[Slot, CheckpointRecord] = {}
        self._planned: dict[Slot, list[SandboxRecord]] = {}  # one for each copy
        self._starting: dict[Slot, asyncio.Future[_Started]] = {}
        self._turns = asyncio.Semaphore(2)

    async def begin(self, slots: list[Slot]) -> None:
        """Save the locked members. Each one's forks start while its checkpoint is being stored."""
        host = self._host
        if (total := len(slots) * len(self._copies)) > MAX_SANDBOXES:
            message = f"that would make {total} sandboxes, and one fork makes at most {MAX_SANDBOXES}"
            raise LimitError(message, code="too_many_members")

        async def save(slot: Slot) -> Change | None:
            def written() -> None:
                let_go(slot)
                self._starting[slot] = asyncio.ensure_future(self._start(slot))

            if slot.guest is None or slot.record.saved:
                written()
                return None
            made = await saving.save_memory(host, slot, slot.guest, self.points[slot], written)
            return Change(slot, None, adds=[made], checkpoint_id=made.id)

        async with contextlib.AsyncExitStack() as drafts:
            await together.for_each(slots, lambda slot: self._plan(slot, drafts))
            for members in zip(*self._planned.values(), strict=True):
                self._pins.enter_context(host.use(Groups).planning(members))
            try:
                async with together.frozen(host, slots) as let_go:
                    changes = list(filter(None, await together.for_each(slots, save)))
                await together.commit_all(host, changes, lambda _: None)
            except Exception:
                await self.abandon()  # before the drafts that they restore are removed
                raise
            for change in changes:
                await self._pins.enter_async_context(launching.pinned(host, self.points[change.slot].id))

    async def _plan(self, slot: Slot, drafts: contextlib.AsyncExitStack) -> None:
        host, pins = self._host, self._pins
        await resting.ensure_saved(host, slot)
        source = slot.record
        if is_saved := slot.guest is None or source.saved:
            point = await pins.enter_async_context(launching.pinned(host, source.checkpoint_id or ""))
        else:
            point = await drafts.enter_async_context(saving.draft(host, source, CheckpointKind.AUTO))
        pins.enter_context(host.ready.using(point.id))
        if is_saved:
            await readying.make_ready(host, point)
        member = groups.member(source).model_copy(update={"kept_life": (1, groups.life(source))})
        request = creating.CreateRequest(
            source.project_id, labels={**source.labels, **self._labels}, member=member
        )
        origin, self.points[slot] = dataclasses.replace(point, spec=source.spec), point
        self._planned[slot] = [
            await creating.new_record(
                host,
                dataclasses.replace(request, group_id=copy.id),
                source.spec,
                point.build,
                origin,
                slot.id,
            )
            for copy in self._copies
        ]

    async def _start(self, slot: Slot) -> _Started:
        async with self._turns:
            return await creating.start_many(self._host, self._planned[slot], self.points[slot])

    async def started(self, slots: list[Slot]) -> _Started:
        return [
            each for forks in await together.for_each(slots, self._starting.__getitem__) for each in forks
        ]

    async def abandon(self) -> None:
        """Kill every guest that has been started."""
        starting, self._starting = self._starting, {}
        for forks in await asyncio.gather(*starting.values(), return_exceptions=True):
            if not isinstance(forks, BaseException):
                await asyncio.gather(*(guest.kill() for _, guest in forks))

    def note_in_sources(self, connection: sa.Connection) -> None:
        for slot, point in self.points.items():
            branching.keep(connection, point.id, CheckpointKind.FORK)
            data = {"checkpoint": point.id, "forks": [each.id for each in self._planned[slot]]}
            self._host.events.add(connection, point.project_id, slot.id, "forked", data)
