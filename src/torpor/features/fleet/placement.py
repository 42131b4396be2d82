"""Choosing the host for a guest: by volumes, runtime, processor and free memory.

A call is served where it lands until it needs something elsewhere. It then fails as `sandbox_moved`,
having noted in its `Detour` which host should have it, and the daemon makes the same call there.
"""

from __future__ import annotations

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

import sqlalchemy as sa

from torpor.errors import ConflictError, UnavailableError
from torpor.features.limits.admission import needed
from torpor.features.limits.feature import Limits
from torpor.features.volumes.store import Use, check_uses
from torpor.records import checkpoints, copies, groups, hosts, sandboxes, volumes
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.hosts import HostRecord, HostState
from torpor.records.sandboxes import SandboxRecord
from torpor.records.spec import MOUNTS_HOST, Spec

if TYPE_CHECKING:
    from torpor.features.fleet.feature import Fleet

_CLOSE_ENOUGH = 0.75  # a host with this share of the roomiest one's free memory keeps a new sandbox
_CANDIDATES = 64


@dataclasses.dataclass
class Detour:
    """The state of one call that may have to be repeated on another host."""

    tried: list[str] = dataclasses.field(default_factory=list)  # the hosts that had no room for this call
    placed: bool = False  # a host has compared all, so the next need not
    lent: str | None = None  # the checkpoint to fork from, when the source stays on its own host
    to: str | None = None
    ready: asyncio.Task[object] | None = None  # the call goes on once this is done
    foreign: str | None = None  # a sandbox of `to`'s that the call needs
    forwarded: bool = False  # it was made on another host


detour: ContextVar[Detour | None] = ContextVar("detour", default=None)


