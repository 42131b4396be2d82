"""Making and finding groups, and creating a sandbox in one."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from torpor.core import permissions, principal
from torpor.core.host import Host
from torpor.core.idempotency import Receipt
from torpor.core.ids import looks_like_id, new_id
from torpor.core.lifecycle import creating
from torpor.errors import ConflictError, InvalidError, NotFoundError
from torpor.features.groups.feature import Groups
from torpor.records import groups
from torpor.records.groups import GroupRecord, table
from torpor.records.member import Member, is_alias
from torpor.records.sandboxes import SandboxRecord


@dataclasses.dataclass(frozen=True)
class Roster:
    """A group and its members at one moment."""

    group: GroupRecord
    members: list[SandboxRecord]


def rosters(connection: sa.Connection, found: Sequence[GroupRecord]) -> list[Roster]:
    by_id = {group.id: Roster(group, []) for group in found}
    for member in groups.members(connection, *by_id):
        by_id[member.group_id or ""].members.append(member)
    return list(by_id.values())


def roster(connection: sa.Connection, group_id: str) -> Roster:
    return rosters(connection, groups.where(connection, table.c.id == group_id))[0]


def new_group(
    host: Host, project_id: str, name: str | None, labels: Mapping[str, str], source_id: str | None = None
) -> GroupRecord:
    return GroupRecord(
        new_id("gr"), project_id, host.clock.now(), name, dict(labels), source_id, principal.agent_id()
    )


def insert(host: Host, connection: sa.Connection, group: GroupRecord) -> None:
    try:
        groups.insert(connection, group)
    except sa.exc.IntegrityError:
        message = f"there is a group named {group.name!r} already; choose another name, or terminate that one"
        raise ConflictError(message, code="name_taken") from None
    data = {"group": group.id, "name": group.name, "source": group.source_id}
    host.events.add(connection, group.project_id, None, "group_created", data)


async def create(
    host: Host, project_id: str, name: str | None, labels: Mapping[str, str], receipt: Receipt[Roster]
) -> Roster:
    if name is not None and looks_like_id("gr", name):
        raise InvalidError(f"{name!r} has the form of a group's id; choose another", code="invalid_name")
    made = Roster(new_group(host, project_id, name, labels), [])

    def write(connection: sa.Connection) -> None:
        insert(host, connection, made.group)
        receipt(connection, made)

    await host.records.write(write)
    return made


async def find_any(host: Host, project_id: str, reference: str) -> Roster:
    """The project's group with this id or name, whatever the caller's ceiling."""
    this = table.c.project_id == project_id, (table.c.id == reference) | (table.c.name == reference)
    if reference.isascii() and reference.isprintable():
        for found in await host.records.read(lambda c: rosters(c, groups.where(c, *this))):
            return found
    message = f"there is no group {reference[:80]!r}; `torpor group ls` or Group.list() shows them"
    raise NotFoundError(message, code="group_not_found")


async def find(host: Host, project_id: str, reference: str) -> GroupRecord:
    """The project's group with this id or name, if the caller may use every member."""
    group = (await find_any(host, project_id, reference)).group
    await permissions.require_usable_group(host.records, group.id)
    return group


async def join(
    host: Host,
    reference: str,
    request: creating.CreateRequest,
    member: Member,
    receipt: Receipt[SandboxRecord],
) -> SandboxRecord:
    """Create a sandbox in a group, on the group's host. Without an alias, it is given one."""

    async def run() -> SandboxRecord:
        group = await find(host, request.project_id, reference)
        async with host.locks[f"group/{group.id}"]:
            others = await host.records.read(lambda connection: groups.members(connection, group.id))
            if others and host.slots.get(others[0].id) is None:
                async with host.slots.locked(others[0].id):  # in a fleet, this sends the call to their host
                    pass
            named = member.model_copy(update={"alias": member.alias or _free_alias(request.name, others)})
            joining = dataclasses.replace(request, group_id=group.id, member=named, stays=bool(others))
            record = await creating.create(host, joining, receipt)
        await host.use(Groups).told(group.id)
        return record

    return await host.tasks.shielded(run())


def _free_alias(name: str | None, others: Sequence[SandboxRecord]) -> str:
    if name is not None and is_alias(name):
        return name
    taken = {each for other in others for each in groups.member(other).names}
    return next(alias for number in itertools.count(1) if (alias := f"member-{number}") not in taken)
