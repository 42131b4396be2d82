"""Commands and processes."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
import json
import os
import time
from collections import deque
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import PurePath
from signal import Signals
from typing import TYPE_CHECKING, Any

from torpor import errors, wire
from torpor.errors import CommandError, InvalidError, UnavailableError, WaitTimeoutError
from torpor.sdk.base import SandboxHandle
from torpor.sdk.modes import Handle, M, call, iteration
from torpor.sdk.values import Duration, Value, seconds, segment

if TYPE_CHECKING:
    from torpor.sdk.client import Client
    from torpor.sdk.transport import Reply

KEPT_BYTES = 64 << 20
_MAX_WRITE = 1 << 20
_RECOVERED = b"[torpor: recovered]"
_STREAMS = {wire.STDOUT: "stdout", wire.STDERR: "stderr"}

Argv = str | Sequence[str | os.PathLike[str]]


@dataclasses.dataclass(frozen=True)
class ProcessInfo(Value):
    id: str
    name: str | None
    pid: int
    command: str | list[str]
    user: str
    cwd: str
    pty: bool
    service: bool
    background: bool
    state: str
    exit_code: int | None
    timed_out: bool
    restarts: int
    started_at: float
    ended_at: float | None
    output_start: int
    output_end: int
    generation: str


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Some of a process's output. Offsets count both streams together, so go on from `offset + len(data)`."""

    data: bytes
    stream: str
    offset: int


@dataclasses.dataclass(frozen=True)
class Result:
    exit_code: int
    stdout_bytes: bytes
    stderr_bytes: bytes
    timed_out: bool
    truncated: bool

    @functools.cached_property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @functools.cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


async def _records(reply: Reply) -> AsyncGenerator[tuple[int, int, bytes], None]:
    pending = bytearray()
    while piece := await reply.piece():
        pending += piece
        while len(pending) >= wire.RECORD.size:
            kind, offset, length = wire.RECORD.unpack_from(pending)
            if len(pending) < (end := wire.RECORD.size + length):
                break
            payload = bytes(memoryview(pending)[wire.RECORD.size : end])
            del pending[:end]
            yield kind, offset, payload


async def read_output(
    client: Client, path: str, first: dict[str, Any], params: dict[str, Any], timeout: float | None = None
) -> AsyncGenerator[ProcessInfo | Chunk, None]:
    """The process, its output, and the process at the end, whatever connections break on the way.

    `first` is the request that begins it. `params` are those for reading on.
    """
    request, attempt, params = first, 0, dict(params)
    deadline = None if timeout is None else time.monotonic() + timeout
    while True:
        left = None if deadline is None else max(deadline - time.monotonic(), 0.25)
        try:
            async with (
                client.stream(**request, timeout=left) as reply,
                contextlib.aclosing(_records(reply)) as records,
            ):
                async for kind, offset, payload in records:
                    if kind in _STREAMS:
                        params["offset"] = offset + len(payload)
                        yield Chunk(payload, _STREAMS[kind], offset)
                    elif kind == wire.ERROR:
                        raise errors.from_json(json.loads(payload))
                    elif kind == wire.END:
                        await reply.read()  # so that the connection can be used again
                        yield ProcessInfo.from_json(json.loads(payload))
                        return
                    elif kind == wire.INFO:
                        attempt, params["generation"] = 0, json.loads(payload)["generation"]
                        if request is first:
                            yield (info := ProcessInfo.from_json(json.loads(payload)))
                            request = {
                                "method": "GET",
                                "path": f"{path}/processes/{info.id}/output",
                                "params": params,
                            }
                    if deadline is not None and kind in _STREAMS and time.monotonic() > deadline + 0.25:
                        raise WaitTimeoutError("the timeout ran out; the process goes on")
            raise UnavailableError("the output ended before the process did", code="connection_lost")
        except UnavailableError as error:
            await client.before_retry(error, attempt)
            attempt += 1


