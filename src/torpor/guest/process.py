"""One command that the daemon has started: its pipes, its readers, its time limit and its restarts."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import hashlib
import os
import signal
import termios
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import spawning, startup, users
from .agent import agent
from .digest import Digest
from .output import KEPT_BYTES, SEGMENT, STDERR, STDOUT, Output
from .quiesce import files_lock
from .streams import CallError
from .terminal import Terminal

IMAGE_START = "start"  # the id of an image's start command
MAX_WRITE = 1 << 20
_WRITES_REMEMBERED = 256
_PIPE_SIZE = 1 << 20
_READ_BYTES = _PIPE_SIZE // 4
_PATIENCE = 2.0  # seconds that a process waits for an onlooker who reads nothing
_TICK = 0.25
_BURST_BYTES, _BURST_SECONDS, _GATHER_SECONDS = 16 << 10, 0.01, 0.002
_FIRST_DELAY, _LAST_DELAY, _HEALTHY = 0.1, 30.0, 10.0


@dataclass(eq=False)
class Reader:
    """An owner holds the process back as a pipe would. Others do only while they keep reading."""

    offset: int
    is_owner: bool
    moved_at: float = field(default_factory=time.monotonic)


class Process:
    def __init__(self, spec: dict[str, Any], on_change: Callable[[Process], None]) -> None:
        """`on_change` is called when the output has grown on disk, and at the end."""
        self.spec, self.id, self.name = spec, str(spec["id"]), spec.get("name")
        self.output = Output()
        self.readers: set[Reader] = set()
        self.state = "restarting"  # or running, or exited
        self.pid = self.restarts = 0
        self.exit_code: int | None = None
        self.timed_out = False
        self.has_input = False  # a terminal's output then holds what somebody typed
        self._signal: int | None = None
        self.is_service = bool(spec.get("service"))  # until it is killed
        self.started_at, self.ended_at = time.time(), 0.0
        self._on_change, self._loop = on_change, asyncio.get_running_loop()
        self._mark = next(spawning.marks)
        self._user, self._cwd = "", ""
        self._size = (spec.get("rows") or 24, spec.get("cols") or 80)
        self._terminal: Terminal | None = None
        self._sources: dict[int, int] = {}  # descriptor -> STDOUT or STDERR
        self._held: asyncio.TimerHandle | None = None
        self._gathering = False  # whether that hold is a short one, which no reader ends
        self._burst = 0.0, 0  # when it began, and the offset then
        self._input: int | None = None
        self._backlog = bytearray()
        self._input_ends = False
        self._writes: dict[str, bytes] = {}  # by key, a digest of each of the latest
        self._changed = asyncio.Event()
        self.recovery = ""  # the latest that rewound it
        self.markers: list[range] = []  # where each recovery has marked its output
        self.printed = Digest() if agent.config.get("recover") else None  # without the markers

    def describe(self) -> dict[str, Any]:
        command = self.spec.get("command")
        return {
            "id": self.id,
            "name": self.name,
            "pid": self.pid,
            "command": command[:4096] if isinstance(command, str) else [a[:256] for a in command or ()][:64],
            "user": self._user,
            "cwd": self._cwd,
            "pty": bool(self.spec.get("pty")),
            "service": bool(self.spec.get("service")),
            "background": bool(self.spec.get("background")),
            "state": self.state,
            "exit_code": self.exit_code if self.state == "exited" else None,
            "timed_out": self.timed_out,
            "signal": self._signal,
            "restarts": self.restarts,
            "started_at": self.started_at,
            "ended_at": self.ended_at or None,
            "output_start": self.output.start,
            "output_end": self.output.end,
            "generation": f"{agent.config.get('generation')}{self.recovery}",
            "printed": self.printed and str(self.printed),
        }

    def mark_recovered(self, recovery: str) -> None:
        marker = b"\r\n[torpor: recovered]\r\n" if self.spec.get("pty") else b"[torpor: recovered]\n"
        self.recovery = f".{recovery}"
        self.markers.append(range(self.output.end, self.output.end + len(marker)))
        self._append(STDOUT if self.spec.get("pty") else STDERR, marker)

    async def change(self) -> None:
        await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def start(self, stdin: bytes = b"", *, persist: bool = False) -> None:
        """Raises if the command cannot start, unless a service is to `persist` and try again."""
        agent.background(self._supervise(self._relaunch() if persist else self._launch(stdin)))
        if self.is_service or self.id == IMAGE_START:
            startup.expect(self, until_answered=self.is_service and not persist)

    def fail(self, why: str) -> None:
        """End without ever having run."""
        self._record(STDERR, f"torpor: {why}\n".encode(errors="replace"))
        self.state, self.exit_code, self.ended_at = "exited", 1, time.time()

    def _launch(self, stdin: bytes = b"") -> asyncio.Future[int]:
        spec, user = self.spec, users.resolve(self.spec.get("user"))
        command = spec.get("command")
        self._user, self._cwd = user.name, spawning.folder_for(user, spec.get("cwd"))
        env = spawning.environment(user, spec.get("env") or {})
        if command is None:
            command = [
                next(s for s in (user.shell, "/bin/bash", "/bin/sh") if _is_shell(s) or s == "/bin/sh")
            ]
        env["PWD"] = self._cwd
        if spec.get("pty"):
            env.setdefault("TERM", "xterm-256color")
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            try:
                with spawning.acting_as(user):  # so that the user can open /dev/stdout and the like
                    stdio, sink, sources = self._connect(theirs, ours)
            except OSError as error:
                raise spawning.start_error("the command", error) from None
            path = self._terminal.path if self._terminal else None
            self.pid = spawning.launch(
                command, user=user, cwd=self._cwd, env=env, stdio=stdio, mark=self._mark, terminal=path
            )
            ours.pop_all()
        self.state, self._sources, self._input = "running", sources, sink
        for descriptor in (sink, *sources):
            os.set_blocking(descriptor, False)
        self._listen()
        self._backlog, self._input_ends = bytearray(stdin), False
        self.has_input |= bool(stdin)
        if spec.get("keep_stdin"):
            self._feed()
        else:
            self.end_input()
        self._notify()
        return agent.watch_child(self.pid)

    def _connect(
        self, theirs: contextlib.ExitStack, ours: contextlib.ExitStack
    ) -> tuple[list[int], int, dict[int, int]]:
        """The child's three descriptors, then the agent's for input and for output."""

        def own(stack: contextlib.ExitStack, descriptor: int) -> int:
            stack.callback(os.close, descriptor)
            return descriptor

        if self.spec.get("pty"):
            terminal = self._terminal = Terminal(*self._size, echo=lambda data: self._record(STDOUT, data))
            sink = own(ours, terminal.master)
            return [own(theirs, terminal.open_replica())] * 3, sink, {own(ours, os.dup(sink)): STDOUT}
        reading, writing = os.pipe()
        stdio, sink, sources = [own(theirs, reading)], own(ours, writing), {}
        for kind in (STDOUT, STDERR):
            reading, writing = os.pipe()
            stdio.append(own(theirs, writing))
            sources[own(ours, reading)] = kind
        return stdio, sink, sources

    def _relaunch(self) -> asyncio.Future[int] | None:
        try:
            return self._launch()
        except CallError as error:
            self._record(STDERR, f"torpor: {error.message}\n".encode(errors="replace"))
            self.exit_code = 127
            return None

    async def _supervise(self, status: asyncio.Future[int] | None) -> None:
        delay = _FIRST_DELAY
        while True:
            began = time.monotonic()
            if status is not None:
                if self.spec.get("timeout") and not await within(status, self.spec["timeout"]):
                    self.timed_out = True
                    await spawning.kill_family(self._mark, self.pid)
                self.exit_code = spawning.exit_code(ending := await status)
                self._signal = os.WTERMSIG(ending) if os.WIFSIGNALED(ending) else None
                self._disconnect()
            if not self.is_service:
                break
            self.state = "restarting"
            startup.expect(self)
            self._notify()
            await spawning.kill_family(self._mark, None)  # a leftover worker would hold the port
            delay = _FIRST_DELAY if time.monotonic() - began > _HEALTHY else delay
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    while self.is_service:
                        await self.change()
            async with files_lock:  # nothing may start while the files are being saved
                pass
            if not self.is_service:
                break
            delay, self.restarts = min(delay * 2, _LAST_DELAY), self.restarts + 1
            status = self._relaunch()
            startup.expect(self)
        startup.forget(self)
        self.state, self.ended_at = "exited", time.time()
        self._notify()
        self._on_change(self)

    async def signal(self, number: int) -> None:
        """SIGKILL goes to every descendant and is waited for. Other signals go to the process group."""
        self._notify()
        if number == signal.SIGKILL:
            await spawning.kill_family(self._mark, self.pid if self.state == "running" else None)
            while self.state != "exited":
                await self.change()
        elif self.state == "running":
            spawning.send(-self.pid, number)

    def resize(self, rows: int, cols: int) -> None:
        if not self.spec.get("pty"):
            raise CallError("not_a_terminal", f"process {self.id} has no terminal; spawn it with pty=True")
        self._require_alive()
        self._size = rows, cols
        if self._terminal and self._input is not None:
            self._terminal.resize(rows, cols)
            if not self._terminal.is_complete:  # nor does gVisor tell which group is in the foreground
                spawning.send_to_session(self.pid, signal.SIGWINCH)

    # Output

    def _listen(self) -> None:
        self._held = None
        for descriptor in self._sources:
            self._loop.add_reader(descriptor, self._readable, descriptor)

    def _record(self, kind: int, data: bytes) -> None:
        if self.printed is not None:
            self.printed.add(kind - STDOUT, data)
        self._append(kind, data)

    def _append(self, kind: int, data: bytes) -> None:
        segments = -(-self.output.stored // SEGMENT)
        self.output.append(kind, data)
        self._notify()
        if self.output.stored > segments * SEGMENT:
            self._on_change(self)

    def _readable(self, descriptor: int) -> None:
        if self._must_wait():
            self._hold(_PATIENCE)
        elif data := read_some(descriptor):
            self._record(self._sources[descriptor], data)
            if not self._terminal and len(data) < _READ_BYTES and self._is_bursting():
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
            self._burst = now, self.output.end
        return self.output.end > self._burst[1] + _BURST_BYTES

    def _hold(self, seconds: float) -> None:
        for source in self._sources:
            self._loop.remove_reader(source)
        self._held, self._gathering = self._loop.call_later(seconds, self._listen), seconds < _PATIENCE

    def _must_wait(self, margin: int = 0) -> bool:
        end, lately = self.output.end + margin, time.monotonic() - _PATIENCE
        return any(
            end - reader.offset > SEGMENT
            if reader.is_owner
            else end - reader.offset > KEPT_BYTES - SEGMENT and reader.moved_at > lately
            for reader in self.readers
        )

    def reader_moved(self) -> None:
        if self._held is not None and not self._gathering and not self._must_wait(margin=SEGMENT // 2):
            self._held.cancel()
            self._listen()

    def _disconnect(self) -> None:
        """Keep what the main process wrote. A child that still holds a pipe writes into the void."""
        self._close_input()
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

    # Input

    def _require_alive(self) -> None:
        if self.state == "exited":
            message = f"process {self.id} has finished with code {self.exit_code}; start a new one"
            raise CallError("process_finished", message, "ConflictError")

    async def write(self, data: bytes, key: str, *, last: bool) -> None:
        """Queue all of `data` or none. A `key` seen lately means that it has been queued already."""
        digest = hashlib.sha256(data).digest() + bytes([last])
        while key not in self._writes:
            if last and not data:
                break
            self._require_alive()
            if self.state == "running" and (self._input is None or self._input_ends):
                raise CallError("stdin_closed", f"the input of process {self.id} is closed", "ConflictError")
            if self.state == "running" and len(self._backlog) < MAX_WRITE:
                self._backlog += data
                self.has_input = True
                self._feed()
                break
            await self.change()
        if self._writes.setdefault(key, digest) != digest:
            message = "this idempotency key was used for other input; use a new key"
            raise CallError("idempotency_key_reused", message, "ConflictError")
        if len(self._writes) > _WRITES_REMEMBERED:
            del self._writes[next(iter(self._writes))]
        if last:
            self.end_input()

    def end_input(self) -> None:
        if self._input is None:
            return
        if self._terminal:  # a terminal has no end, only the key that stands for one
            unfinished_line = self._backlog[-1:] not in b"\r\n"
            self._backlog += termios.tcgetattr(self._input)[6][termios.VEOF] * (1 + unfinished_line)
        else:
            self._input_ends = True
        self._feed()

    def _feed(self) -> None:
        if self._input is None:
            return
        try:
            while self._backlog:
                piece = bytes(self._backlog[:65536])
                count = self._terminal.write(piece) if self._terminal else os.write(self._input, piece)
                del self._backlog[:count]
        except BlockingIOError:
            self._loop.add_writer(self._input, self._feed)
        except (OSError, termios.error):
            self._close_input()
        else:
            self._loop.remove_writer(self._input)
            if self._input_ends:
                self._close_input()
        self._notify()

    def _close_input(self) -> None:
        if self._input is not None:
            self._loop.remove_writer(self._input)
            os.close(self._input)
            self._input, self._backlog = None, bytearray()


def _is_shell(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.basename(path) not in ("nologin", "false")


def read_some(descriptor: int) -> bytes | None:
    """None if there is nothing yet, and b"" at the end."""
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


async def within(status: asyncio.Future[Any], seconds: float) -> bool:
    """Whether it ends in time. The clock jumps over a pause, so a tick that comes very late counts as one."""
    while seconds > 0 and not status.done():
        began, step = time.monotonic(), min(seconds, _TICK)
        await asyncio.wait([status], timeout=step)
        elapsed = time.monotonic() - began
        seconds -= elapsed if elapsed < step + _TICK else step
    return status.done()
