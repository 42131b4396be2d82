"""Tells each member of a group about the others, and keeps the rules of membership."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.lifecycle import updating
from torpor.core.slots import Slot
from torpor.errors import ConflictError, InvalidError, LimitError, UnavailableError
from torpor.features.egress.feature import Egress
from torpor.features.groups.relay import MemberNames, Relay
from torpor.records import groups
from torpor.records.sandboxes import WITH_MEMORY, SandboxRecord, State
from torpor.records.spec import Spec

MAX_MEMBERS = 32
_TELLING_SECONDS = 5


class Groups(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._planned: dict[str, Sequence[SandboxRecord]] = {}  # by sandbox, its group after a move
        self._changed: set[str] = set()  # groups whose members are about to be told
        self._telling: dict[str, asyncio.Task[None]] = {}

    async def start(self) -> None:
        relay = Relay(self.host)
        self.host.guest_methods |= {"group.send": relay.send, "group.wake": relay.wake}

    @contextlib.contextmanager
    def planning(self, members: Sequence[SandboxRecord]) -> Iterator[None]:
        """Have these members' guests start with these records of one another, which are not committed yet."""
        self._planned |= {each.id: members for each in members}
        try:
            yield
        finally:
            for each in members:
                del self._planned[each.id]

    async def told(self, group_id: str) -> None:
        """Wait until the running members know of the latest change. A busy one hears of it later."""
        if task := self._telling.get(group_id):
            await asyncio.wait([task], timeout=_TELLING_SECONDS)

    async def admit(self, record: SandboxRecord, origin: Spec | None) -> Spec:
        if record.group_id:
            await self.host.records.read(lambda connection: _check_joining(connection, record))
        return record.spec

    def created(self, connection: sa.Connection, record: SandboxRecord) -> None:
        if record.group_id:
            _check_joining(connection, record, lock=True)

    async def amend(self, record: SandboxRecord, former: Spec) -> Spec:
        if record.group_id:
            _refuse_recovery(record)
        return record.spec

    async def configure(self, record: SandboxRecord, config: dict[str, Any]) -> None:
        if (group_id := record.group_id) is None:
            return
        members = self._planned.get(record.id) or await self.host.records.read_inline(
            lambda connection: groups.members(connection, group_id)
        )
        others = [each for each in members if each.id != record.id]
        config["group"] = {
            "ports": groups.member(record).ports,
            "life": groups.life(record),
            "lives": {groups.member(each).names[0]: life for each in others if (life := _life(each))},
            "names": {name: m.names[0] for m in map(groups.member, others) for name in m.names},
        }
        names = [name for each in (record, *others) for name in groups.member(each).names]
        for variable in ("NO_PROXY", "no_proxy"):
            config["env"][variable] = ",".join([config["env"][variable], *names])

    async def after_handshake(self, record: SandboxRecord, guest: Guest) -> None:
        """Refuse a new member whose checkpoint holds a guest agent that knows no groups."""
        if record.group_id and record.checkpoint_id and not record.source_id and record.epoch == 1:
            await guest.call("knows.groups")

    def attached(self, slot: Slot, guest: Guest) -> None:
        egress = self.host.use(Egress).sandboxes.get(slot.id)
        if slot.record.group_id and egress and egress.gateway:
            egress.gateway.members = MemberNames(self.host, slot.record, guest)

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if (group_id := after.group_id) is None or group_id in self._changed:
            return
        if before is None or _life(before) != _life(after) or after.state is State.TERMINATED:
            self._changed.add(group_id)
            self._telling[group_id] = self.host.tasks.spawn(self._tell(group_id))

    async def _tell(self, group_id: str) -> None:
        self._changed.discard(group_id)
        here = [slot.id for slot in self.host.slots.known() if slot.record.group_id == group_id]
        try:
            # One that fails has died or moved, and is told when it next runs.
            await asyncio.gather(
                *(updating.reconfigure(self.host, each) for each in here), return_exceptions=True
            )
        finally:
            if self._telling.get(group_id) is asyncio.current_task():
                del self._telling[group_id]


def _life(record: SandboxRecord) -> str | None:
    return groups.life(record) if record.state in WITH_MEMORY else None


def terminated(group_id: str) -> ConflictError:
    return ConflictError(f"group {group_id} has been terminated; create a new one", code="group_terminated")


def _refuse_recovery(record: SandboxRecord) -> None:
    if record.spec.recover:
        raise InvalidError(
            "a member of a group cannot have recover=True, since its traffic with the others is not recorded",
            code="recover_in_group",
        )


def _check_joining(connection: sa.Connection, record: SandboxRecord, *, lock: bool = False) -> None:
    _refuse_recovery(record)
    if (group := groups.get(connection, record.group_id or "", lock=lock)) is None:
        return  # it is a fork, which is being made with its members
    if group.terminated_at is not None:
        raise terminated(group.id)
    others = [each for each in groups.members(connection, group.id) if each.id != record.id]
    if len(others) >= MAX_MEMBERS:
        message = f"group {group.id} has {MAX_MEMBERS} members, which is the limit; terminate one first"
        raise LimitError(message, code="too_many_members")
    for other in others:
        if taken := set(groups.member(record).names) & set(groups.member(other).names):
            message = f"the alias {min(taken)!r} belongs to sandbox {other.id} in group {group.id}"
            raise ConflictError(f"{message}; choose another", code="alias_taken", sandbox_id=other.id)
        if lock and other.host != record.host:
            raise UnavailableError(f"its group is on host {other.host}; try again", code="sandbox_moved")
