"""Waiting in a command that passes signals on.

Python runs a handler only between blocking calls, so one whose signal comes just before such a call would
wait for its end. The pipe here ends the wait in that case too.
"""

from __future__ import annotations

import functools
import os
import select
import signal
from collections.abc import Sequence


@functools.cache
def _pipe() -> int:
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    return woken


def handle(number: int, handler: signal._HANDLER) -> signal._HANDLER:
    """Install a handler whose signal ends `wait`, and return the former one."""
    _pipe()
    return signal.signal(number, handler)


def wait(readers: Sequence[int] = (), writers: Sequence[int] = ()) -> tuple[list[int], list[int]]:
    """Wait until a descriptor is ready or a signal has come. Returns the ready readers and writers."""
    readable, writable, _ = select.select([_pipe(), *readers], writers, [])
    if _pipe() in readable:
        readable.remove(_pipe())
        os.read(_pipe(), 4096)
    return readable, writable
