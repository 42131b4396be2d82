"""Running a command in a sandbox as if it were local: its output, its input and its signals."""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from torpor.cli import output
from torpor.errors import TorporError
from torpor.sdk.blocking import Process, Sandbox
from torpor.sdk.processes import Chunk, OutputTail, ProcessInfo

TIMED_OUT = 124
_PASSED_ON = [  # Windows has only the first two
    each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
]
_SIGKILL, _SIGPIPE = 9, 13  # as the guest numbers them
_SIGNALS_BEFORE_KILL = 2  # signals that are passed on before the next one kills
_BLOCK = 1 << 20
_COMPARING_SECONDS = 1


def exit_code(info: ProcessInfo) -> int:
    if info.timed_out:
        print("torpor: the command timed out and was killed", file=sys.stderr)
    elif info.reason and info.killed_for != "signal":  # that signal is usually the user's own Ctrl-C
        print(f"torpor: {info.reason}", file=sys.stderr)
    return TIMED_OUT if info.timed_out else 1 if info.exit_code is None else info.exit_code


def show(chunk: Chunk) -> None:
    target = sys.stdout if chunk.stream == "stdout" else sys.stderr
    target.buffer.write(chunk.data)
    target.buffer.flush()


def follow(sandbox: Sandbox, command: str | list[str], *, piped: bool, as_json: bool, **options: Any) -> int:
    """Run a command in the foreground, and return the code to exit with."""
    key = options.get("idempotency_key")
    fed: Future[None] = Future()
    started: Future[Process] = Future()
    tail = OutputTail()
    with _passing_signals(started):
        for item in sandbox.exec_stream(command, keep_stdin=piped, **options):
            if isinstance(item, ProcessInfo):
                info = item
                if not started.done():
                    started.set_result(Process(sandbox._client, sandbox._path, vars(info)))
                    if piped:
                        threading.Thread(target=_feed, args=[started.result(), key, fed], daemon=True).start()
                    if piped and key and info.state == "exited":
                        fed.result()  # the first call's output is not shown for other input
            elif as_json:
                tail.add(item)
            else:
                try:
                    show(item)
                except BrokenPipeError:
                    started.result().kill(_SIGPIPE)
                    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit fails too
                    return 128 + _SIGPIPE
    if piped and key:
        with contextlib.suppress(TimeoutError):  # the command has no need of an input that is still open
            fed.result(_COMPARING_SECONDS)
    if as_json:
        result = tail.result(info)
        names = ("exit_code", "stdout", "stderr", "timed_out", "truncated")
        output.print_json({name: getattr(result, name) for name in names})
    return exit_code(info)


def _read(most: int) -> bytes:
    while True:
        try:
            return os.read(0, most)
        except BlockingIOError:
            select.select([0], [], [])
        except OSError:
            return b""


def _read_block() -> bytes:
    block = bytearray()
    while len(block) < _BLOCK and (data := _read(_BLOCK - len(block))):
        block += data
    return bytes(block)


def _feed(process: Process, key: str | None, fed: Future[None]) -> None:
    """Pass stdin to the process.

    With a key it goes in whole blocks, so that a retry makes the same writes.
    """
    try:
        for number in itertools.count():
            data = _read_block() if key else _read(_BLOCK)
            last = len(data) < _BLOCK if key else not data
            _deliver(process, data, last, key and f"{key}/stdin/{number}")
            if last:
                break
    except TorporError as error:
        if error.code == "idempotency_key_reused":
            return fed.set_exception(error)
        if error.code not in ("process_finished", "stdin_closed"):
            print(f"torpor: the input was cut off: {error}", file=sys.stderr)
    fed.set_result(None)


def _deliver(process: Process, data: bytes, last: bool, key: str | None) -> None:
    """Write input, and retry for as long as the sandbox is paused."""
    while True:
        try:
            return process.write(data, close=last, idempotency_key=key)
        except TorporError as error:
            if error.code != "sandbox_paused":
                raise
        time.sleep(0.5)


@contextlib.contextmanager
def _passing_signals(started: Future[Process]) -> Iterator[None]:
    """Inside the block, pass signals on to the process.

    A thread learns of them from the wakeup socket. A handler would be late, since it runs only in the main
    thread, which may have just begun a long wait for output.
    """
    wanted = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    woken, wake = socket.socketpair()  # Windows takes no pipe
    wake.setblocking(False)
    unreachable, handled = threading.Event(), itertools.count(1)

    def send(number: int, kill: bool) -> None:
        try:
            started.result(timeout=10).kill(_SIGKILL if kill else number)
        except (TorporError, TimeoutError) as error:
            if not unreachable.is_set():
                print(f"torpor: the command could not be signalled and may go on: {error}", file=sys.stderr)
                unreachable.set()
                os.kill(os.getpid(), number)

    def listen() -> None:
        with woken:
            numbers = (data[0] for data in iter(lambda: woken.recv(1), b"") if data[0] in wanted)
            for count, number in enumerate(numbers, 1):
                kill = count > _SIGNALS_BEFORE_KILL
                threading.Thread(target=send, args=[number, kill], daemon=True).start()

    def give_up(number: int, _: object) -> None:
        if unreachable.is_set() or next(handled) > _SIGNALS_BEFORE_KILL + 1:
            raise SystemExit(128 + number)

    threading.Thread(target=listen, daemon=True).start()
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    former = {number: signal.signal(number, give_up) for number in wanted}
    try:
        yield
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(-1)
        wake.close()
