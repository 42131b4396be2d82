"""Serving a sandbox's ports on this machine's loopback."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import socket
import struct
import sys
from collections.abc import Callable, Sequence

from torpor.errors import TorporError, UnavailableError
from torpor.sdk.sandbox import AsyncSandbox
from torpor.sdk.tunnel import Tunnel

ADDRESS = "127.0.0.1"

_READ_BYTES = 256 << 10
_NO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)

Report = Callable[[TorporError], None]


class _Client:
    """A `Pipe` to a local client."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def receive(self) -> bytes:
        return await self._reader.read(_READ_BYTES)

    async def send(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    def end(self) -> None:
        self._writer.write_eof()


async def serve(
    reference: str, ports: Sequence[tuple[int, int]], ready: Callable[[int, int], None], report: Report
) -> None:
    """Serve each pair of a local port and a port in the sandbox, until cancelled.

    `ready` is given each pair once all are bound. `report` is told why a connection has failed.
    """
    sandbox = await AsyncSandbox.get(reference)
    with contextlib.ExitStack() as servers:
        bound = []
        for local, port in ports:
            await Tunnel.check(sandbox, port)
            relay = functools.partial(_relay, sandbox, port, report)
            try:
                server = await asyncio.start_server(relay, ADDRESS, local, limit=_READ_BYTES)
            except OSError as error:
                why = os.strerror(error.errno) if error.errno else error
                message = f"cannot listen on local port {local}: {why}; write 0:{port} for a free one"
                raise UnavailableError(message, code="local_port_taken") from error
            servers.callback(server.close)
            bound.append((server.sockets[0].getsockname()[1], port))
        for pair in bound:
            ready(*pair)
        await asyncio.Future()


async def _relay(
    sandbox: AsyncSandbox,
    port: int,
    report: Report,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    try:
        async with contextlib.aclosing(await Tunnel.open(sandbox, port)) as tunnel:
            await tunnel.relay(_Client(reader, writer))
        writer.close()
    except (TorporError, OSError, asyncio.CancelledError) as error:
        if isinstance(error, TorporError):
            report(error)
        # A reset, so that the client does not take a cut-off stream for a whole one.
        with contextlib.suppress(OSError):
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        writer.transport.abort()
