"""Joins a stream to a TCP connection. Both the daemon and the guest agent use it."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import struct
from collections.abc import Sequence

from .frames import MAX_PAYLOAD
from .streams import Stream


async def dial(
    port: int, addresses: Sequence[str] = ("127.0.0.1", "::1")
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
    for address in addresses:
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(address, port, limit=1 << 18)
            # TCP connects a socket to itself if the port that it is given is the one that it asks for.
            if writer.get_extra_info("sockname")[1] != port:
                return reader, writer
            writer.transport.abort()
    return None


def abort(writer: asyncio.StreamWriter) -> None:
    """Close with a reset, so that the program does not take a stream that was cut off for a whole one."""
    with contextlib.suppress(OSError):
        linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    writer.close()


async def splice_or_reset(stream: Stream, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Like `splice`, but the program gets a reset unless the stream brought all of its bytes."""
    try:
        await splice(stream, reader, writer)
    finally:
        if not stream.peer_ended:
            abort(writer)


async def splice(stream: Stream, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Copy both ways until both have ended, passing on a half-close. A failure resets both sides."""

    async def outward() -> None:
        while data := await reader.read(MAX_PAYLOAD):
            await stream.send(data)
        stream.end()

    sending = asyncio.ensure_future(outward())
    # A connection that fails must not leave the other direction waiting.
    sending.add_done_callback(
        lambda task: None if task.cancelled() or not task.exception() else stream.reset()
    )
    try:
        async for data in stream:
            writer.write(data)
            await writer.drain()
        with contextlib.suppress(OSError, RuntimeError):
            writer.write_eof()
        closed = asyncio.ensure_future(stream.result())
        closed.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            await asyncio.wait([sending, closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            closed.cancel()
    except Exception:
        stream.reset()
    finally:
        sending.cancel()
        writer.close()
