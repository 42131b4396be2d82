"""Clients' connections: the sockets that accept them, and a bound on how many are open."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import random
import socket
import struct
from collections.abc import Awaitable, Callable, Iterator

from torpor.errors import TorporError
from torpor.network.pipes import CHUNK

# Below the ports that Linux gives to outgoing connections, one of which could take ours during a restart.
_PORTS = range(20000, 32768)
_LINGER_SECONDS = 2


def bind(address: str, port: int | None) -> socket.socket:
    """A listening socket. The address `lo` means all of 127.0.0.0/8, and nothing beyond this host."""
    for candidate in random.sample(_PORTS, 64) if port is None else [port]:
        listener = socket.socket()
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if address == "lo":
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            listener.bind(("0.0.0.0" if address == "lo" else address, candidate))
            listener.listen(1024)
        except OSError as error:
            listener.close()
            if port is not None or error.errno != errno.EADDRINUSE:
                raise
        else:
            return listener
    raise OSError(errno.EADDRINUSE, "no free port was found")


class Client:
    """A `Pipe` to one client."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.address: str = (writer.get_extra_info("peername") or ("",))[0]
        self.listener_id: str | None = None  # the one that it is using now
        self.task: asyncio.Task[object] | None = None

    async def receive(self) -> bytes:
        return await self._reader.read(CHUNK)

    async def send(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(data)
        await self._writer.drain()

    def end(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # TLS has no half-close
            self._writer.write_eof()

    async def linger(self) -> None:
        """End the output, and discard input for a moment.

        Closing with input unread would reset the connection, and lose the response with it.
        """
        self.end()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while await self.receive():
                    pass

    async def close(self) -> None:
        self._writer.close()
        await self._writer.wait_closed()

    def reset(self) -> None:
        """Abort the connection, so that the client does not take a cut-off stream for a whole one."""
        with contextlib.suppress(OSError, AttributeError, RuntimeError, ValueError):
            raw = self._writer.get_extra_info("socket")
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._writer.transport.abort()


Serve = Callable[[Client], Awaitable[None]]


class Clients:
    """The open connections of clients, up to a limit."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open: set[Client] = set()
        self._waiting: dict[Client, None] = {}  # oldest first

    def protocol(self, serve: Serve) -> asyncio.Protocol:
        return asyncio.StreamReaderProtocol(
            asyncio.StreamReader(CHUNK), lambda reader, writer: self.take(Client(reader, writer), serve)
        )

    async def take(self, client: Client, serve: Serve) -> None:
        client.task = asyncio.current_task()
        if not self._make_room():
            return client.reset()
        self._open.add(client)
        try:
            await serve(client)
            await client.close()
        except (OSError, TorporError, asyncio.CancelledError):
            client.reset()
        except Exception:
            client.reset()
            raise
        finally:
            self._open.discard(client)

    async def accept(self, listener: socket.socket, serve: Serve) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        return await loop.create_server(lambda: self.protocol(serve), sock=listener, backlog=1024)

    @contextlib.contextmanager
    def waiting(self, client: Client) -> Iterator[None]:
        """Mark the client as between requests.

        It is not authenticated then, so at the limit it is dropped for a newer one.
        """
        self._waiting[client] = None
        try:
            yield
        finally:
            self._waiting.pop(client, None)

    def drop(self, listener_id: str) -> None:
        for client in [each for each in self._open if each.listener_id == listener_id]:
            self._drop(client)

    async def close(self) -> None:
        tasks = [client.task for client in self._open if client.task]
        for client in list(self._open):
            self._drop(client)
        await asyncio.gather(*tasks, return_exceptions=True)

    def _make_room(self) -> bool:
        if len(self._open) >= self._limit and self._waiting:
            self._drop(next(iter(self._waiting)))
        return len(self._open) < self._limit

    def _drop(self, client: Client) -> None:
        self._open.discard(client)
        self._waiting.pop(client, None)
        if client.task is not None:
            client.task.cancel()
