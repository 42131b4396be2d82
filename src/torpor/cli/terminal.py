"""Joining this terminal to a process's."""

from __future__ import annotations

import contextlib
import os
import re
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from concurrent.futures import Future

from torpor.cli.output import printable
from torpor.errors import InvalidError, TorporError
from torpor.sdk.blocking import Process
from torpor.sdk.processes import ProcessInfo
from torpor.sdk.terminal import Terminal

# Requests for the cursor's place, the terminal's kind, a mode, a colour or the clipboard. If scrollback
# repeated them, the answers would be typed into the shell.
_QUERIES = re.compile(rb"\x1b\[(\??[56]n|[>=]?0?c|\??\d+\$p|>0?q|\?u)|\x1b\][\d;a-z]+;\?(\x07|\x1b\\)")
# Undoes what a full-screen program may have left on: colours, a hidden cursor, the mouse, bracketed paste,
# and the second screen. Leaving that screen restores the cursor, so it is saved first.
_RESET = b"\x1b[0m\x1b[?25h\x1b[?1000;1002;1003;1006l\x1b[?2004l\x1b[?1l\x1b>\x1b7\x1b[?1047l\x1b8"
_LEAVING = (signal.SIGHUP, signal.SIGTERM)


def parse_key(name: str) -> bytes | None:
    if name.lower() == "none":
        return None
    if found := re.fullmatch(r"(?:ctrl[-+]|c-|\^)([@-_])", name, re.IGNORECASE | re.ASCII):
        return bytes([ord(found[1].upper()) ^ 0x40])
    raise InvalidError(f"{name[:40]!r} is not a detach key; write it like ctrl-] or ctrl-q, or `none`")


def size() -> tuple[int, int]:
    for descriptor in (1, 0):
        with contextlib.suppress(OSError):
            cols, rows = os.get_terminal_size(descriptor)
            if rows and cols:
                return rows, cols
    return 24, 80


def write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:  # another program has left a shared descriptor non-blocking
            select.select([], [descriptor], [])


def tell(text: str) -> None:
    with contextlib.suppress(OSError):
        write_all(2, f"[torpor: {printable(text)}]\r\n".encode())


def attach(
    process: Process, detach_key: bytes | None, *, is_new: bool = False, owner: bool = False
) -> ProcessInfo | None:
    """Attach until the process ends, and return it; or None on a detach. Only a new process gets our EOF."""
    info, reported = process.last_info, set[str]()
    ended: Future[None] = Future()
    woken, wake = os.pipe()
    os.set_blocking(wake, False)

    def refused(error: TorporError) -> None:
        if error.code not in reported | {"process_finished"}:
            tell(f"input was dropped: {error}")
        reported.add(error.code)

    terminal = Terminal(process, 0 if is_new else None, owner=owner, on_refusal=refused)

    def show() -> None:
        try:
            for data in terminal.output():
                old = 0 if is_new else max(0, info.output_end - (terminal.offset - len(data)))
                write_all(1, _QUERIES.sub(b"", data[:old]) + data[old:])
                reported.clear()
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)
        terminal.close()
        os.write(wake, b"\0")

    raw = info.pty and os.isatty(0)
    with _signals(wake), _raw() if raw else contextlib.nullcontext():
        threading.Thread(target=show, daemon=True).start()
        if raw and not is_new:
            terminal.resize(*size())
        _type(terminal, woken, detach_key if raw else None, has_size=info.pty, ends_input=is_new)
        terminal.close()
        with contextlib.suppress(TimeoutError):  # it may be stuck on a terminal that takes no output
            ended.result(timeout=2)
        if raw and terminal.ending is None and os.isatty(1):
            write_all(1, _RESET + b"\r\n")
    return terminal.ending


def _type(terminal: Terminal, woken: int, detach_key: bytes | None, has_size: bool, ends_input: bool) -> None:
    """Pass on keys and resizes until the output ends or the user leaves."""
    sources = [woken] if sys.stdin is None else [woken, 0]
    while True:
        ready = select.select(sources, [], [])[0]
        for number in os.read(woken, 64) if woken in ready else b"":
            if number == signal.SIGWINCH:
                if has_size:
                    terminal.resize(*size())
            elif number == signal.SIGINT and has_size and ends_input:
                terminal.write(b"\x03")
            else:
                return
        if 0 in ready:
            data = b""
            with contextlib.suppress(OSError):  # how a terminal that has hung up reads
                data = os.read(0, 65536)
            typed, leaving, _ = data.partition(detach_key) if detach_key else (data, b"", b"")
            if typed:
                terminal.write(typed)
            if leaving or (not data and detach_key):
                return
            if not data:
                sources.remove(0)
                if ends_input:
                    terminal.end_input()


@contextlib.contextmanager
def _signals(wake: int) -> Iterator[None]:
    """Inside the block, a resize or an ending signal only writes its number to `wake`."""
    numbers = (signal.SIGWINCH, signal.SIGINT, *_LEAVING)
    former = {number: signal.signal(number, lambda *_: None) for number in numbers}
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(-1)
        for number, handler in former.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _raw() -> Iterator[None]:
    modes = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, modes)
