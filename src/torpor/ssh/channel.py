"""An SSH channel as a duplex stream of bytes, in which a slow end holds the other back."""

from __future__ import annotations

import asyncio
from typing import Any

import asyncssh

ChannelType = asyncssh.SSHServerChannel[bytes] | asyncssh.SSHTCPChannel[bytes]


class ChannelPipe:
    """The callbacks that asyncssh makes for any channel, turned into `receive` and `send`."""

    _channel: ChannelType

    def __init__(self) -> None:
        self.closed = asyncio.Event()
        self._unread: list[bytes] = []
        self._ended_there = self._ended_here = False
        self._arrived, self._writable = asyncio.Event(), asyncio.Event()
        self._writable.set()

    async def receive(self) -> bytes:
        """All that has come since the last call, or b"" once the client has ended."""
        # Only ever resumed with nothing unread. Each resume gives the client a whole new window.
        if not self._unread:
            self._channel.resume_reading()
        while not (self._unread or self._ended_there):
            if self.closed.is_set():
                raise ConnectionResetError
            self._arrived.clear()
            await self._arrived.wait()
        self._channel.pause_reading()
        data, self._unread = b"".join(self._unread), []
        return data

    async def send(self, data: bytes, datatype: int | None = None) -> None:
        self._channel.write(data, datatype)
        await self._writable.wait()

    def end(self) -> None:
        self._ended_here = True
        self._channel.write_eof()

    def connection_made(self, chan: Any) -> None:
        self._channel = chan

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self._unread.append(data)
        self._arrived.set()

    def eof_received(self) -> bool:
        self._ended_there = True
        self._arrived.set()
        return True  # the other direction stays open

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        for event in (self.closed, self._arrived, self._writable):
            event.set()
