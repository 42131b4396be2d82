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
from typing import Any, Literal

from torpor import errors, wire
from torpor.errors import CommandError, InvalidError, UnavailableError, WaitTimeoutError
from torpor.sdk.base import Handle, SandboxHandle
from torpor.sdk.client import Client, header_key
from torpor.sdk.transport import Reply
from torpor.sdk.values import Duration, Restart, Value, seconds, segment

KEPT_BYTES = 64 << 20
MAX_WRITE = 1 << 20
_RECOVERED = b"[torpor: recovered]"
_STREAMS: dict[int, Stream] = {wire.STDOUT: "stdout", wire.STDERR: "stderr"}

Stream = Literal["stdout", "stderr"]
Argv = str | Sequence[str | os.PathLike[str]]


@dataclasses.dataclass(frozen=True)
class ProcessInfo(Value):
    """A description of a process at one moment."""

    id: str
    """The process's id in the API."""
    name: str | None
    """Its name, if it was given one."""
    pid: int
    """Its pid inside the sandbox."""
    command: str | list[str]
    """The text or the list of arguments that it runs."""
    user: str
    """The user that it runs as."""
    cwd: str
    """The folder in which it started."""
    pty: bool
    """Whether it has a terminal."""
    service: bool
    """Whether it is started again when it ends, and when the sandbox boots."""
    background: bool
    """Whether it was started to run on its own, as by `spawn`, and not for a caller that waits."""
    state: str
    """Where it stands, such as `running` or `exited`."""
    exit_code: int | None
    """Its exit code, once it has exited."""
    timed_out: bool
    """Whether its timeout ended it."""
    restarts: int
    """How often it has been started again as a service."""
    started_at: float
    """When it started, as Unix time."""
    ended_at: float | None
    """When it ended, as Unix time."""
    output_start: int
    """The offset of the oldest output that is still kept."""
    output_end: int
    """The offset just past its newest output."""
    generation: str
    """A mark that changes when the sandbox goes back in time, after which old offsets do not hold."""
    killed_for: str | None = None
    """Why Torpor killed it, or a process that it started: `memory`, `processes`, `timeout` or `signal`."""
    reason: str | None = None
    """What Torpor knows of its end, such as which program was killed at which limit, and what to do."""


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A piece of a process's output."""

    data: bytes
    """The bytes."""
    stream: Stream
    """The stream that they were written to."""
    offset: int
    """Where they begin, counting both streams together. Read on from `offset + len(data)`."""


@dataclasses.dataclass(frozen=True)
class Result:
    """The exit code and the output of a command that has ended."""

    exit_code: int
    """The command's exit code."""
    stdout_bytes: bytes
    """Its standard output, up to the last 64 MiB."""
    stderr_bytes: bytes
    """Its standard error, up to the last 64 MiB."""
    timed_out: bool
    """Whether its timeout ended it."""
    truncated: bool
    """Whether the start of its output was dropped."""
    killed_for: str | None = None
    """Why Torpor killed it, or a process that it started: `memory`, `processes`, `timeout` or `signal`."""
    reason: str | None = None
    """What Torpor knows of its end, such as which program was killed at which limit, and what to do."""

    @functools.cached_property
    def stdout(self) -> str:
        """Its standard output as text. Bytes that are not UTF-8 are replaced."""
        return self.stdout_bytes.decode(errors="replace")

    @functools.cached_property
    def stderr(self) -> str:
        """Its standard error as text. Bytes that are not UTF-8 are replaced."""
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
    """Yield a process's description, its output, and its description at the end, across reconnections.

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


class OutputTail:
    """Keeps the last `KEPT_BYTES` of each stream."""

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
        return Result(info.exit_code, stdout, stderr, info.timed_out, truncated, info.killed_for, info.reason)


async def _collect(output: AsyncGenerator[ProcessInfo | Chunk, None]) -> Result:
    tail = OutputTail()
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


class BaseProcess(Handle):
    """The fields of a process."""

    def __init__(self, client: Client, sandbox_path: str, body: Mapping[str, Any]) -> None:
        self._client, self._sandbox_path = client, sandbox_path
        self.last_info = ProcessInfo.from_json(body)
        """Its description as this handle last saw it. `info()` asks again."""
        self.id = self.last_info.id
        """The process's id in the API."""
        self.name = self.last_info.name
        """Its name, if it was given one."""
        self.pid = self.last_info.pid
        """Its pid inside the sandbox, when this handle was made."""
        self._path = f"{sandbox_path}/processes/{segment(self.id)}"

    def __repr__(self) -> str:
        return f"<Process {self.name or self.id} pid={self.pid}>"


