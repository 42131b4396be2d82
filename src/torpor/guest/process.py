"""One command that the daemon has started: its launch, time limit, signals and restarts."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from . import kills, spawning, startup, users
from .agent import agent
from .digest import Digest
from .output import SEGMENT, STDERR, STDOUT, Output
from .process_input import InputQueue
from .process_output import OutputCollector
from .quiesce import files_lock
from .streams import CallError
from .terminal import Terminal

IMAGE_START = "start"  # the id of an image's start command
MAX_WRITE = 1 << 20
_WRITES_REMEMBERED = 256
_TICK = 0.25
_FIRST_DELAY, _LAST_DELAY, _HEALTHY = 0.1, 30.0, 10.0


class Process:
    def __init__(self, spec: dict[str, Any], on_change: Callable[[Process], None]) -> None:
        """`on_change` is called when the output has grown on disk, and at the end."""
        self.spec, self.id, self.name = spec, str(spec["id"]), spec.get("name")
        self.output = Output()
        self.collector = OutputCollector(self.output, self._record, is_terminal=bool(spec.get("pty")))
        self.state = "restarting"  # or running, or exited
        self.pid = self.restarts = 0
        self.exit_code: int | None = None
        self.timed_out = False
        self.has_input = False  # a terminal's output then holds what somebody typed
        self._signal: int | None = None
        self._sent: set[int] = set()  # the signals that callers have sent to this run
        self._launched_at = 0.0
        self._ending: dict[str, str | None] = {}  # why its latest run ended
        self.is_service = bool(spec.get("service"))  # until it is killed, or ends for good
        self.started_at, self.ended_at = time.time(), 0.0
        self._on_change = on_change
        self._mark = next(spawning.marks)
        self._user, self._cwd = "", ""
        self._size = (spec.get("rows") or 24, spec.get("cols") or 80)
        self._terminal: Terminal | None = None
        self._input = InputQueue(self._notify)
        self._writes: dict[str, bytes] = {}  # by key, a digest of each of the latest
        self._changed = asyncio.Event()
        self.recovery = ""  # the latest that rewound it
        self.markers: list[range] = []  # where each recovery has marked its output
        self.printed = Digest() if agent.config.get("recover") else None  # without the markers

    @property
    def is_job(self) -> bool:
        """Whether it is meant to end, along with whatever it leaves running in its session."""
        return not self.spec.get("service") and self.id != IMAGE_START and self.pid > 0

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
            **self._explanation(),
            "restarts": self.restarts,
            "started_at": self.started_at,
            "ended_at": self.ended_at or None,
            "output_start": self.output.start,
            "output_end": self.output.end,
            "generation": f"{agent.config.get('generation')}{self.recovery}",
            "printed": self.printed and str(self.printed),
        }

    def _explanation(self) -> dict[str, str | None]:
        """What Torpor has killed of this run so far, or else why the latest run ended."""
        if self.state == "running":
            so_far = kills.explain(self._mark, self._launched_at, failed=False)
            if so_far["reason"]:
                return so_far
        return self._ending

    def mark_recovered(self, recovery: str) -> None:
        marker = b"\r\n[torpor: recovered]\r\n" if self.spec.get("pty") else b"[torpor: recovered]\n"
        self.recovery = f".{recovery}"
        self.markers.append(range(self.output.end, self.output.end + len(marker)))
        self._append(STDOUT if self.spec.get("pty") else STDERR, marker)

    async def wait_for_change(self) -> None:
        await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def start(self, stdin: bytes = b"", *, persist: bool = False) -> None:
        """Start the command. A failure raises, unless `persist` has a service try again."""
        agent.background(self._supervise(self._relaunch() if persist else self._launch(stdin)))
        if self.is_service or self.id == IMAGE_START:
            startup.expect(self, until_answered=self.is_service and not persist)

    def fail(self, why: str) -> None:
        """Mark the process as exited, without having run it."""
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
        self.state, self._launched_at, self._sent = "running", time.monotonic(), set()
        for descriptor in (sink, *sources):
            os.set_blocking(descriptor, False)
        self.collector.attach(sources)
        self._input.attach(sink, self._terminal, stdin)
        self.has_input |= bool(stdin)
        if spec.get("keep_stdin"):
            self._input.write()
        else:
            self._input.end()
        self._notify()
        return agent.watch_child(self.pid)

    def _connect(
        self, theirs: contextlib.ExitStack, ours: contextlib.ExitStack
    ) -> tuple[list[int], int, dict[int, int]]:
        """Make the child's three descriptors, and this side's for its input and its output."""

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
            self.exit_code, self._ending = 127, {}
            return None

    async def _supervise(self, status: asyncio.Future[int] | None) -> None:
        delay = _FIRST_DELAY
        while True:
            began = time.monotonic()
            if status is not None:
                if self.spec.get("timeout") and not await ends_within(status, self.spec["timeout"]):
                    self.timed_out = True
                    late = (
                        f"It was killed at its timeout of {self.spec['timeout']:g} s. Give it a longer one."
                    )
                    kills.note(self._mark, "timeout", late)
                    await spawning.kill_family(self._mark, self.pid)
                self.exit_code = spawning.exit_code(ending := await status)
                self._signal = os.WTERMSIG(ending) if os.WIFSIGNALED(ending) else None
                if (number := self.exit_code - 128) in self._sent:
                    sent = f"A call to kill it sent signal {number} ({signal.strsignal(number)})."
                    kills.note(self._mark, "signal", sent)
                self._ending = kills.explain(self._mark, self._launched_at, failed=self.exit_code != 0)
                self._input.close()
                self.collector.detach()
            if not self.is_service or agent.config.get("halt"):  # a copy, from which only files are taken
                break
            if (restart := self.spec.get("restart")) == "never" or (restart and not self.exit_code):
                self.is_service = False
                break
            self.state = "restarting"
            startup.expect(self)
            self._notify()
            await spawning.kill_family(self._mark, None)  # a leftover worker would hold the port
            delay = _FIRST_DELAY if time.monotonic() - began > _HEALTHY else delay
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    while self.is_service:
                        await self.wait_for_change()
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
        """Signal the process group. SIGKILL goes to every descendant instead, and is waited for."""
        self._sent.add(number)
        self._notify()
        if number == signal.SIGKILL:
            await spawning.kill_family(self._mark, self.pid if self.state == "running" else None)
            while self.state != "exited":
                await self.wait_for_change()
        elif self.state == "running":
            spawning.send_signal(-self.pid, number)

    def resize(self, rows: int, cols: int) -> None:
        if not self.spec.get("pty"):
            raise CallError("not_a_terminal", f"process {self.id} has no terminal; spawn it with pty=True")
        self._require_alive()
        self._size = rows, cols
        if self._terminal and self._input.descriptor is not None:
            self._terminal.resize(rows, cols)
            if not self._terminal.is_complete:  # nor does gVisor tell which group is in the foreground
                spawning.signal_session(self.pid, signal.SIGWINCH)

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
            if self.state == "running" and (self._input.descriptor is None or self._input.ending):
                raise CallError("stdin_closed", f"the input of process {self.id} is closed", "ConflictError")
            if self.state == "running" and len(self._input.backlog) < MAX_WRITE:
                self.has_input = True
                self._input.write(data)
                break
            await self.wait_for_change()
        if self._writes.setdefault(key, digest) != digest:
            message = "this idempotency key was used for other input; use a new key"
            raise CallError("idempotency_key_reused", message, "ConflictError")
        if len(self._writes) > _WRITES_REMEMBERED:
            del self._writes[next(iter(self._writes))]
        if last:
            self._input.end()


def _is_shell(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.basename(path) not in ("nologin", "false")


async def ends_within(status: asyncio.Future[Any], seconds: float) -> bool:
    """Wait up to `seconds` of running time. The clock jumps over a pause, so short ticks are counted."""
    while seconds > 0 and not status.done():
        began, step = time.monotonic(), min(seconds, _TICK)
        await asyncio.wait([status], timeout=step)
        elapsed = time.monotonic() - began
        seconds -= elapsed if elapsed < step + _TICK else step
    return status.done()
