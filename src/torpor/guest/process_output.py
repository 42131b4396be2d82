"""Reads a process's stdout and stderr, no faster than its readers take them."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import time
from collections.abc import Callable

from .output import KEPT_BYTES, SEGMENT, Output

_PIPE_SIZE = 1 << 20
_READ_BYTES = _PIPE_SIZE // 4
_STALLED_SECONDS = 2.0  # how long a process waits for a reader that is not its owner and reads nothing
_BURST_BYTES, _BURST_SECONDS, _GATHER_SECONDS = 16 << 10, 0.01, 0.002


class Reader:
    """A client's place in the output. An owner always holds the process back; others only while they read."""

    def __init__(self, offset: int, is_owner: bool) -> None:
        self.offset, self.is_owner, self.moved_at = offset, is_owner, time.monotonic()


class OutputCollector:
    """Passes what a process prints to `record`, which must append it to `output`."""

    def __init__(self, output: Output, record: Callable[[int, bytes], None], *, is_terminal: bool) -> None:
        self.readers: set[Reader] = set()
        self._output, self._record, self._is_terminal = output, record, is_terminal
        self._loop = asyncio.get_running_loop()
        self._sources: dict[int, int] = {}  # descriptor -> STDOUT or STDERR
        self._held: asyncio.TimerHandle | None = None  # set while reading is on hold
        self._gathering = False  # whether that hold is a short one, which no reader ends
        self._burst = 0.0, 0  # when it began, and the offset then

    def attach(self, sources: dict[int, int]) -> None:
        """Start reading these non-blocking descriptors, and close each at its end."""
        self._sources = sources
        self._listen()

    def detach(self) -> None:
        """Record what the exited process wrote. What its children write later is discarded."""
        if self._held is not None:
            self._held.cancel()
        sources, self._sources, self._held = self._sources, {}, None
        for descriptor, kind in sources.items():
            data, budget = None, _PIPE_SIZE
            while budget > 0 and (data := read_some(descriptor)):
                self._record(kind, data)
                budget -= len(data)
            if data == b"":
                self._loop.remove_reader(descriptor)
                os.close(descriptor)
            else:
                self._loop.add_reader(descriptor, _discard, descriptor)

    def reader_moved(self) -> None:
        if self._held is not None and not self._gathering and not self._must_wait(margin=SEGMENT // 2):
            self._held.cancel()
            self._listen()

    def _listen(self) -> None:
        self._held = None
        for descriptor in self._sources:
            self._loop.add_reader(descriptor, self._readable, descriptor)

    def _readable(self, descriptor: int) -> None:
        if self._must_wait():
            self._hold(_STALLED_SECONDS)
        elif data := read_some(descriptor):
            self._record(self._sources[descriptor], data)
            if not self._is_terminal and len(data) < _READ_BYTES and self._is_bursting():
                # Each piece costs a turn here, in the daemon and in the client, so let more of it gather.
                with contextlib.suppress(OSError):
                    fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
                self._hold(_GATHER_SECONDS)
        elif data is not None:
            self._loop.remove_reader(descriptor)
            del self._sources[descriptor]
            os.close(descriptor)

    def _is_bursting(self) -> bool:
        if (now := time.monotonic()) > self._burst[0] + _BURST_SECONDS:
            self._burst = now, self._output.end
        return self._output.end > self._burst[1] + _BURST_BYTES

    def _hold(self, seconds: float) -> None:
        for source in self._sources:
            self._loop.remove_reader(source)
        self._held, self._gathering = self._loop.call_later(seconds, self._listen), seconds < _STALLED_SECONDS

    def _must_wait(self, margin: int = 0) -> bool:
        end, lately = self._output.end + margin, time.monotonic() - _STALLED_SECONDS
        return any(
            end - reader.offset > SEGMENT
            if reader.is_owner
            else end - reader.offset > KEPT_BYTES - SEGMENT and reader.moved_at > lately
            for reader in self.readers
        )


def read_some(descriptor: int) -> bytes | None:
    """Read without blocking. None if there is nothing yet, and b"" at the end."""
    try:
        return os.read(descriptor, _READ_BYTES)
    except BlockingIOError:
        return None
    except OSError:  # how a terminal reports its end
        return b""


def _discard(descriptor: int) -> None:
    if read_some(descriptor) == b"":
        asyncio.get_running_loop().remove_reader(descriptor)
        os.close(descriptor)
