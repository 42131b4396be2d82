"""Carries traffic between the members of a group, and answers a member's look-ups of the others.

A guest names only an alias, which is looked for in its own group, so it can reach nobody else.
"""

from __future__ import annotations

import asyncio
from ipaddress import IPv4Address
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from torpor.channel import Stream
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.lifecycle import calls, resting
from torpor.core.slots import Slot
from torpor.errors import InvalidError, NotFoundError
from torpor.features.idle.feature import IdleSleep
from torpor.guest.group.link import WINDOW
from torpor.network import pipes
from torpor.network.pipes import SocketPipe
from torpor.network.rules import LOOPBACK, Target
from torpor.records import groups
from torpor.records.sandboxes import WITH_MEMORY, SandboxRecord

_WHY, _TRAFFIC = "group", "traffic in its group"


class _Head(BaseModel):
    """What a sender says of its link. Only the receiver's guest agent reads it."""

    lives: list[Annotated[str, Field(max_length=64)]] = Field(min_length=2, max_length=2)
    first: int = Field(ge=0)
    received: int = Field(ge=0)


async def _named(host: Host, asker: SandboxRecord, name: object) -> SandboxRecord | None:
    if (group_id := asker.group_id) is None:
        return None
    members = await host.records.read_inline(lambda connection: groups.members(connection, group_id))
    return next((each for each in members if name in groups.member(each).names), None)


async def _require(host: Host, asker: SandboxRecord, name: object) -> SandboxRecord:
    if (found := await _named(host, asker, name)) is None:
        raise NotFoundError(f"there is no member {name!r:.80} in its group", code="member_not_found")
    return found


def _touch(host: Host, *sandbox_ids: str) -> None:
    for each in sandbox_ids:
        host.use(IdleSleep).touch(each, _TRAFFIC)


class Relay:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._streams: dict[tuple[str, str], Stream] = {}  # by sender and receiver

    async def wake(self, record: SandboxRecord, stream: Stream) -> None:
        """Wake a member that has not taken what was sent to it. A paused one stays paused."""
        await resting.wake(self._host, (await _require(self._host, record, stream.params.get("to"))).id, _WHY)

    async def send(self, record: SandboxRecord, stream: Stream) -> None:
        """Pass one direction of a link on to its member, once that is awake. This wakes nobody."""
        peer = await _require(self._host, record, stream.params.get("to"))
        try:
            head = _Head.model_validate(stream.params).model_dump() | {"from": groups.member(record).names[0]}
        except ValidationError:
            raise InvalidError("this is no link of a group") from None
        if former := self._streams.get(pair := (record.id, peer.id)):
            former.reset()
        self._streams[pair] = stream
        try:
            with self._host.slots.pinned(record.id) as sender:
                channel = await calls.channel_once_awake(self._host, peer.id)
                with channel.open("group.receive", head) as onward:
                    stream.widen(WINDOW)
                    await pipes.first(self._copy(sender, peer.id, stream, onward), onward.result())
        finally:
            if self._streams.get(pair) is stream:
                del self._streams[pair]

    async def _copy(self, sender: Slot, receiver_id: str, stream: Stream, onward: Stream) -> None:
        async for data in stream:
            # A guest that is back from disk may yet be dropped, and then it never sent this.
            while sender.guest is None:
                async with sender.lock:
                    change = sender.next_change()
                if sender.guest is None:
                    await change.wait()
            _touch(self._host, sender.id, receiver_id)
            await onward.send(data)


class MemberNames:
    """The members of a group, as one member's gateway sees them."""

    def __init__(self, host: Host, record: SandboxRecord, guest: Guest) -> None:
        self._host, self._record, self._guest = host, record, guest

    async def knows(self, name: str) -> bool:
        return await _named(self._host, self._record, name) is not None

    async def address_of(self, name: str) -> IPv4Address | None:
        peer, channel = await _require(self._host, self._record, name), self._guest.channel
        if peer.id == self._record.id:
            return LOOPBACK
        if peer.state not in WITH_MEMORY:
            return None
        found = await channel.call("group.find", {"name": name})
        if found.get("address") is None:  # it has no room on its loopback, so it connects to the gateway
            found = await channel.call("names.address", {"name": name})
        return IPv4Address(str(found.get("address")))

    async def connect(self, pipe: SocketPipe, target: Target) -> None:
        """Carry a connection that came to the gateway. Like any such, it ends when its guest is saved."""
        host, peer = self._host, await _require(self._host, self._record, target.host)

        async def outward() -> None:
            while data := await pipe.receive():
                await calls.channel(host, peer.id, _WHY)
                await stream.send(data)
            stream.end()

        async def inward() -> None:
            async for data in stream:
                _touch(host, self._record.id, peer.id)
                await pipe.send(data)
            pipe.end()

        channel = await calls.channel(host, peer.id, _WHY)
        with channel.open("group.connect", {"port": target.port}) as stream:
            tasks = [asyncio.create_task(each) for each in (outward(), inward())]
            try:
                await asyncio.gather(*tasks)
                await stream.result()
            finally:
                await pipes.stop(*tasks)
