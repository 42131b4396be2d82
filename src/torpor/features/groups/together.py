"""What the moves of a whole group share: locking, freezing and committing all of its members at once."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import sqlalchemy as sa

from torpor import faults
from torpor.core import moves
from torpor.core.host import Host, coded_errors
from torpor.core.lifecycle import attaching
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.moves import Move
from torpor.core.slots import Slot
from torpor.errors import TorporError
from torpor.features.groups.feature import terminated
from torpor.records import groups
from torpor.records.sandboxes import State

P = ParamSpec("P")
T = TypeVar("T")

_AT_ONCE = 4


@contextlib.asynccontextmanager
async def locked(host: Host, group_id: str, move: Move | None = None) -> AsyncIterator[list[Slot]]:
    """Lock a group and then its members, oldest first. Raise unless each one's state allows the move."""
    async with host.locks[f"group/{group_id}"], contextlib.AsyncExitStack() as stack:
        group, members = await host.records.read(
            lambda connection: (groups.get(connection, group_id), groups.members(connection, group_id))
        )
        if group and group.terminated_at is not None and move is not Move.TERMINATE:
            raise terminated(group_id)
        slots = [await stack.enter_async_context(host.slots.locked(each.id)) for each in members]
        slots = [slot for slot in slots if slot.record.state is not State.TERMINATED]
        for slot in slots if move is not Move.TERMINATE else ():
            with naming(slot):
                await attaching.reconcile(host, slot)
                if move is not None:
                    moves.require(slot.record, move)
        yield slots


@contextlib.contextmanager
def naming(slot: Slot) -> Iterator[None]:
    """Make an error say which member it is about."""
    try:
        with coded_errors(slot.id):
            yield
    except TorporError as error:
        error.message = f"member {groups.member(slot.record).alias}: {error.message}"
        raise


async def for_each(slots: Sequence[Slot], work: Callable[[Slot], Awaitable[T]]) -> list[T]:
    """Work on a few members at a time. After a failure none begins, and it is raised once all have ended."""
    turns, results, errors = asyncio.Semaphore(_AT_ONCE), {}, list[Exception]()

    async def take_turn(slot: Slot) -> None:
        async with turns:
            try:
                if not errors:
                    with naming(slot):
                        results[slot.id] = await work(slot)
            except Exception as error:
                errors.append(error)

    await asyncio.gather(*map(take_turn, slots))
    if errors:
        raise errors[0]
    return [results[slot.id] for slot in slots]


@contextlib.asynccontextmanager
async def frozen(host: Host, slots: Sequence[Slot]) -> AsyncIterator[Callable[[Slot], None]]:
    """Freeze every member, which makes one moment. Yields a way to let one go on as soon as it is saved.

    Nothing that such a member sends from then on can get into the save of another, which is still frozen.
    """
    reason = secrets.token_hex(8)
    guests = {slot.id: slot.guest for slot in slots if slot.guest and slot.record.state is State.RUNNING}

    async def release(sandbox_id: str) -> None:
        with contextlib.suppress(TorporError, KeyError):  # it has died or is late, or it rests
            await guests[sandbox_id].release(reason)

    def release_soon(slot: Slot) -> None:
        host.tasks.spawn(release(slot.id))

    running = [slot for slot in slots if slot.id in guests]
    await for_each(running, lambda slot: guests[slot.id].find_holders())
    try:
        await for_each(running, lambda slot: guests[slot.id].hold(reason))
        faults.point("group-frozen")
        yield release_soon
    finally:
        await asyncio.gather(*map(release, guests))


async def commit_all(
    host: Host,
    changes: Sequence[Change],
    also: Callable[[sa.Connection], None],
    first: Callable[[sa.Connection], None] | None = None,
) -> None:
    """Commit `first`, the members' changes and `also`, in one transaction."""
    faults.point("group-prepared")
    if changes:
        ends = all(each.values.get("state") is State.TERMINATED for each in changes)
        await commit(
            host, *changes, receipt=lambda connection, _: also(connection), first=first, wait_for_files=ends
        )
    else:
        await host.records.write(also)
    faults.point("group-recorded")


def group_operation(body: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Decorate an operation of a host on a group, so that it runs to its end even if the caller goes away."""

    @functools.wraps(body)
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with coded_errors():
            return await cast(Host, args[0]).tasks.shielded(body(*args, **kwargs))

    return run