class AsyncProcess(BaseProcess):
    """A process in a sandbox. It belongs to the sandbox, and goes on without this handle."""

    def _read(self, timeout: float | None = None, **params: Any) -> AsyncGenerator[ProcessInfo | Chunk, None]:
        first = {"method": "GET", "path": f"{self._path}/output", "params": params}
        return read_output(self._client, self._sandbox_path, first, params, timeout)

    async def info(self) -> ProcessInfo:
        """Fetch its present description."""
        self.last_info = ProcessInfo.from_json(await self._client.json("GET", self._path))
        return self.last_info

    async def write(
        self, data: str | bytes, *, close: bool = False, idempotency_key: str | None = None
    ) -> None:
        """Send input. With `close`, the input ends after it."""
        view = _as_bytes(data)
        for start in range(0, len(view) or 1, MAX_WRITE):
            params = {"close": close and start + MAX_WRITE >= len(view)}
            key = idempotency_key and f"{idempotency_key}/{start}"
            piece = view[start : start + MAX_WRITE]
            await self._client.json("POST", f"{self._path}/stdin", content=piece, params=params, key=key)

    async def output(self, offset: int = 0, follow: bool = True) -> AsyncGenerator[Chunk, None]:
        """Iterate over its output from `offset` until it exits, or with `follow=False` until now."""
        async with contextlib.aclosing(self._read(offset=offset, follow=follow)) as items:
            async for item in items:
                if isinstance(item, Chunk):
                    yield item

    async def wait(self, timeout: Duration | None = None) -> Result:
        """Wait for it to exit. After `timeout` this raises `WaitTimeoutError`, and the process goes on.

        The sandbox does not fall asleep by itself meanwhile.
        """
        result = await _collect(self._read(seconds(timeout), keep_awake=True))
        if _RECOVERED in result.stderr_bytes:  # it was rewound, so some of its output may have come twice
            return await _collect(self._read())
        return result

    async def kill(self, signal: int | str = 9, *, idempotency_key: str | None = None) -> None:
        """Send it a signal, by number or name. SIGKILL reaches all its descendants."""
        body = {"signal": _signal_number(signal)}
        await self._client.json("POST", f"{self._path}/signal", body, key=idempotency_key)

    async def resize(self, rows: int, cols: int, *, idempotency_key: str | None = None) -> None:
        """Set the size of its terminal."""
        await self._client.json(
            "POST", f"{self._path}/resize", {"rows": rows, "cols": cols}, key=idempotency_key
        )


def _as_text(value: object) -> object:
    """Turn a path or a whole number, such as a uid, into text. The server checks anything else."""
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


class ProcessCalls(SandboxHandle):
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
        if len(data) > MAX_WRITE:
            process = await self.spawn(
                command, cwd=cwd, env=env, user=user, stdin=data, timeout=timeout, idempotency_key=key
            )
            result = await _collect(process._read(owner=True))
        else:
            result = await _collect(
                self._follow(start_body(command, data, timeout, cwd=cwd, env=env, user=user), key)
            )
        if check and (result.exit_code or result.timed_out):
            how = "timed out" if result.timed_out else f"exited with {result.exit_code}"
            why = f"\n{result.reason}" if result.reason and not result.timed_out else ""
            error = CommandError(
                f"{command!r:.200} {how}: {result.stderr[-2000:].strip()}{why}", sandbox_id=self.id
            )
            error.result = result
            raise error
        return result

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
        """Run a command with no limit on output. Yields a `ProcessInfo`, `Chunk`s, then a `ProcessInfo`."""
        body = start_body(command, b"", timeout, cwd=cwd, env=env, user=user, keep_stdin=keep_stdin or None)
        async with contextlib.aclosing(self._follow(body, idempotency_key)) as items:
            async for item in items:
                yield item

    def _follow(self, body: dict[str, Any], key: str | None) -> AsyncGenerator[ProcessInfo | Chunk, None]:
        first = {"method": "POST", "path": f"{self._path}/exec/stream", "body": body, "key": header_key(key)}
        return read_output(self._client, self._path, first, {"owner": True})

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
        restart: Restart | None = None,
        idempotency_key: str | None = None,
    ) -> AsyncProcess:
        """Start a command and return at once. Without `stdin`, its input stays open for `write()`.

        A `service` starts again when the sandbox boots, and when it exits unless `restart` says otherwise.
        """
        data = _as_bytes(stdin or b"")
        first, rest = data[:MAX_WRITE], data[MAX_WRITE:]
        options = {
            "name": name,
            "pty": pty,
            "service": service,
            "rows": rows,
            "cols": cols,
            "restart": restart,
        }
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
        process = AsyncProcess(
            self._client,
            self._path,
            await self._client.json("POST", f"{self._path}/processes", body, key=idempotency_key),
        )
        if rest:
            try:
                await process.write(rest, close=True, idempotency_key=idempotency_key)
            except errors.ConflictError as error:  # it may exit without reading everything
                if error.code == "idempotency_key_reused":
                    raise
        return process

    async def process(self, id_or_name: str) -> AsyncProcess:
        """Find one of its processes by id or name."""
        body = await self._client.json("GET", f"{self._path}/processes/{segment(id_or_name)}")
        return AsyncProcess(self._client, self._path, body)

    async def processes(self) -> list[AsyncProcess]:
        """List the processes that were started through Torpor."""
        found = await self._client.json("GET", f"{self._path}/processes")
        return [AsyncProcess(self._client, self._path, body) for body in found]
