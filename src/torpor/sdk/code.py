"""The stateful interpreter."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any

from torpor import errors
from torpor.errors import UnavailableError
from torpor.sdk.base import Handle, SandboxHandle
from torpor.sdk.client import Client, header_key
from torpor.sdk.values import Duration, Value, seconds, segment

_KEPT_BYTES = 64 << 20
_COUNTED = ("stdout", "stderr", "result", "error")


@dataclasses.dataclass(frozen=True)
class CodeResult(Value):
    """One value that a cell displayed or returned, in all the forms that it has."""

    is_main_result: bool
    """Whether it is the value of the cell's last expression."""
    text: str | None = None
    """The value as plain text."""
    html: str | None = None
    """The value as HTML."""
    markdown: str | None = None
    """The value as Markdown."""
    latex: str | None = None
    """The value as LaTeX."""
    svg: str | None = None
    """The value as an SVG image."""
    png: str | None = None
    """The value as a PNG image, in base64."""
    jpeg: str | None = None
    """The value as a JPEG image, in base64."""
    pdf: str | None = None
    """The value as a PDF document, in base64."""
    javascript: str | None = None
    """The value as JavaScript."""
    json: Any = None
    """The value as parsed JSON."""
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Its other forms, by media type."""
    truncated: bool = False
    """Whether part of it was left out for its size."""


@dataclasses.dataclass(frozen=True)
class CodeError(Value):
    """An exception that a cell raised."""

    name: str
    """The name of its class."""
    value: str
    """Its message."""
    traceback: str
    """Its traceback, as text."""

    def __str__(self) -> str:
        return f"{self.name}: {self.value}"


@dataclasses.dataclass(frozen=True)
class Execution:
    """The outcome of `run_code`."""

    results: list[CodeResult]
    """The values that the cell displayed or returned, in order."""
    stdout: str
    """What it wrote to standard output."""
    stderr: str
    """What it wrote to standard error."""
    error: CodeError | None
    """The exception that ended it, if one did."""
    execution_count: int
    """The cell's number in its context."""
    timed_out: bool
    """Whether its timeout ended it."""
    truncated: bool
    """Whether some output was left out for its size."""

    @property
    def text(self) -> str | None:
        """The value of the last expression, as its language shows it."""
        return next((each.text for each in reversed(self.results) if each.is_main_result), None)


class BaseContext(Handle):
    """The fields of a context."""

    def __init__(self, client: Client, sandbox_path: str, body: Mapping[str, Any]) -> None:
        self._client = client
        self.id: str = body["id"]
        """The context's id, which is its name if it was given one."""
        self.cwd: str = body["cwd"]
        """The folder in which its interpreter starts."""
        self.language: str = body["language"]
        """The language of its cells."""
        self._path = f"{sandbox_path}/contexts/{segment(self.id)}"

    def __repr__(self) -> str:
        return f"<Context {self.id}>"


class AsyncContext(BaseContext):
    """An interpreter with variables of its own."""

    async def interrupt(self, *, idempotency_key: str | None = None) -> None:
        """Stop the cell that is running, as Ctrl-C would."""
        await self._client.json("POST", f"{self._path}/interrupt", key=idempotency_key)

    async def restart(self, *, idempotency_key: str | None = None) -> None:
        """Forget the variables, and end the processes that its cells have started."""
        await self._client.json("POST", f"{self._path}/restart", key=idempotency_key)

    async def delete(self, *, idempotency_key: str | None = None) -> None:
        """End the interpreter and remove the context."""
        await self._client.json("DELETE", self._path, key=idempotency_key)


async def _events(
    client: Client, path: str, body: dict[str, Any], key: str
) -> AsyncGenerator[tuple[dict[str, Any], int], None]:
    """Yield each of a cell's events once, with its size, reconnecting if the connection breaks."""
    params: dict[str, Any] = {"offset": 0}
    attempt = 0
    while True:
        try:
            async with client.stream("POST", path, body, params=params, key=key) as reply:
                pending = bytearray()
                while piece := await reply.piece():
                    pending += piece
                    *lines, pending = pending.split(b"\n") if b"\n" in piece else [pending]
                    for line in lines:
                        event = json.loads(line)
                        if event["type"] == "failure":
                            raise errors.from_json(event["error"])
                        if event["type"] == "accepted":
                            params["generation"], attempt = event["generation"], 0
                        params["offset"] = event.get("offset", params["offset"] + (event["type"] in _COUNTED))
                        if event["type"] == "end":
                            await reply.read()  # so that the connection can be used again
                        yield event, len(line)
                        if event["type"] == "end":
                            return
            raise UnavailableError("the output ended before the cell did", code="connection_lost")
        except UnavailableError as error:
            await client.before_retry(error, attempt)
            attempt += 1


def _value(event: dict[str, Any]) -> Any:
    kinds: dict[str, type[Value]] = {"result": CodeResult, "error": CodeError}
    return kinds[event["type"]].from_json(event) if event["type"] in kinds else event["text"]


class CodeCalls(SandboxHandle):
    async def run_code(
        self,
        code: str,
        context: BaseContext | str | None = None,
        timeout: Duration | None = None,
        *,
        env: Mapping[str, str] | None = None,
        language: str | None = None,
        on_stdout: Callable[[str], object] | None = None,
        on_stderr: Callable[[str], object] | None = None,
        on_result: Callable[[CodeResult], object] | None = None,
        on_error: Callable[[CodeError], object] | None = None,
        idempotency_key: str | None = None,
    ) -> Execution:
        """Run code whose variables last. An error in the code, or a timeout, is returned in `.error`.

        `language` is "python", "javascript" or "bash". By default it is the context's, or else Python.
        A `context` given by name is made on first use. The `on_` functions get the output as it comes.
        """
        body = {"code": code, "timeout": seconds(timeout), "env": env or {}, "language": language}
        body |= {"context": getattr(context, "id", context), "create": isinstance(context, str)}
        callbacks = dict(zip(_COUNTED, (on_stdout, on_stderr, on_result, on_error), strict=True))
        kept: deque[tuple[str, Any, int]] = deque()
        total, truncated = 0, False
        events = _events(self._client, f"{self._path}/code", body, header_key(idempotency_key))
        async with contextlib.aclosing(events):
            async for event, size in events:
                truncated |= event["type"] == "gap" or event.get("truncated", False)
                if event["type"] in _COUNTED:
                    kept.append((event["type"], value := _value(event), size))
                    total += size
                    while total > _KEPT_BYTES:
                        total, truncated = total - kept.popleft()[2], True
                    if (callback := callbacks[event["type"]]) and isinstance(
                        outcome := callback(value), Awaitable
                    ):
                        await outcome
        stdout, stderr, results, raised = (
            [value for of, value, _ in kept if of == kind] for kind in _COUNTED
        )
        return Execution(
            results,
            "".join(stdout),
            "".join(stderr),
            raised[-1] if raised else None,
            event["execution_count"],
            event["timed_out"],
            truncated,
        )

    async def create_context(
        self,
        name: str | None = None,
        cwd: str | None = None,
        *,
        language: str | None = None,
        idempotency_key: str | None = None,
    ) -> AsyncContext:
        """Start another interpreter, by default of Python. One that already has the name is returned."""
        body = {"name": name, "cwd": cwd, "language": language}
        made = await self._client.json("POST", f"{self._path}/contexts", body, key=idempotency_key)
        return AsyncContext(self._client, self._path, made)

    async def contexts(self) -> list[AsyncContext]:
        """List its interpreters."""
        found = await self._client.json("GET", f"{self._path}/contexts")
        return [AsyncContext(self._client, self._path, body) for body in found]
