"""Locking a sandbox for a move, attaching and detaching its guest, and handling the guest's death."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from torpor import durable, faults
from torpor.channel import Stream
from torpor.core import moves, principal
from torpor.core.guest import Guest
from torpor.core.hooks import failure_logged
from torpor.core.host import Host, operation
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.moves import Move
from torpor.core.principal import Principal, Role
from torpor.core.slots import Slot
from torpor.errors import NotFoundError, TorporError, UnavailableError
from torpor.records.sandboxes import RESTING, SandboxFields, State, Tier

NO_TIMERS: SandboxFields = {"sink_at": None, "wake_at": None, "migrating": False, "wakes_for_job": False}

_DURING_A_REPLAY = (Move.ROLLBACK, Move.UPDATE, Move.TERMINATE)


def running(guest: Guest) -> SandboxFields:
    """The fields of a sandbox that runs in this guest."""
    fields: SandboxFields = {"state": State.RUNNING, "tier": None, "saved": False, "reason": None}
    return {**fields, **NO_TIMERS, "instance_id": guest.instance.id}


@contextlib.asynccontextmanager
async def committing(*guests: Guest) -> AsyncIterator[None]:
    """Wrap the commit that names these guests: they outlive the daemon from here, and die if it fails.

    After a crash inside the block, the next daemon ends those that no record names.
    """
    try:
        for guest in guests:
            guest.instance.keep()
        faults.point("guest-kept")
        yield
    except BaseException:
        for guest in guests:
            await guest.kill()
        raise
    faults.point("guest-recorded")


def _guest_of(project_id: str) -> Principal:
    return Principal(project_id, Role.AGENT, "guest")


def attach(host: Host, slot: Slot, guest: Guest) -> None:
    async def serve(stream: Stream) -> dict[str, Any] | None:
        if stream.method not in host.guest_methods:
            raise NotFoundError(f"the daemon has no method {stream.method[:80]!r}", code="unknown_method")
        record = (host.slots.get(slot.id) or slot).record
        principal.current.set(_guest_of(record.project_id))
        return await host.guest_methods[stream.method](record, stream)

    def died(why: str) -> None:
        host.tasks.spawn(on_guest_exit(host, slot.id, guest, why))

    slot.guest, slot.parked = guest, None
    guest.on_death, guest.waits = died, slot.waits
    guest.admit(serve)
    for feature in host.features:
        with failure_logged(feature):
            feature.attached(slot, guest)
    if guest.death is not None:
        died(guest.death)


async def detach(host: Host, slot: Slot, ending: TorporError | None) -> None:
    """Kill the sandbox's guest, if it has one. Its streams end with `ending`, or without one they wait."""
    guest, slot.guest = slot.guest, None
    if guest is not None:
        slot.parked = guest.channel
        for feature in host.features:
            with failure_logged(feature):
                feature.detached(slot, guest)
    if ending is not None and slot.parked is not None:
        slot.parked.close(ending)
        slot.parked = None
    if guest is not None:
        await guest.kill()
        host.ready.review()


@operation
async def on_guest_exit(host: Host, sandbox_id: str, guest: Guest, why: str) -> None:
    async with host.slots.locked(sandbox_id) as slot:
        if slot.guest is guest:
            await reconcile(host, slot)


async def reconcile(host: Host, slot: Slot) -> None:
    """Bring a locked sandbox's record up to date if its guest is dead: it sinks, recovers or fails."""
    guest, record = slot.guest, slot.record
    if record.instance_id is None or (guest is not None and guest.death is None):
        return
    words = guest.instance.last_words() if guest else ""
    unseen = (
        f"its host {slot.lost_with} was lost" if slot.lost_with else "its process ended while no daemon ran"
    )
    why = f"{guest.death if guest else unseen}{words and f': {words}'}"
    if guest is not None and not durable.has_room(host.home):
        why = f"the host's disk is full, and {why}"
    if record.state in RESTING and record.saved:
        await commit(
            host, Change(slot, "sank", {"tier": Tier.DISK}, tier=Tier.DISK, instance_id=None, sink_at=None)
        )
        await detach(host, slot, None)
        return
    for feature in host.features:
        if await feature.recover(slot, why):
            return
    await fail(host, slot, why)


async def fail(host: Host, slot: Slot, why: str) -> None:
    values: SandboxFields = {"state": State.FAILED, "tier": None, "saved": False, "reason": why}
    values |= {"instance_id": None, **NO_TIMERS}
    unseen = slot.guest is None and slot.record.state is State.RUNNING
    change = Change(slot, "failed", {"reason": why}, unseen=unseen, **values)
    try:
        await commit(host, change)
    finally:
        await detach(host, slot, moves.refusal(change.after, Move.USE))


async def replayed(slot: Slot) -> None:
    """Wait until a recovered guest has caught up with its journal. Do not hold the lock."""
    while (replay := slot.replay) is not None:
        if replay.done():
            raise UnavailableError("the daemon stopped in the middle of its recovery", code="daemon_stopping")
        await asyncio.wait([replay])


@contextlib.asynccontextmanager
async def locked_for(host: Host, sandbox_id: str, move: Move) -> AsyncIterator[Slot]:
    """Lock a sandbox, and raise unless its true state allows the move.

    A caller waits for a replay to finish. The guest and the daemon do not, since the replay may need their
    moves.
    """
    who = principal.current.get()
    waits = who is not None and who != _guest_of(who.project_id) and move not in _DURING_A_REPLAY
    with host.slots.pinned(sandbox_id):
        while True:
            async with host.slots.locked(sandbox_id) as slot:
                if move is not Move.TERMINATE:
                    await reconcile(host, slot)
                moves.require(slot.record, move)
                # A replay cannot finish while its sandbox rests, so a resume must not wait for it.
                # A running replay may end in a pause, which would undo the resume, so that one waits.
                resumes = move is Move.RESUME and slot.record.state in RESTING
                if resumes or not (waits and slot.replay):
                    yield slot
                    return
            await replayed(slot)