class Tail:
    """The last `KEPT_BYTES` of each stream."""

    def __init__(self) -> None:
        self._pieces: dict[str, deque[bytes]] = {name: deque() for name in _STREAMS.values()}
        self._sizes = dict.fromkeys(self._pieces, 0)

    def add(self, chunk: Chunk) -> None:
        pieces = self._pieces[chunk.stream]
        pieces.append(chunk.data)
        self._sizes[chunk.stream] += len(chunk.data)
        while self._sizes[chunk.stream] - len(pieces[0]) >= KEPT_BYTES:
            self._sizes[chunk.stream] -= len(pieces.popleft())

    def result(self, info: ProcessInfo) -> Result:
        if info.exit_code is None:
            message = "the process's end was not reported; wait for it again"
            raise UnavailableError(message, code="connection_lost")
        stdout, stderr = (b"".join(pieces)[-KEPT_BYTES:] for pieces in self._pieces.values())
        truncated = len(stdout) + len(stderr) < info.output_end
        return Result(info.exit_code, stdout, stderr, info.timed_out, truncated)


async def _collect(output: AsyncGenerator[ProcessInfo | Chunk, None]) -> Result:
    tail = Tail()
    async with contextlib.aclosing(output):
        async for item in output:
            if isinstance(item, Chunk):
                tail.add(item)
            else:
                info = item
    return tail.result(info)


def _signal_number(signal: int | str) -> int:
    if isinstance(signal, int) or str(signal).isdecimal():
        return int(signal)
    if (found := Signals.__members__.get(f"SIG{str(signal).upper().removeprefix('SIG')}")) is None:
        raise InvalidError(f"{signal!r:.40} is not a signal; give a number, or a name such as TERM")
    return found


def _as_bytes(data: str | bytes) -> bytes:
    if not isinstance(data, str | bytes | bytearray | memoryview):
        raise InvalidError(f"input must be text or bytes, not a {type(data).__name__}")
    return data.encode(errors="surrogateescape") if isinstance(data, str) else bytes(data)


class Process(Handle[M]):
    """A process in a sandbox. It belongs to the sandbox, and goes on without this handle."""

    def __init__(self, client: Client, sandbox_path: str, body: Mapping[str, Any]) -> None:
        self._client, self._sandbox_path = client, sandbox_path
        self.last_info = ProcessInfo.from_json(body)
        self.id, self.name, self.pid = self.last_info.id, self.last_info.name, self.last_info.pid
        self._path = f"{sandbox_path}/processes/{segment(self.id)}"

    def __repr__(self) -> str:
        return f"<Process {self.name or self.id} pid={self.pid}>"

    def _read(self, timeout: float | None = None, **params: Any) -> AsyncGenerator[ProcessInfo | Chunk, None]:
        first = {"method": "GET", "path": f"{self._path}/output", "params": params}
        return read_output(self._client, self._sandbox_path, first, params, timeout)

    @call
    async def info(self) -> ProcessInfo:
        self.last_info = ProcessInfo.from_json(await self._client.json("GET", self._path))
        return self.last_info

    @call
    async def write(
        self, data: str | bytes, *, close: bool = False, idempotency_key: str | None = None
    ) -> None:
        """Send input. With `close`, the input ends after it."""
        view = _as_bytes(data)
        for start in range(0, len(view) or 1, _MAX_WRITE):
            params = {"close": close and start + _MAX_WRITE >= len(view)}
            key = idempotency_key and f"{idempotency_key}/{start}"
            piece = view[start : start + _MAX_WRITE]
            await self._client.json("POST", f"{self._path}/stdin", content=piece, params=params, key=key)

    @iteration
    async def output(self, offset: int = 0, follow: bool = True) -> AsyncGenerator[Chunk, None]:
        """Its output from `offset`, until it exits. With `follow=False`, only what there is now."""
        async with contextlib.aclosing(self._read(offset=offset, follow=follow)) as items:
            async for item in items:
                if isinstance(item, Chunk):
                    yield item

    @call
    async def wait(self, timeout: Duration | None = None) -> Result:
        """Raises `WaitTimeoutError` if it has not exited in time. The process goes on."""
        result = await _collect(self._read(seconds(timeout)))
        if _RECOVERED in result.stderr_bytes:  # it was rewound, so some of its output may have come twice
            return await _collect(self._read())
        return result

    @call
    async def kill(self, signal: int | str = 9, *, idempotency_key: str | None = None) -> None:
        """Signal it. SIGKILL reaches all its descendants."""
        body = {"signal": _signal_number(signal)}
        await self._client.json("POST", f"{self._path}/signal", body, key=idempotency_key)

    @call
    async def resize(self, rows: int, cols: int, *, idempotency_key: str | None = None) -> None:
        await self._client.json(
            "POST", f"{self._path}/resize", {"rows": rows, "cols": cols}, key=idempotency_key
        )


