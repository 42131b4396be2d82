"""Joins a stream to a TCP connection. Both the daemon and the guest agent use it."""

from __future__ import annotations

import asyncio
import contextlib

from .frames import MAX_PAYLOAD
from .streams import Stream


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