def moved(to: str, sandbox_id: str | None = None) -> UnavailableError:
    if (call := detour.get()) is not None:
        call.to = to
    return UnavailableError(
        f"host {to} has it now; repeat the call", code="sandbox_moved", sandbox_id=sandbox_id
    )


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a guest needs of the host that runs it."""

    runtime: str
    memory: int
    cpu: frozenset[str]
    holders: set[str]  # the hosts that have its checkpoint
    volume_host: str | None  # the host of its volumes and mounts
    other_runtimes: frozenset[str] = frozenset()  # of the rest of its group

    @classmethod
    def of(
        cls, connection: sa.Connection, project_id: str, spec: Spec, checkpoint: CheckpointRecord | None
    ) -> Needs:
        found = (volumes.named(connection, project_id, Use.parse(use).name) for use in spec.volumes.values())
        places = {volume.host for volume in found if volume}
        if spec.mounts:
            places.add(spec.extra[MOUNTS_HOST])
        if len(places) > 1:
            message = f"its folders are on different hosts ({', '.join(sorted(places))}); use those of one"
            raise ConflictError(message, code="volume_unavailable")
        cpu, holders = None, set()
        if checkpoint is not None:
            cpu = connection.scalar(
                sa.select(copies.needs.c.cpu).where(copies.needs.c.checkpoint_id == checkpoint.id)
            )
            holders = copies.holders(connection, checkpoint.id)
        return cls(
            spec.runtime, needed(spec, checkpoint), frozenset(cpu or ()), holders, min(places, default=None)
        )

    @classmethod
    def to_run(cls, connection: sa.Connection, record: SandboxRecord) -> Needs:
        head = checkpoints.get(connection, record.checkpoint_id) if record.checkpoint_id else None
        return cls.of(connection, record.project_id, record.spec, head)

    @classmethod
    def to_run_all(cls, connection: sa.Connection, records: Sequence[SandboxRecord]) -> Needs:
        """What sandboxes need that move together."""
        each = [cls.to_run(connection, record) for record in records]
        return cls(
            each[0].runtime,
            sum(needs.memory for needs in each),
            frozenset().union(*(needs.cpu for needs in each)),
            set.intersection(*(needs.holders for needs in each)),
            next((needs.volume_host for needs in each if needs.volume_host), None),
            frozenset(needs.runtime for needs in each),
        )

    def suits(self, host: HostRecord) -> bool:
        return (
            self.volume_host in (None, host.name)
            and {self.runtime, *self.other_runtimes} <= {*host.runtimes}
            and self.cpu <= {*host.cpu}
        )

    def best(self, among: list[HostRecord], spent: Counter[str]) -> HostRecord | None:
        """The best host for the guest.

        `spent` is memory that was assigned since the hosts last reported theirs.
        """
        fit = [
            each for each in among if self.suits(each) and each.free_bytes - spent[each.name] >= self.memory
        ]
        return max(
            fit,
            key=lambda each: (each.name in self.holders, each.free_bytes - spent[each.name]),
            default=None,
        )


def companions(connection: sa.Connection, record: SandboxRecord) -> list[SandboxRecord]:
    """The sandboxes that live on one host with this one, and itself: all of its group."""
    return (groups.members(connection, record.group_id) if record.group_id else []) or [record]


def candidates(connection: sa.Connection, needs: Needs, without: list[str]) -> list[HostRecord]:
    taking = hosts.TAKING, hosts.table.c.name.not_in(without)
    found = hosts.where(connection, *taking, limit=_CANDIDATES)
    if len(found) < _CANDIDATES:
        return found
    if not any(map(needs.suits, found)):
        return hosts.where(connection, *taking)
    return found + hosts.where(connection, *taking, hosts.table.c.name.in_(needs.holders))


class Placement:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._host = fleet, fleet.host

    def free_bytes(self) -> int:
        """The memory that new guests could have, counting what resting guests and the pool would give up."""
        room = self._host.use(Limits).admission
        resting = sum(slot.guest.instance.usage().memory_bytes for slot in room.resting() if slot.guest)
        return max(0, room.free() + resting + self._host.pool.status().memory_bytes)

    async def _survey(
        self,
        project_id: str,
        spec: Spec,
        checkpoint: CheckpointRecord | None,
        *,
        compare: bool,
        count: int = 1,
    ) -> tuple[Needs, bool, HostRecord | None]:
        """What the guests need, whether this host has that, and the best of the others if it matters."""
        call, own = detour.get() or Detour(), self._fleet.own
        taking, free = self._fleet.lease.state is not HostState.DRAINING, self.free_bytes()

        def look(connection: sa.Connection) -> tuple[Needs, bool, HostRecord | None]:
            needs = Needs.of(connection, project_id, spec, checkpoint)
            needs = dataclasses.replace(needs, memory=count * needs.memory)
            fits = taking and needs.suits(own) and free >= needs.memory
            if fits and not compare:
                return needs, fits, None
            return needs, fits, needs.best(candidates(connection, needs, [own.name, *call.tried]), Counter())

        return await self._host.records.read(look)

    async def new(self, project_id: str, spec: Spec, checkpoint: CheckpointRecord | None) -> None:
        """Return if this host should create the sandbox. Otherwise raise, to send the call elsewhere."""
        call = detour.get()
        check_uses(spec.volumes)
        if checkpoint is None or spec.mounts is not checkpoint.spec.mounts:  # new ones are this host's
            spec = spec.changed(extra=spec.extra | {MOUNTS_HOST: self._host.name})
        needs, fits, other = await self._survey(
            project_id, spec, checkpoint, compare=not (call and call.placed)
        )
        if call is not None and other is not None:
            has, other_has = (name in needs.holders for name in (self._host.name, other.name))
            roomier = self.free_bytes() < _CLOSE_ENOUGH * other.free_bytes
            if not fits or (other_has and not has) or (roomier and other_has == has):
                call.tried += [] if fits else [self._host.name]
                call.placed = True
                raise moved(other.name)
        if not fits:
            self._refuse(needs, new=True)

    async def before_start(
        self, record: SandboxRecord, checkpoint: CheckpointRecord | None, count: int
    ) -> None:
        """Send a fork, or a sandbox with no guest here, to another host if it does not fit on this one."""
        slot, call = self._host.slots.get(record.id), detour.get()
        if record.source_id is None if slot is None else slot.record.instance_id is not None:
            return
        needs, fits, other = await self._survey(
            record.project_id, record.spec, checkpoint, compare=False, count=max(1, count)
        )
        if fits:
            return
        if record.group_id is not None:  # a group's forks stay on its host, and a member moves with all
            other = (
                await self._host.records.read(lambda c: self._for_group(c, record, call)) if slot else None
            )
        if other is None or (slot is None and call is None):
            return self._refuse(needs, new=slot is None)
        # The caller holds the sandbox's lock, so the move follows the caller's failure.
        ready = (
            self._host.tasks.spawn(self._fleet.migration.hand_over(record.id, other.name)) if slot else None
        )
        if call is not None:
            call.tried.append(self._host.name)
            call.ready, call.lent = ready, checkpoint.id if checkpoint and slot is None else None
        raise moved(other.name, slot.id if slot else record.source_id)

    def _for_group(
        self, connection: sa.Connection, member: SandboxRecord, call: Detour | None
    ) -> HostRecord | None:
        needs = Needs.to_run_all(connection, companions(connection, member))
        return needs.best(
            candidates(connection, needs, [self._host.name, *(call or Detour()).tried]), Counter()
        )

    def _refuse(self, needs: Needs, *, new: bool) -> None:
        """Refuse a guest that no other host can take.

        If this one lacks only memory, its own admission decides.
        """
        if needs.volume_host not in (None, self._host.name):
            message = f"its volume or mount is on host {needs.volume_host}, which is down, draining or full"
            raise UnavailableError(message, code="no_capacity")
        if not needs.suits(self._fleet.own):
            message = f"no host with room has the runtime {needs.runtime} and a fitting CPU; try later"
            raise UnavailableError(message, code="no_capacity")
        if self._fleet.leaving or (new and self._fleet.lease.state is HostState.DRAINING):
            raise UnavailableError("every host is full or draining; try again later", code="no_capacity")

    async def lent(self, source_id: str) -> tuple[SandboxRecord, str] | None:
        """The source and the checkpoint of a fork that its own host had no room for."""
        if (call := detour.get()) is None or call.lent is None:
            return None
        source = await self._host.records.read(lambda connection: sandboxes.get(connection, source_id))
        return (source, call.lent) if source else None
