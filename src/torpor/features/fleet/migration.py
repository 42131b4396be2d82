"""Changing a sandbox's owner: handing it over, taking it in, and reassigning those of a host that is gone."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import sqlalchemy as sa

from torpor import faults
from torpor.core.hooks import failure_logged
from torpor.core.host import Host, operation
from torpor.core.lifecycle import attaching, resting
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.lifecycle.resting import Rest
from torpor.core.moves import Move
from torpor.core.slots import Slot
from torpor.features.egress.feature import Egress
from torpor.features.fleet import placement
from torpor.features.fleet.placement import Needs
from torpor.features.groups import moves as group_moves
from torpor.features.groups import together
from torpor.features.groups.together import group_operation
from torpor.records import copies, hosts, sandboxes
from torpor.records.hosts import HostState, arrivals
from torpor.records.sandboxes import SandboxFields, SandboxRecord, State, Tier

if TYPE_CHECKING:
    from torpor.features.fleet.feature import Fleet

_BATCH = 50
_AT_ONCE = 8

log = logging.getLogger(__name__)


def _new_place(connection: sa.Connection, record: SandboxRecord, to: str) -> SandboxFields:
    if record.tier is Tier.DISK and to not in copies.holders(connection, record.checkpoint_id):
        return {"host": to, "tier": Tier.ARCHIVE}
    return {"host": to}


class Migration:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._host = fleet, fleet.host
        self._arriving: set[str] = set()
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def load(self, slot: Slot) -> None:
        """Read the record of a locked slot, which must be this host's.

        A sandbox that has just arrived is taken in.
        """
        host, this = self._host, arrivals.c.sandbox_id == slot.id
        record, origin = await host.records.read(
            lambda c: (sandboxes.get(c, slot.id), c.scalar(sa.select(arrivals.c.origin).where(this)))
        )
        if record is not None and record.host != host.name and record.state is not State.TERMINATED:
            if (call := placement.detour.get()) is not None:
                call.foreign = slot.id
            raise placement.moved(record.host, slot.id)
        if record is not None and origin is not None:
            for feature in host.features:
                await feature.arrived(record)
        slot.known, slot.foreign = record, False
        if origin is not None:
            self._clear_arrival(slot.id)
            slot.lost_with = origin
            try:
                await attaching.reconcile(host, slot)
            finally:
                slot.lost_with = None

    def _clear_arrival(self, sandbox_id: str) -> None:
        done = arrivals.delete().where(
            arrivals.c.sandbox_id == sandbox_id, arrivals.c.host == self._host.name
        )
        self._host.records.write_later(lambda connection: connection.execute(done).close())

    async def take_in(self, sandbox_id: str) -> SandboxRecord:
        return await _take_in(self._host, sandbox_id)

    async def take_in_all(self) -> None:
        """Take in every sandbox that has been assigned to this host, first those whose guests were lost."""
        box = sandboxes.table.c
        query = sa.select(box.id).join(arrivals, arrivals.c.sandbox_id == box.id)
        query = query.where(arrivals.c.host == self._host.name).order_by(box.instance_id.is_(None))
        for sandbox_id in await self._host.records.read(lambda c: c.scalars(query.limit(1000)).all()):
            if sandbox_id not in self._arriving:
                self._arriving.add(sandbox_id)
                self._host.tasks.spawn(self._take_in_turn(sandbox_id))

    async def _take_in_turn(self, sandbox_id: str) -> None:
        try:
            async with self._turns:
                await self.take_in(sandbox_id)
        finally:
            self._arriving.discard(sandbox_id)

    async def hand_over(self, sandbox_id: str, to: str, *, wake: bool = False) -> list[str]:
        """Migrate a sandbox to another host, with all of its group. Returns the ids of those that moved.

        A running one arrives asleep; with `wake`, it runs before this returns. A member always does.
        """
        if slot := self._host.slots.get(sandbox_id):
            await attaching.replayed(slot)
        record = await self._host.records.read(lambda connection: sandboxes.get(connection, sandbox_id))
        if record and record.group_id:
            moved = await _hand_over_group(self._host, record.group_id, to)
        else:
            moved = await _hand_over(self._host, sandbox_id, to, wake)
        await asyncio.gather(*(self._fleet.link.nudge(to, each) for each in moved))
        return moved

    async def expire_lapsed(self) -> None:
        lease, name = self._fleet.lease, self._host.name

        def write(connection: sa.Connection) -> list[str]:
            others = hosts.table.c.name != name, hosts.lapsed(lease.seconds)
            return hosts.end(connection, HostState.LOST, *others) if lease.may_judge else []

        for lost in await self._host.records.write(write):
            log.warning("host %s has not renewed its lease, and is given up", lost)
            faults.point("host-given-up")
            await self.reassign()

    async def reassign(self) -> None:
        """Give the sandboxes of gone hosts to the others. Any number of hosts may do this at once."""
        spent: Counter[str] = Counter()

        def write(connection: sa.Connection) -> Counter[str]:
            return self._reassign_some(connection, spent.copy())

        while given := await self._host.records.write(write):
            spent |= given
            await asyncio.gather(*(self._fleet.link.nudge(name) for name in given))

    def _reassign_some(self, connection: sa.Connection, spent: Counter[str]) -> Counter[str]:
        # Locked, so that a host which comes back either keeps a sandbox or sees that it has gone.
        gone = connection.scalar(hosts.stranded().limit(1).with_for_update(of=hosts.table))
        taking = hosts.where(connection, hosts.TAKING) if gone else []
        if not taking:
            return Counter()
        theirs = sandboxes.table.c.host == gone, hosts.UNENDED
        ran = sandboxes.where(connection, *theirs, sandboxes.table.c.instance_id.is_not(None), limit=_BATCH)
        batch = ran or sandboxes.where(connection, *theirs, limit=_BATCH)
        for first in {each.group_id or each.id: each for each in batch}.values():
            needs = Needs.to_run_all(connection, moving := placement.companions(connection, first))
            # One that fits nowhere still needs an owner, to answer for it. It moves on when it can run.
            target = needs.best(taking, spent) or dataclasses.replace(needs, memory=0).best(taking, spent)
            to = (target or taking[0]).name
            spent[to] += needs.memory if first.spec.recover and first.instance_id else 1 << 20
            for record in moving:
                after = sandboxes.update(connection, record, **_new_place(connection, record, to))
                hosts.add_arrival(connection, after, record.host)
                data = {"from": record.host, "to": to, "why": "its host is gone"}
                self._host.events.add(connection, record.project_id, record.id, "moved", data)
        return spent


@operation
async def _take_in(host: Host, sandbox_id: str) -> SandboxRecord:
    async with host.slots.locked(sandbox_id) as slot:
        return slot.record


def _rest_to_move(record: SandboxRecord, wake: bool) -> Rest:
    runs = record.state is State.RUNNING
    state = State.SLEEPING if runs else record.state
    return Rest(
        state,
        Tier.DISK,
        wake_at=record.wake_at,
        for_job=record.wakes_for_job,
        migrating=runs and wake,
        data={"why": "move"},
    )


@operation
async def _hand_over(host: Host, sandbox_id: str, to: str, wake: bool) -> list[str]:
    async with attaching.locked_for(host, sandbox_id, Move.UPDATE) as slot:
        if slot.guest is not None:
            await resting.rest(host, slot, **vars(_rest_to_move(slot.record, wake)))
        return await _depart(host, [slot], to)


@group_operation
async def _hand_over_group(host: Host, group_id: str, to: str) -> list[str]:
    async with together.locked(host, group_id) as slots:
        ways = {slot: _rest_to_move(slot.record, wake=True) for slot in slots if slot.guest}
        await group_moves.rest(host, ways, lambda _: None)
        return await _depart(host, slots, to) if slots else []


async def _depart(host: Host, slots: Sequence[Slot], to: str) -> list[str]:
    """Give locked sandboxes that have no guests to another host, in one transaction."""

    def announce(connection: sa.Connection) -> None:
        for slot in slots:
            hosts.add_arrival(connection, dataclasses.replace(slot.record, host=to), host.name)

    faults.point("move-saved")
    places = await host.records.read(lambda c: {slot: _new_place(c, slot.record, to) for slot in slots})
    changes = [Change(slot, "moved", {"from": host.name, "to": to}, **places[slot]) for slot in slots]
    await commit(host, *changes, first=announce)
    for slot in slots:
        slot.foreign = True
        if egress_state := host.use(Egress).sandboxes.get(slot.id):
            egress_state.outbound.cut_all(f"the sandbox has moved to host {to}")
        for feature in host.features:
            with failure_logged(feature):
                feature.departed(slot.record)
        await attaching.detach(host, slot, placement.moved(to, slot.id))
    faults.point("move-recorded")
    return [slot.id for slot in slots]
