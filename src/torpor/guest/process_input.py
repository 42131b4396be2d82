"""Writes a process's stdin without blocking."""

from __future__ import annotations

import asyncio
import os
import termios
from collections.abc import Callable

from .terminal import Terminal


class InputQueue:
    """Input that the process has yet to read. `on_change` is called after each attempt to write."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.backlog = bytearray()
        self.ending = False  # the pipe closes once the backlog is written
        self.descriptor: int | None = None
        self._terminal: Terminal | None = None
        self._on_change, self._loop = on_change, asyncio.get_running_loop()

    def attach(self, descriptor: int, terminal: Terminal | None, data: bytes) -> None:
        """Take over a non-blocking descriptor, and queue `data` for the next `write` or `end`."""
        self.descriptor, self._terminal = descriptor, terminal
        self.backlog, self.ending = bytearray(data), False

    def write(self, data: bytes = b"") -> None:
        """Queue `data`, and write as much of the backlog as the process takes."""
        if self.descriptor is None:
            return
        self.backlog += data
        try:
            while self.backlog:
                piece = bytes(self.backlog[:65536])
                count = self._terminal.write(piece) if self._terminal else os.write(self.descriptor, piece)
                del self.backlog[:count]
        except BlockingIOError:
            self._loop.add_writer(self.descriptor, self.write)
        except (OSError, termios.error):
            self.close()
        else:
            self._loop.remove_writer(self.descriptor)
            if self.ending:
                self.close()
        self._on_change()

    def end(self) -> None:
        """Signal the end of input after the backlog."""
        if self.descriptor is None:
            return
        if self._terminal:  # a terminal has no end, only the key that stands for one
            unfinished_line = self.backlog[-1:] not in b"\r\n"
            self.backlog += termios.tcgetattr(self.descriptor)[6][termios.VEOF] * (1 + unfinished_line)
        else:
            self.ending = True
        self.write()

    def close(self) -> None:
        if self.descriptor is not None:
            self._loop.remove_writer(self.descriptor)
            os.close(self.descriptor)
            self.descriptor, self.backlog = None, bytearray()
