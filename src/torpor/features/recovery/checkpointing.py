"""Takes checkpoints in the background, which keep the journal, and so a recovery, short."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from torpor.core.guest import Guest
from torpor.core.host import Host, operation
from torpor.core.lifecycle import saving
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.slots import OvertakenError, Slot
from torpor.errors import TorporError
from torpor.features.egress.feature import Egress
from torpor.features.recovery.journal import Journal
from torpor.network.flows import Flow
from torpor.records.checkpoints import CheckpointKind
from torpor.records.sandboxes import State

Wanted = Callable[[], Awaitable[bool]]

_SAMPLE_SECONDS = 0.5
_QUIET_CPU = 0.1  # of one core
_CONNECTION_AGES = 10  # how many times its age a checkpoint waits for connections that it would reset
_ASKING_SECONDS = 10


async def run_periodically(host: Host, slot: Slot, guest: Guest, *, adopted: bool) -> None:
    """Checkpoint the guest whenever its journal is old or large enough, until it is detached."""
    journal = host.use(Journal)
    state, age = journal.state(slot), journal.settings.recovery_checkpoint_age
    async with slot.lock:  # whoever attached the guest holds it until the guest is ready for calls
        pass
    saved_activity = None if adopted else await _activity(slot, guest)
    while True:
        saves = state.saves
        await host.clock.wait(state.outgrown, host.clock.now() + age)
        if slot.record.state is not State.RUNNING:
            await slot.next_change().wait()
            continue
        if saves != state.saves:
            continue
        if not state.size and saved_activity is not None and await _activity(slot, guest) == saved_activity:
            continue
        await _await_lull(host, slot, guest, 2 * _SAMPLE_SECONDS if state.outgrown.is_set() else age)
        activity = await _activity(slot, guest)
        if saves == state.saves and await take(host, slot):
            saved_activity = activity
        state.outgrown.clear()


async def _activity(slot: Slot, guest: Guest) -> object:
    """A value that changes whenever the guest has done anything.

    None, which counts as a change, if unknown.
    """
    if slot.record.state is not State.RUNNING or slot.replay is not None:
        return None
    try:
        async with asyncio.timeout(_ASKING_SECONDS):
            return (await guest.channel.call("recovery.activity")).get("activity")
    except (TimeoutError, TorporError):
        return None


async def _await_lull(host: Host, slot: Slot, guest: Guest, max_wait: float) -> None:
    """Wait until the guest is quiet and has no direct connection, or has been waited for too long.

    A quiet guest loses nothing by being frozen, but a checkpoint resets connections that avoid the proxy.
    """
    began = host.clock.steady()
    while True:
        before = guest.reading().cpu_seconds
        await asyncio.sleep(_SAMPLE_SECONDS)
        waited = host.clock.steady() - began
        if direct_flows(host, slot.id):
            if waited > _CONNECTION_AGES * max_wait:
                return
        elif waited > max_wait or guest.reading().cpu_seconds - before <= _QUIET_CPU * _SAMPLE_SECONDS:
            return


def direct_flows(host: Host, sandbox_id: str) -> list[Flow]:
    """The outside connections that a checkpoint would reset."""
    egress = host.use(Egress).sandboxes.get(sandbox_id)
    return [flow for flow in egress.outbound.flows if not flow.proxied] if egress else []


async def take(host: Host, slot: Slot, wanted: Wanted | None = None) -> bool:
    """Checkpoint the sandbox's present guest, unless `wanted` returns False once the lock is held.

    Returns False if that could not be done. A failure is reported in an event.
    """
    if (guest := slot.guest) is None:
        return False
    try:
        return await _take(host, slot.id, guest, wanted)
    except TorporError as error:
        if guest.death is None:
            data = {"code": error.code, "reason": error.message}
            host.events.note(slot.record.project_id, slot.id, "save_failed", data)
        return False


@operation
async def _take(host: Host, sandbox_id: str, guest: Guest, wanted: Wanted | None) -> bool:
    async with host.slots.locked_to_save(sandbox_id) as slot:
        if wanted is not None and not await wanted():
            return True
        if slot.guest is not guest or guest.death or slot.replay or slot.record.state is not State.RUNNING:
            return False
        with contextlib.suppress(OvertakenError):
            async with saving.draft(host, slot.record, CheckpointKind.AUTO) as new:
                made = await saving.capture(host, slot, new)
                state = host.use(Journal).state(slot)
                position = state.position  # a later save takes its place, even one that then fails
                await host.cluster.share_aside(slot, made, lambda: state.position is position)
                await commit(host, Change(slot, None, adds=[made], checkpoint_id=made.id))
            return True
        return False
