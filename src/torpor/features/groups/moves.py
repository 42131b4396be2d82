"""Pausing, resuming and terminating a whole group. Each is one commit, so it happens to all or to none."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from torpor.core import moves, principal
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.idempotency import Receipt
from torpor.core.lifecycle import attaching, ending, launching, resting, saving
from torpor.core.lifecycle.commits import Change
from torpor.core.lifecycle.resting import Rest
from torpor.core.moves import Move
from torpor.core.slots import Slot
from torpor.errors import UnavailableError
from torpor.features.groups import together
from torpor.features.groups.membership import Roster, roster
from torpor.features.groups.together import group_operation
from torpor.records import groups
from torpor.records.database import freeing_space
from torpor.records.groups import GroupRecord
from torpor.records.sandboxes import RESTING, WITH_MEMORY, State, Tier


def answering(receipt: Receipt[Roster], group_id: str) -> Callable[[sa.Connection], None]:
    return lambda connection: receipt(connection, roster(connection, group_id))


async def answer(host: Host, group_id: str) -> Roster:
    return await host.records.read(lambda connection: roster(connection, group_id))


@group_operation
async def pause(host: Host, group: GroupRecord, *, tier: Tier, receipt: Receipt[Roster]) -> Roster:
    """Pause every member that has processes."""
    async with together.locked(host, group.id) as slots:
        how = Rest(State.PAUSED, tier, data={"group": group.id})
        living = {slot: how for slot in slots if slot.record.state in WITH_MEMORY}
        # As for one sandbox, a retry must be able to finish an upload.
        await rest(host, living, (lambda _: None) if tier is Tier.ARCHIVE else answering(receipt, group.id))
        return await answer(host, group.id)


async def rest(host: Host, ways: Mapping[Slot, Rest], also: Callable[[sa.Connection], None]) -> None:
    """Put locked members to rest, all or none. None runs after its save, so the saves are of one moment."""
    async with contextlib.AsyncExitStack() as stack:
        changes = await together.for_each(
            list(ways), lambda slot: stack.enter_async_context(resting.ready_to_rest(host, slot, ways[slot]))
        )
        await together.commit_all(host, changes, also)
    for slot in ways:  # first, since an upload may fail
        if slot.record.instance_id is None:
            await attaching.detach(host, slot, None)
    await together.for_each(list(ways), lambda slot: resting.finish_rest(host, slot, ways[slot]))


@group_operation
async def resume(host: Host, group: GroupRecord, *, receipt: Receipt[Roster]) -> Roster:
    """Let every paused or sleeping member run."""
    restored: dict[Slot, Guest] = {}
    configs: dict[Slot, dict[str, Any]] = {}

    async def prepare(slot: Slot) -> Change:
        record, data = slot.record, {"tier": slot.record.tier, "group": group.id}
        if slot.guest is not None:
            configs[slot] = await launching.config_of(host, record)
            return Change(slot, "resumed", data, **attaching.running(slot.guest))
        head = await saving.head(host, record)
        guest = restored[slot] = await launching.start_guest(host, record, head, channel=slot.parked)
        return Change(slot, "resumed", data, guest=guest, **attaching.running(guest))

    async with together.locked(host, group.id) as slots:
        async with killed_on_failure(restored):
            changes = await together.for_each([s for s in slots if s.record.state in RESTING], prepare)
        async with attaching.committing(*restored.values()):
            await together.commit_all(host, changes, answering(receipt, group.id))
        for slot, guest in restored.items():
            attaching.attach(host, slot, guest)
        thaws = (resting.thaw(slot.guest, config) for slot, config in configs.items() if slot.guest)
        for error in filter(None, await asyncio.gather(*thaws, return_exceptions=True)):
            raise error
        return await answer(host, group.id)


@contextlib.asynccontextmanager
async def killed_on_failure(guests: Mapping[Any, Guest]) -> AsyncIterator[None]:
    """Kill the guests that the block has put in the mapping, if it fails."""
    try:
        yield
    except BaseException:
        await asyncio.gather(*(guest.kill() for guest in guests.values()))
        raise


@group_operation
async def terminate(host: Host, group: GroupRecord, *, receipt: Receipt[Roster]) -> Roster:
    """End every member, and the group. Its name is free again."""
    found = await answer(host, group.id)
    principal.require_agent_made(group.agent_id, f"group {group.id}", "terminate")

    def write(connection: sa.Connection) -> None:
        now = groups.get(connection, group.id, lock=True)
        if groups.members(connection, group.id):
            raise UnavailableError("another host has given it a member; try again", code="sandbox_moved")
        if now and now.terminated_at is None:
            groups.end(connection, group.id, host.clock.now())
            host.events.add(connection, group.project_id, None, "group_terminated", {"group": group.id})
        answering(receipt, group.id)(connection)

    with _impatient(host, [each.id for each in found.members]) as locks_taken:
        async with together.locked(host, group.id, Move.TERMINATE) as slots:
            locks_taken()
            with freeing_space():
                await together.commit_all(host, [ending.change(slot, None) for slot in slots], write)
            for slot in slots:
                await attaching.detach(host, slot, moves.refusal(slot.record, Move.USE))
    return await answer(host, group.id)


@contextlib.contextmanager
def _impatient(host: Host, sandbox_ids: Sequence[str]) -> Iterator[Callable[[], None]]:
    """Keep any guest agent from delaying a termination for long, until what this yields is called."""
    with contextlib.ExitStack() as pins, contextlib.ExitStack() as cuts:
        for each in sandbox_ids:
            waits = pins.enter_context(host.slots.pinned(each)).waits
            cuts.callback(asyncio.ensure_future(waits.cut_short(certain=True)).cancel)
        yield cuts.close
