"""Connects inbound traffic to a sandbox's ports. The traffic wakes the sandbox, and keeps it awake."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torpor.channel import Stream
from torpor.core.host import Host
from torpor.core.lifecycle import calls, resting
from torpor.errors import ConflictError, TorporError, UnavailableError
from torpor.features.idle.feature import IdleSleep
from torpor.network import pipes
from torpor.records.sandboxes import State

_TRAFFIC = "inbound traffic"
_JUST_ARRIVED_SECONDS = 0.25


class Ports:
    def __init__(self, host: Host, limit: int) -> None:
        self.host, self._limit = host, limit
        self._visits: Counter[str] = Counter()
        # For each request that has no response yet: its sandbox, and that guest's running time as it came.
        self._awaited: dict[object, tuple[str, float]] = {}

    def port(self, sandbox_id: str, number: int) -> Port:
        return Port(self, sandbox_id, number)

    def open_visits(self) -> int:
        return self._visits.total()

    @contextlib.contextmanager
    def visit(self, sandbox_id: str) -> Iterator[None]:
        if self._visits[sandbox_id] >= self._limit:
            message = f"it has {self._limit} inbound requests and connections open, the most allowed"
            raise UnavailableError(message, code="too_many_connections", sandbox_id=sandbox_id)
        self._visits[sandbox_id] += 1
        try:
            with self.host.slots.pinned(sandbox_id):  # it carries the streams while the sandbox is on disk
                yield
        finally:
            self._visits[sandbox_id] -= 1
            if not self._visits[sandbox_id]:
                del self._visits[sandbox_id]

    @contextlib.contextmanager
    def awaited(self, sandbox_id: str, number: int) -> Iterator[None]:
        self._awaited[key := object()] = sandbox_id, self._running_time(sandbox_id)
        try:
            with self.host.use(IdleSleep).busy(sandbox_id, f"a request to port {number}"):
                yield
        finally:
            del self._awaited[key]

    def fell_asleep(self, sandbox_id: str) -> None:
        """Wake the sandbox again if a request arrived just as it fell asleep, or that would wait for ever."""
        now = self._running_time(sandbox_id)
        if any(
            each == sandbox_id and now - came < _JUST_ARRIVED_SECONDS for each, came in self._awaited.values()
        ):
            self.host.tasks.spawn(resting.wake(self.host, sandbox_id, "traffic"))

    def _running_time(self, sandbox_id: str) -> float:
        slot = self.host.slots.get(sandbox_id)
        return self.host.clock.steady() - (slot.guest.frozen_seconds() if slot and slot.guest else 0)


@dataclass(frozen=True)
class Port:
    ports: Ports
    sandbox_id: str
    number: int

    async def connect(self) -> Tunnel:
        host = self.ports.host
        host.use(IdleSleep).touch(self.sandbox_id, _TRAFFIC)
        stream = await calls.dial(host, self.sandbox_id, self.number, patient=True)
        return Tunnel(host, self.sandbox_id, stream)

    def visit(self) -> AbstractContextManager[None]:
        return self.ports.visit(self.sandbox_id)

    def awaited(self) -> AbstractContextManager[None]:
        return self.ports.awaited(self.sandbox_id, self.number)

    async def relay(self, client: pipes.Pipe, opened: Callable[[], Awaitable[None]] | None = None) -> None:
        """Serve a raw connection, passing on a half-close from either side.

        `opened` is called once the guest has accepted it.
        """

        async def inward() -> None:
            try:
                # If the guest has hung up, what it sent before must still arrive.
                with contextlib.suppress(TorporError):
                    await pipes.copy(client, tunnel)
                    await resting.wake(self.ports.host, self.sandbox_id, "traffic")  # it may answer the end
            except OSError:
                tunnel.close()

        with self.visit():
            with self.awaited():
                tunnel = await self.connect()
                await tunnel.opened()
            sending = asyncio.create_task(inward())
            try:
                if opened is not None:
                    await opened()
                await pipes.copy(tunnel, client)
                await tunnel.finished()
            finally:
                tunnel.close()
                await pipes.stop(sending)


class Tunnel:
    """One connection to a port in the guest, over the channel. Traffic on it counts as activity."""

    def __init__(self, host: Host, sandbox_id: str, stream: Stream) -> None:
        self._host, self._sandbox_id, self._stream = host, sandbox_id, stream
        self._idle = host.use(IdleSleep)
        self._since = self._running_since()
        self._received = 0
        self._is_open = False

    @property
    def is_fresh(self) -> bool:
        return self._since is not None and self._since == self._running_since() and not self._stream.closed

    async def opened(self) -> None:
        if not self._is_open:
            await calls.accepted(self._stream)
            self._is_open = True

    async def receive(self) -> bytes:
        if data := await self._stream.receive():
            self._idle.touch(self._sandbox_id, _TRAFFIC)
            self._received += len(data)
            if self._received > 1 << 20:
                self._stream.widen(1 << 20)
        return data

    async def send(self, data: bytes) -> None:
        if not self._stream.closed:
            with contextlib.suppress(ConflictError):  # while it is paused, the bytes wait in the stream
                await calls.channel(self._host, self._sandbox_id, "traffic")
            self._idle.touch(self._sandbox_id, _TRAFFIC)
        await self._stream.send(data)

    def end(self) -> None:
        self._stream.end()

    async def finished(self) -> None:
        """Wait until the guest has had all that was sent, and has closed its end."""
        await self._stream.result()

    def close(self) -> None:
        self._stream.reset()

    def _running_since(self) -> float | None:
        slot = self._host.slots.get(self._sandbox_id)
        return slot.record.changed_at if slot and slot.record.state is State.RUNNING else None
