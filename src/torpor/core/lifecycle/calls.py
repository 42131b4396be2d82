"""Reaching a sandbox's guest agent from outside the lifecycle."""

from __future__ import annotations

import asyncio

from torpor.channel import Channel, Stream
from torpor.core.host import Host, operation
from torpor.core.lifecycle import launching, resting
from torpor.core.lifecycle.attaching import locked_for, replayed
from torpor.core.moves import Move
from torpor.errors import UnavailableError
from torpor.records.sandboxes import RESTING, State


async def channel(host: Host, sandbox_id: str, why: str = "call") -> Channel:
    """The channel of a running sandbox. A sleeping one is woken, and `why` goes into that event.

    A stream that is open when the sandbox goes to rest waits for it, in any tier.
    """
    if slot := host.slots.get(sandbox_id):
        slot.used_at = host.clock.steady()
    return _at_hand(host, sandbox_id) or await _woken(host, sandbox_id, why)


def _at_hand(host: Host, sandbox_id: str) -> Channel | None:
    slot = host.slots.get(sandbox_id)
    if slot and slot.guest and not (slot.lock.locked() or slot.replay) and slot.record.state is State.RUNNING:
        return slot.guest.channel if slot.guest.channel.connected else None
    return None


@operation
async def _woken(host: Host, sandbox_id: str, why: str) -> Channel:
    async with locked_for(host, sandbox_id, Move.USE) as slot:
        if slot.record.state is State.SLEEPING:
            await resting.wake_locked(host, slot, "woke", {"why": why})
        if slot.guest is None:
            raise UnavailableError("its guest is not running; try again", code="sandbox_died")
        if not slot.guest.channel.connected:
            await slot.guest.greet(await launching.config_of(host, slot.record))
        return slot.guest.channel


async def channel_once_awake(host: Host, sandbox_id: str) -> Channel:
    """The sandbox's channel, once something else has woken it. It is for a caller who was already waiting."""
    with host.slots.pinned(sandbox_id) as slot:
        while True:
            async with host.slots.locked(sandbox_id):
                state, change = slot.record.state, slot.next_change()
            if state not in RESTING:
                return await channel(host, sandbox_id)
            await change.wait()


async def connect(host: Host, sandbox_id: str, port: int, why: str = "traffic") -> Stream:
    """Open a TCP connection to a port on the guest's loopback.

    The caller resets the stream when it is done.
    """
    await accepted(stream := await dial(host, sandbox_id, port, why))
    return stream


async def dial(
    host: Host, sandbox_id: str, port: int, why: str = "traffic", *, patient: bool = False
) -> Stream:
    """Begin a `connect`. Bytes can be sent at once, but await `accepted` before receiving any.

    With `patient`, the guest waits for a service that is starting to open the port.
    """
    if slot := host.slots.get(sandbox_id):
        await replayed(slot)
    return (await channel(host, sandbox_id, why)).open("connect", {"port": port, "patient": patient})


async def accepted(stream: Stream) -> None:
    try:
        await stream.receive_message(limit=1024)
    except (Exception, asyncio.CancelledError):
        stream.reset()
        raise