def _as_text(value: object) -> object:
    """Paths and whole numbers, such as a uid, have one obvious spelling."""
    return str(value) if isinstance(value, PurePath) or type(value) is int else value


def start_body(
    command: Argv | None, stdin: bytes, timeout: Duration | None, **options: Any
) -> dict[str, Any]:
    if isinstance(command, list | tuple) and not command:
        raise InvalidError("the command is an empty list; begin it with the program to run")
    body = {"command": command, "timeout": seconds(timeout), **options}
    body |= {name: _as_text(body.get(name)) for name in ("cwd", "user")}
    body["command"] = list(map(_as_text, command)) if isinstance(command, list | tuple) else command
    body["stdin_base64"] = base64.b64encode(stdin).decode() or None
    return {name: value for name, value in body.items() if value is not None}


class Commands(SandboxHandle[M]):
    @call
    async def exec(
        self,
        command: Argv,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        stdin: str | bytes | None = None,
        timeout: Duration | None = None,
        check: bool = False,
        *,
        idempotency_key: str | None = None,
    ) -> Result:
        """Run a command to its end: text in a shell, or a list as it is. `check` raises if it fails."""
        if command is None:
            raise InvalidError("exec needs a command: text for a shell, or a list of arguments")
        data, key = _as_bytes(stdin or b""), idempotency_key
        if len(data) > _MAX_WRITE:
            process = await Commands.spawn(
                self, command, cwd=cwd, env=env, user=user, stdin=data, timeout=timeout, idempotency_key=key
            )
            result = await _collect(process._read(owner=True))
        else:
            result = await _collect(
                self._follow(start_body(command, data, timeout, cwd=cwd, env=env, user=user), key)
            )
        if check and (result.exit_code or result.timed_out):
            how = "timed out" if result.timed_out else f"exited with {result.exit_code}"
            error = CommandError(
                f"{command!r:.200} {how}: {result.stderr[-2000:].strip()}", sandbox_id=self.id
            )
            error.result = result
            raise error
        return result

    @iteration
    async def exec_stream(
        self,
        command: Argv,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: Duration | None = None,
        *,
        keep_stdin: bool = False,
        idempotency_key: str | None = None,
    ) -> AsyncGenerator[ProcessInfo | Chunk, None]:
        """Like `exec`, with no limit on output: the process, its chunks, then the process at its end."""
        body = start_body(command, b"", timeout, cwd=cwd, env=env, user=user, keep_stdin=keep_stdin or None)
        async with contextlib.aclosing(self._follow(body, idempotency_key)) as items:
            async for item in items:
                yield item

    def _follow(self, body: dict[str, Any], key: str | None) -> AsyncGenerator[ProcessInfo | Chunk, None]:
        from torpor.sdk.client import header_key

        first = {"method": "POST", "path": f"{self._path}/exec/stream", "body": body, "key": header_key(key)}
        return read_output(self._client, self._path, first, {"owner": True})

    @call
    async def spawn(
        self,
        command: Argv | None = None,
        name: str | None = None,
        pty: bool = False,
        service: bool = False,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        stdin: str | bytes | None = None,
        timeout: Duration | None = None,
        rows: int | None = None,
        cols: int | None = None,
        idempotency_key: str | None = None,
    ) -> Process[M]:
        """Start a command and return at once. Without `stdin`, its input stays open for `write()`."""
        data = _as_bytes(stdin or b"")
        first, rest = data[:_MAX_WRITE], data[_MAX_WRITE:]
        options = {"name": name, "pty": pty, "service": service, "rows": rows, "cols": cols}
        body = start_body(
            command,
            first,
            timeout,
            cwd=cwd,
            env=env,
            user=user,
            keep_stdin=stdin is None or bool(rest),
            **options,
        )
        process: Process[M] = Process(
            self._client,
            self._path,
            await self._client.json("POST", f"{self._path}/processes", body, key=idempotency_key),
        )
        if rest:
            try:
                await Process.write(process, rest, close=True, idempotency_key=idempotency_key)
            except errors.ConflictError as error:  # it may exit without reading everything
                if error.code == "idempotency_key_reused":
                    raise
        return process

    @call
    async def process(self, id_or_name: str) -> Process[M]:
        body = await self._client.json("GET", f"{self._path}/processes/{segment(id_or_name)}")
        return Process(self._client, self._path, body)

    @call
    async def processes(self) -> list[Process[M]]:
        found = await self._client.json("GET", f"{self._path}/processes")
        return [Process(self._client, self._path, body) for body in found]
