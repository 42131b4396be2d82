"""The master side of a pseudo-terminal, with what gVisor's line discipline leaves out.

gVisor sends no SIGWINCH. It turns Ctrl-C into a signal even in raw mode, leaves the character in
the input, and does not see it at all behind a line that nobody has read.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import re
import struct
import termios
from collections.abc import Callable, Iterator
from typing import Any

_TIOCGPTN, _TIOCSPTLCK = 0x80045430, 0x40045431
_SIGNAL_KEYS = (termios.VINTR, termios.VQUIT, termios.VSUSP)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_LOCAL, _KEYS = 3, 6  # places in what tcgetattr returns
_LINE = 4096
_TTY_DESCRIPTOR = 4095  # a descriptor that programs are unlikely to reach by themselves


@functools.cache
def tty_descriptor() -> int | None:
    """The descriptor on which a new session must inherit its terminal, where /dev/tty does not work.

    Older gVisor fails every open of /dev/tty. A link through /proc/self gives each process its own
    terminal, and nothing to one that has none. It is made only once a terminal is wanted, since a link
    that leads nowhere cannot be bound into a chroot.
    """
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError as error:
        if error.errno == errno.EIO:
            with contextlib.suppress(OSError):  # root may have mounted something there
                os.unlink("/dev/tty")
                os.symlink(f"/proc/self/fd/{_TTY_DESCRIPTOR}", "/dev/tty")
                return _TTY_DESCRIPTOR
    return None


class Terminal:
    def __init__(self, rows: int, cols: int, echo: Callable[[bytes], object]) -> None:
        """Open a pseudo-terminal. `echo` shows bytes as if it had printed them."""
        self.master = os.open("/dev/ptmx", os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        fcntl.ioctl(self.master, _TIOCSPTLCK, bytes(4))
        (number,) = struct.unpack("I", fcntl.ioctl(self.master, _TIOCGPTN, bytes(4)))
        self.path, self._echo = f"/dev/pts/{number}", echo
        self._kept: int | None = None
        self.resize(rows, cols)
        try:
            os.tcgetpgrp(self.master)
            self.is_complete = True
        except OSError:  # Linux answers this on a master
            self.is_complete = False

    def open_replica(self, flags: int = 0) -> int:
        return os.open(self.path, os.O_RDWR | os.O_NOCTTY | flags)

    def keep_replica(self) -> None:
        """Keep the replica open, for a caller that could not open it once another user owns the terminal."""
        self._kept = self.open_replica(os.O_NONBLOCK)

    def resize(self, rows: int, cols: int) -> None:
        """Set the window's size. Unless `is_complete`, the caller must send SIGWINCH."""
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, cols, 0, 0))

    def write(self, data: bytes) -> int:
        """Type some of `data`, and return how much."""
        if self.is_complete or not _CONTROL.search(data):
            return os.write(self.master, data)
        modes = termios.tcgetattr(self.master)
        keys = {modes[_KEYS][index] for index in _SIGNAL_KEYS}
        first = min((at for key in keys if (at := data.find(key)) >= 0), default=len(data))
        if first:
            return os.write(self.master, data[:first])
        if modes[_LOCAL] & termios.ISIG and data[0]:
            self._interrupt(data[:1], modes)
            return 1
        other = bytes([data[0] ^ 0x80])
        hidden = [other if index in _SIGNAL_KEYS else key for index, key in enumerate(modes[_KEYS])]
        with self._with_mode(modes, _KEYS, hidden):
            return os.write(self.master, data[:1])

    def _interrupt(self, key: bytes, modes: list[Any]) -> None:
        replica = self.open_replica(os.O_NONBLOCK) if self._kept is None else os.dup(self._kept)
        try:
            with contextlib.suppress(BlockingIOError):
                for _ in range(_LINE):
                    os.read(replica, _LINE)
            if not modes[_LOCAL] & termios.ICANON:
                os.write(self.master, key)
                with contextlib.suppress(BlockingIOError):
                    os.read(replica, 1)
                return
            erase = modes[_KEYS][termios.VERASE]
            with self._with_mode(modes, _LOCAL, modes[_LOCAL] & ~termios.ECHO):
                os.write(self.master, erase * _LINE)
            if modes[_LOCAL] & termios.ECHO:
                self._echo(b"^%c  " % (key[0] ^ 0x40))  # erasing the key rubs out the two spaces
            os.write(self.master, key + erase)
        finally:
            os.close(replica)

    @contextlib.contextmanager
    def _with_mode(self, modes: list[Any], place: int, value: object) -> Iterator[None]:
        changed: list[Any] = [*modes[:place], value, *modes[place + 1 :]]
        termios.tcsetattr(self.master, termios.TCSANOW, changed)
        changed = termios.tcgetattr(self.master)
        try:
            yield
        finally:
            if termios.tcgetattr(self.master) == changed:  # else the program has set its own meanwhile
                termios.tcsetattr(self.master, termios.TCSANOW, modes)
