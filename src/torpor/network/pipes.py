"""Duplex byte pipes: the one shape shared by sockets, channel streams and TLS over either."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import Protocol

from torpor.races import first as first
from torpor.races import stop as stop

CHUNK = 256 * 1024


class Pipe(Protocol):
    """A duplex stream of bytes.

    A broken pipe raises OSError or TorporError. Cancelling `receive` loses no bytes.
    """

    async def receive(self) -> bytes:
        """The next bytes, or b"" once the peer has ended."""

    async def send(self, data: bytes) -> None:
        """Send, waiting while the peer has no room, so that nothing piles up in between."""

    def end(self) -> None:
        """Send no more. The other direction stays open."""


async def readable(sock: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    descriptor = sock.fileno()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


class SocketPipe:
    """A connected socket. Its owner closes it once no task is using it."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.socket = sock

    async def receive(self) -> bytes:
        await asyncio.sleep(0)  # a peer that always has more must not starve the loop
        while True:
            try:
                return self.socket.recv(CHUNK)
            except BlockingIOError:
                await readable(self.socket)

    async def send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self.socket, data)

    def end(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def is_quiet(self) -> bool:
        """Whether the peer has not yet sent anything, hung up or failed."""
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def disconnect(self) -> None:
        """Reset the connection but keep the socket open, as tasks may be using it. Harmless once closed."""
        unspecified = struct.pack("H14x", socket.AF_UNSPEC)  # which Python's own `connect` cannot express
        ctypes.CDLL(None).connect(self.socket.fileno(), unspecified, len(unspecified))

    def close(self, *, reset: bool = False) -> None:
        """Close the socket. A reset keeps the peer from taking a cut-off stream for a whole one."""
        if reset:
            with contextlib.suppress(OSError):
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()


class Rewindable:
    """A pipe that can be handed back bytes which were read too early."""

    def __init__(self, pipe: Pipe, ahead: bytes = b"") -> None:
        self._pipe, self.ahead = pipe, ahead

    def unread(self, data: bytes) -> None:
        self.ahead = data + self.ahead

    async def peek(self) -> bytes:
        self.ahead = await self.receive()
        return self.ahead

    async def receive(self) -> bytes:
        data, self.ahead = self.ahead, b""
        return data or await self._pipe.receive()

    async def send(self, data: bytes) -> None:
        await self._pipe.send(data)

    def end(self) -> None:
        self._pipe.end()


async def copy(source: Pipe, sink: Pipe) -> None:
    while data := await source.receive():
        await sink.send(data)
    sink.end()


async def relay(
    guest: Pipe, server: Pipe, before_sending: Callable[[], Awaitable[None]] | None = None
) -> None:
    """Copy both ways until both have ended. `before_sending` holds back only the guest's bytes."""

    async def outward() -> None:
        if before_sending is not None:
            await before_sending()
        while data := await guest.receive():
            try:
                await server.send(data)
            except OSError:
                # A server may answer and hang up without reading all. Its answer must still arrive.
                await inward
                raise
        server.end()

    inward = asyncio.create_task(copy(server, guest))
    tasks = [asyncio.create_task(outward()), inward]
    try:
        await asyncio.gather(*tasks)
    finally:
        await stop(*tasks)
