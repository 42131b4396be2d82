"""The stateful interpreter."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from torpor import errors
from torpor.errors import UnavailableError
from torpor.sdk.base import SandboxHandle
from torpor.sdk.modes import Handle, M, call
from torpor.sdk.values import Duration, Value, seconds, segment

if TYPE_CHECKING:
    from torpor.sdk.client import Client

_KEPT_BYTES = 64 << 20
_COUNTED = ("stdout", "stderr", "result", "error")


@dataclasses.dataclass(frozen=True)
class CodeResult(Value):
    """One value in all the forms that it has. `png`, `jpeg` and `pdf` are base64."""

    is_main_result: bool
    text: str | None = None
    html: str | None = None
    markdown: str | None = None
    latex: str | None = None
    svg: str | None = None
    png: str | None = None
    jpeg: str | None = None
    pdf: str | None = None
    javascript: str | None = None
    json: Any = None
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)  # other forms, by media type
    truncated: bool = False


@dataclasses.dataclass(frozen=True)
class CodeError(Value):
    name: str
    value: str
    traceback: str

    def __str__(self) -> str:
        return f"{self.name}: {self.value}"


@dataclasses.dataclass(frozen=True)
class Execution:
    results: list[CodeResult]
    stdout: str
    stderr: str
    error: CodeError | None
    execution_count: int
    timed_out: bool
    truncated: bool

    @property
    def text(self) -> str | None:
        """The value of the last expression, as Python shows it."""
        return next((each.text for each in reversed(self.results) if each.is_main_result), None)


class Context(Handle[M]):
    """An interpreter with variables of its own."""

    def __init__(self, client: Client, sandbox_path: str, body: Mapping[str, Any]) -> None:
        self._client = client
        self.id: str = body["id"]
        self.cwd: str = body["cwd"]
        self.language: str = body["language"]
        self._path = f"{sandbox_path}/contexts/{segment(self.id)}"

    def __repr__(self) -> str:
        return f"<Context {self.id}>"

    @call
    async def interrupt(self, *, idempotency_key: str | None = None) -> None:
        """Stop the cell that is running, as Ctrl-C would."""
        await self._client.json("POST", f"{self._path}/interrupt", key=idempotency_key)

    @call
    async def restart(self, *, idempotency_key: str | None = None) -> None:
        """Forget the variables, and end the processes that its cells have started."""
        await self._client.json("POST", f"{self._path}/restart", key=idempotency_key)

    @call
    async def delete(self, *, idempotency_key: str | None = None) -> None:
        await self._client.json("DELETE", self._path, key=idempotency_key)


async def _events(
    client: Client, path: str, body: dict[str, Any], key: str
) -> AsyncGenerator[tuple[dict[str, Any], int], None]:
    """Each event once, with its size, whatever connections break on the way."""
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


class Code(SandboxHandle[M]):
    @call
    async def run_code(
        self,
        code: str,
        context: Context[Any] | str | None = None,
        timeout: Duration | None = None,
        *,
        env: Mapping[str, str] | None = None,
        language: str = "python",
        on_stdout: Callable[[str], object] | None = None,
        on_stderr: Callable[[str], object] | None = None,
        on_result: Callable[[CodeResult], object] | None = None,
        on_error: Callable[[CodeError], object] | None = None,
        idempotency_key: str | None = None,
    ) -> Execution:
        """Run Python whose variables last. An error in the code, or a timeout, is returned in `.error`.

        A `context` given by name is made on first use. The `on_` functions get the output as it comes.
        """
        from torpor.sdk.client import header_key

        body = {"code": code, "timeout": seconds(timeout), "env": env or {}, "language": language}
        body |= {"context": getattr(context, "id", context), "create": isinstance(context, str)}
        listeners = dict(zip(_COUNTED, (on_stdout, on_stderr, on_result, on_error), strict=True))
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
                    if (listener := listeners[event["type"]]) and isinstance(
                        told := listener(value), Awaitable
                    ):
                        await told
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

    @call
    async def create_context(
        self, name: str | None = None, cwd: str | None = None, *, idempotency_key: str | None = None
    ) -> Context[M]:
        """Another interpreter. One that already has the name is returned as it is."""
        body = {"name": name, "cwd": cwd}
        made = await self._client.json("POST", f"{self._path}/contexts", body, key=idempotency_key)
        return Context(self._client, self._path, made)

    @call
    async def contexts(self) -> list[Context[M]]:
        found = await self._client.json("GET", f"{self._path}/contexts")
        return [Context(self._client, self._path, body) for body in found]
