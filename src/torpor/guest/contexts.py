"""The guest agent's side of `run_code`: contexts, their interpreter processes, and cells."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import itertools
import json
import os
import signal
import socket
import time
from collections import deque
from typing import Any

from . import kills, spawning, users
from .agent import agent
from .digest import Digest
from .languages import LANGUAGES, Language
from .process import ends_within
from .process_output import read_some
from .streams import MAX_MESSAGE

KEPT_BYTES = 32 << 20
_EVENT_COST = 128
_START_SECONDS = 10  # how long an interrupt waits for an interpreter that is starting, which it would kill
_INTERRUPTS, _INTERVAL = 10, 0.5  # SIGINTs sent, and seconds between them, before the interpreter is killed


class Cell:
    """One run of code. Its events are numbered from 0 and kept as JSON; the oldest go past a size limit."""

    def __init__(self, request: dict[str, Any] | None = None, fingerprint: str = "") -> None:
        self.request, self.fingerprint = request or {}, fingerprint
        self.events: deque[bytes] = deque()
        self.first = self.size = 0
        self.ending: dict[str, Any] | None = None
        self.timed_out = False
        self.changed = asyncio.Event()
        self._printed = Digest() if agent.config.get("recover") else None

    def add(self, event: dict[str, Any]) -> None:
        if self._printed is not None:
            self._printed.add_event(event)
        self.events.append(json.dumps(event | {"timestamp": time.time()}).encode())
        self.size += len(self.events[-1]) + _EVENT_COST
        self.trim(KEPT_BYTES)
        self._notify()

    def trim(self, size: int) -> None:
        while self.size > size:
            self.size -= len(self.events.popleft()) + _EVENT_COST
            self.first += 1

    def since(self, index: int) -> list[bytes]:
        return list(itertools.islice(self.events, index - self.first, index - self.first + 64))

    def end(self, count: int) -> None:
        self.ending, self.request = {"execution_count": count, "timed_out": self.timed_out}, {}
        if self._printed is not None:
            self.ending["printed"] = str(self._printed)
        self._notify()

    def _notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


class Interpreter:
    """One interpreter process. What it prints while no cell runs is dropped."""

    def __init__(self, language: Language, cwd: str, cell: Cell) -> None:
        self.cell: Cell | None = cell
        self.count = 0
        self.seeded_for: str | None = None
        self._loop, self.mark = asyncio.get_running_loop(), next(spawning.marks)
        self.started, self.ended = self._loop.create_future(), self._loop.create_future()
        self._sources: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        self._unparsed = bytearray()
        self._language = language
        user = self._user = users.resolve(None)
        self.env = spawning.environment(user, {})
        argv = language.command(self.env["PATH"])
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._socket, far = socket.socketpair()
            ours.enter_context(self._socket)
            stdio = [theirs.enter_context(open(os.devnull)).fileno()]
            for kind in ("stdout", "stderr"):
                with spawning.acting_as(user):
                    reading, writing = os.pipe()
                ours.callback(os.close, reading)
                theirs.callback(os.close, writing)
                stdio.append(writing)
                self._sources[reading] = kind, codecs.getincrementaldecoder("utf-8")("replace")
            stdio.append(theirs.enter_context(far).fileno())
            self.pid = spawning.launch(argv, user=user, cwd=cwd, env=self.env, stdio=stdio, mark=self.mark)
            ours.pop_all()
        self.status = agent.watch_child(self.pid)
        self.status.add_done_callback(self._exited)
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket.fileno(), self._read_messages)
        for descriptor in self._sources:
            os.set_blocking(descriptor, False)
            self._loop.add_reader(descriptor, self._read_output, descriptor)

    async def run(self, cell: Cell) -> None:
        request, env = cell.request, spawning.environment(users.resolve(None), {})
        changed = {name: env.get(name) for name in env | self.env if env.get(name) != self.env.get(name)}
        # An interpreter from a warm image has never been seeded. A fork names no origin, and keeps its state.
        origin = request.get("origin")
        reseed = self.seeded_for is None or origin not in (None, self.seeded_for)
        message = {"code": request["code"], "env": request.get("env", {}), "lasting_env": changed}
        with self._language.request(message | {"reseed": reseed}, self._user) as line:
            if self.seeded_for is None:
                self.count = 0  # the cells that warmed the image are not the sandbox's
            if reseed and agent.config.get("generation"):
                self.seeded_for = origin or agent.config["id"]
            self.cell, self.env, self.count = cell, env, self.count + 1
            self.started, self.ended = self._loop.create_future(), self._loop.create_future()
            sending = agent.background(self._send(line))
            if timeout := request.get("timeout"):
                await asyncio.wait([self.started, self.ended], return_when=asyncio.FIRST_COMPLETED)
                if not await ends_within(self.ended, timeout):
                    cell.timed_out = True
                    await self.stop_cell()
            await self.ended
        sending.cancel()

    async def _send(self, line: bytes) -> None:
        with contextlib.suppress(OSError):  # its death is reported by its status
            await self._loop.sock_sendall(self._socket, line)

    async def stop_cell(self) -> None:
        """Interrupt the cell.

        If its language allows, the first signals go to the interpreter alone, to spare its servers.
        """
        ended = self.ended
        await asyncio.wait([self.started, ended], timeout=_START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        for attempt in range(_INTERRUPTS):
            if ended.done():
                return
            is_alone = attempt < 2 and self._language.signals_first_alone
            spawning.send_signal(self.pid if is_alone else -self.pid, signal.SIGINT)
            if await ends_within(ended, _INTERVAL):
                return
        await self.kill()

    async def kill(self) -> None:
        await spawning.kill_family(self.mark, None if self.status.done() else self.pid)
        await asyncio.shield(self.status)

    def _read_output(self, descriptor: int) -> bool:
        data, (kind, decoder) = read_some(descriptor), self._sources[descriptor]
        if data is not None and (text := decoder.decode(data, final=not data)) and self.cell:
            self.cell.add({"type": kind, "text": text})
        if data == b"":
            self._loop.remove_reader(descriptor)
            del self._sources[descriptor]
            os.close(descriptor)
        return bool(data)

    def _drain(self) -> None:
        """Read pending stdout and stderr, so that text printed before a message is recorded before it."""
        for descriptor in list(self._sources):
            for _ in range(8):  # a pipe holds no more, and a thread may print for ever
                if not self._read_output(descriptor):
                    break

    def _read_messages(self) -> bool:
        data = read_some(self._socket.fileno())
        if data == b"" or len(self._unparsed) > MAX_MESSAGE:
            self._kill_broken()
        elif data:
            self._unparsed += data
            if b"\n" in data:
                *lines, self._unparsed = self._unparsed.split(b"\n")
                try:
                    for line in lines:
                        self._accept(json.loads(line))
                except (ValueError, KeyError, TypeError):
                    self._kill_broken()
        return bool(data)

    def _kill_broken(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._unparsed.clear()
        if not self.status.done():
            spawning.send_signal(self.pid, signal.SIGKILL)

    def _accept(self, message: dict[str, Any]) -> None:
        if message["type"] == "started":
            return _resolve(self.started)
        self._drain()
        if message["type"] == "end":
            if (status := message.get("status")) and self.cell and not self.cell.timed_out:  # from bash
                value = f"the last command exited with {status}"
                self._accept(
                    {"type": "error", "name": "ExitStatus", "value": value, "traceback": f"{value}\n"}
                )
            _resolve(self.ended)
        elif self.cell is not None and not (message["type"] == "error" and self.cell.timed_out):
            self.cell.add(message)
        elif self.cell is not None:
            self.cell.request["traceback"] = message["traceback"]

    def _exited(self, _: object) -> None:
        for _ in range(64):
            if not self._read_messages():
                break
        self._drain()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        _resolve(self.ended)


def _resolve(future: asyncio.Future[Any]) -> None:
    if not future.done():
        future.set_result(None)


class Context:
    """A named set of variables. Its interpreter starts with the first cell, and again if it dies."""

    def __init__(self, name: str, language: str, cwd: str) -> None:
        self.name, self.language, self.cwd = name, language, cwd
        self.interpreter: Interpreter | None = None
        self.removed = False
        self._turn = asyncio.Lock()

    def describe(self) -> dict[str, Any]:
        living = self.interpreter if self.interpreter and not self.interpreter.status.done() else None
        return {"id": self.name, "language": self.language, "cwd": self.cwd, "pid": living and living.pid}

    async def run(self, cell: Cell) -> None:
        count = 0
        async with self._turn:
            try:
                interpreter = self._ensure_interpreter(cell)
                await interpreter.run(cell)
                count = interpreter.count
                self._report_failure(cell, interpreter)
            except Exception as error:
                cell.add({"type": "error", "name": "InterpreterError", "value": str(error), "traceback": ""})
            if self.interpreter is not None:
                self.interpreter.cell = None
            cell.end(count)

    def _ensure_interpreter(self, cell: Cell) -> Interpreter:
        if self.removed:
            raise RuntimeError("the context was removed before this cell's turn")
        if self.interpreter is not None and self.interpreter.status.done():
            text = f"torpor: {_describe_exit(self.interpreter)}; this cell runs in a new one\n"
            cell.add({"type": "stderr", "text": text})
            self.interpreter = None
        self.interpreter = self.interpreter or Interpreter(LANGUAGES[self.language], self.cwd, cell)
        return self.interpreter

    def _report_failure(self, cell: Cell, interpreter: Interpreter) -> None:
        name, value = "InterpreterDied", ""
        if interpreter.status.done():
            value = _describe_exit(interpreter)
            if self.interpreter is interpreter:
                self.interpreter = None
        if cell.timed_out:
            late = f"the cell ran past its timeout of {cell.request['timeout']:g} s"
            name, value = "TimeoutError", f"{late} and would not stop: {value}" if value else late
        if value:
            where = cell.request.get("traceback", "").removesuffix("KeyboardInterrupt\n")
            cell.add(
                {"type": "error", "name": name, "value": value, "traceback": f"{where}{name}: {value}\n"}
            )

    async def restart(self) -> None:
        if (interpreter := self.interpreter) is not None:
            self.interpreter = None
            await interpreter.kill()


def _describe_exit(interpreter: Interpreter) -> str:
    code = spawning.exit_code(interpreter.status.result())
    ended = f"the interpreter ended with code {code} and its variables are lost"
    reason = (
        kills.explain(interpreter.mark, 0, failed=False)["reason"] if code == 128 + signal.SIGKILL else None
    )
    return f"{ended}. {reason}" if reason else ended
