"""A pair of non-blocking descriptors on the event loop. Both ends of the channel use it."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator

_READ_BYTES = 1 << 20


class Pipe:
    """Calls `received` with bytes as they come, and with b"" once at the end. It closes no descriptor."""

    def __init__(self, reader: int, writer: int, received: Callable[[bytes], None]) -> None:
        self._reader, self._writer, self._received = reader, writer, received
        self._loop = asyncio.get_running_loop()
        self._queue: deque[memoryview] = deque()
        self._closed = self._suspended = False
        self.queued_bytes = 0
        self._loop.add_reader(reader, self._read)

    def write(self, data: bytes) -> None:
        if not self._closed:
            self._queue.append(memoryview(data))
            self.queued_bytes += len(data)
            if len(self._queue) == 1 and not self._suspended and not self._flush():
                self._loop.add_writer(self._writer, self._writable)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Queue writes inside the block, and send them after it."""
        self._suspended = True
        if not self._closed:
            self._loop.remove_writer(self._writer)
        try:
            yield
        finally:
            self._suspended = False
            if not self._closed and not self._flush():
                self._loop.add_writer(self._writer, self._writable)

    def discard(self) -> None:
        """Drop what has not been written yet, even the rest of a frame."""
        if self._queue:
            self._queue.clear()
            self.queued_bytes = 0
            self._loop.remove_writer(self._writer)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.discard()
            self._loop.remove_reader(self._reader)

    def _flush(self) -> bool:
        while self._queue:
            try:
                count = os.write(self._writer, self._queue[0])
            except BlockingIOError:
                return False
            except OSError:
                count = len(self._queue[0])  # the peer is gone, and the reader will say so
            self.queued_bytes -= count
            if count < len(self._queue[0]):
                self._queue[0] = self._queue[0][count:]
                return False
            self._queue.popleft()
        return True

    def _writable(self) -> None:
        if self._flush():
            self._loop.remove_writer(self._writer)

    def _read(self) -> None:
        try:
            data = os.read(self._reader, _READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
        self._received(data)
