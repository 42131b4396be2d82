"""The guest agent's side of the spawner, a process that root may kill or stop at any moment."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import marshal
import os
import select
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Sequence

from . import spawner as wire
from .agent import agent

_ATTEMPTS = 3
_MAX_WAITS = 120  # waits of a second each; they are counted, since the clock jumps over a pause
_PROTECTED = b"-999"


class Spawner:
    def __init__(self) -> None:
        self.pid = 0
        self._socket: socket.socket | None = None
        self._oom_score: int | None = None

    def protect_from_oom_killer(self) -> None:
        """Have a kernel that runs out of memory kill any other process."""
        self._oom_score = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
        os.write(self._oom_score, _PROTECTED)

    @contextlib.contextmanager
    def _unprotected(self) -> Iterator[None]:
        """Drop the OOM protection inside the block, so that a child does not inherit it."""
        if self._oom_score is not None:
            os.write(self._oom_score, b"0")
        try:
            yield
        finally:
            if self._oom_score is not None:
                os.write(self._oom_score, _PROTECTED)

    def start(self) -> socket.socket:
        """Start the spawner unless it is running, and return the socket to it."""
        if self._socket is None:
            ours, theirs = socket.socketpair()
            with theirs, self._unprotected():
                self.pid = os.posix_spawn(
                    sys.executable,
                    [sys.executable, "-IS", wire.__file__],
                    {},
                    file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)],
                    setsid=True,
                    setsigmask=signal.valid_signals(),
                )
            ours.setblocking(False)
            self._socket = ours
            asyncio.get_running_loop().add_reader(ours, self._take_exits)
        return self._socket

    def wait_until_ready(self) -> None:
        """Wait for the spawner's answer to a request that starts nothing, since it names no folder."""
        with contextlib.suppress(OSError):
            self.spawn((b"", [], {}, b"", (0, 0, ()), {}, []), [2], lambda: None)

    def resume(self) -> None:
        """Undo a SIGSTOP, which would hold back every command's start and end."""
        if self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGCONT)

    def spawn(
        self, request: tuple[object, ...], descriptors: Sequence[int], find: Callable[[], int | None]
    ) -> int:
        """Start a command and return its pid. `find` looks for it if the spawner dies without answering."""
        body = marshal.dumps(request)  # type: ignore[arg-type]
        for _ in range(_ATTEMPTS):
            link = self.start()
            try:
                kind, pid, number = self._exchange(link, body, descriptors)
            except (ConnectionError, TimeoutError):
                self._discard()
                if found := find():
                    return found
            else:
                if kind == wire.FAILED:
                    raise OSError(number, os.strerror(number))
                return pid
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    def _exchange(self, link: socket.socket, body: bytes, descriptors: Sequence[int]) -> tuple[int, int, int]:
        """Send a request and block for the answer, so that starts are ordered and no exit is missed."""
        unsent = wire.LENGTH.pack(len(body)) + body
        unsent = unsent[socket.send_fds(link, [unsent], descriptors) :]
        poll, waits = select.poll(), 0
        while waits < _MAX_WAITS:
            poll.register(link, select.POLLIN | (select.POLLOUT if unsent else 0))
            if not poll.poll(1000):
                waits += 1
                self.resume()
            elif answer := self._read(link):
                return answer
            elif unsent:
                with contextlib.suppress(BlockingIOError):
                    unsent = unsent[link.send(unsent) :]
        raise TimeoutError

    def _read(self, link: socket.socket) -> tuple[int, int, int] | None:
        """Pass on reported exits, and return the answer to a request if one comes."""
        with contextlib.suppress(BlockingIOError):
            while data := link.recv(wire.REPORT.size):
                kind, pid, number = wire.REPORT.unpack(data)
                if kind != wire.EXITED:
                    return kind, pid, number
                agent.child_ended(pid, number)
            raise ConnectionResetError
        return None

    def _take_exits(self) -> None:
        try:
            if self._socket is not None:
                self._read(self._socket)
        except ConnectionError:
            self._discard()

    def _discard(self) -> None:
        """Kill and reap the spawner. The commands that it had started become the guest agent's children."""
        link, pid, self._socket, self.pid = self._socket, self.pid, None, 0
        assert link is not None
        with contextlib.suppress(ChildProcessError):  # it has been reaped, and its pid may be another's
            if not os.waitpid(pid, os.WNOHANG)[0]:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        with link, contextlib.suppress(ConnectionError):
            asyncio.get_running_loop().remove_reader(link)
            while self._read(link):
                pass


spawner = Spawner()


def program_pids() -> list[int]:
    """The pid of every process but the guest agent and its spawner."""
    return [
        pid for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))) if pid not in (1, spawner.pid)
    ]
