"""A sandbox's events and its meter."""

from __future__ import annotations

import dataclasses
import datetime
import json
from collections.abc import AsyncGenerator, Generator
from typing import TYPE_CHECKING, Any, Generic

from torpor.errors import UnavailableError
from torpor.sdk.base import SandboxHandle
from torpor.sdk.modes import Handle, M, call, iteration
from torpor.sdk.values import Value, timestamp

if TYPE_CHECKING:
    from torpor.sdk.client import Client

_PAGE = 1000


@dataclasses.dataclass(frozen=True)
class Event(Value):
    id: int
    sandbox_id: str | None
    at: float
    kind: str
    actor: str
    data: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Usage(Value):
    active_seconds: float
    resting_seconds: float
    cpu_seconds: float
    stored_bytes: int
    cost: float


async def read_events(
    client: Client, sandbox: str | None, after: int, follow: bool
) -> AsyncGenerator[Event, None]:
    """One sandbox's events, or with None the project's."""
    while not follow:
        page = await client.json(
            "GET", "/events", params={"sandbox": sandbox, "after": after, "limit": _PAGE}
        )
        for body in page:
            yield Event.from_json(body)
        if len(page) < _PAGE:
            return
        after = page[-1]["id"]
    attempt = 0
    while True:
        try:
            async with client.stream(
                "GET", "/events/follow", params={"sandbox": sandbox, "after": after}
            ) as reply:
                attempt, rest = 0, b""
                while piece := await reply.piece():
                    *lines, rest = (rest + piece).split(b"\n")
                    for line in lines:
                        yield (event := Event.from_json(json.loads(line)))
                        after = event.id
                return
        except UnavailableError as error:
            await client.before_retry(error, attempt)
            attempt += 1


class Trail(SandboxHandle[M]):
    def events(self, after: int | Event | None = None, follow: bool = False) -> Any:
        """A list of its events after the given one. With `follow`, an iterator that waits for more.

        On an `AsyncSandbox`, await the result or use it in `async for`.
        """
        start = after.id if isinstance(after, Event) else after or 0
        found: Any = _Events(self._client, self.id, start, follow)
        if self._client.blocking:
            return found.each() if follow else list(found.each())
        return found

    @call
    async def usage(
        self, since: float | datetime.datetime | None = None, until: float | datetime.datetime | None = None
    ) -> Usage:
        """What the meter has counted, between two moments if they are given."""
        params = {"since": timestamp(since), "until": timestamp(until)}
        return Usage.from_json(await self._client.json("GET", f"{self._path}/usage", params=params))


class _Events(Handle[M], Generic[M]):
    def __init__(self, client: Client, sandbox_id: str, after: int, follow: bool) -> None:
        self._client, self._query = client, (sandbox_id, after, follow)

    @iteration
    def each(self) -> AsyncGenerator[Event, None]:
        return read_events(self._client, *self._query)

    def __aiter__(self) -> AsyncGenerator[Event, None]:
        return read_events(self._client, *self._query)

    def __await__(self) -> Generator[Any, None, list[Event]]:
        async def collect() -> list[Event]:
            return [event async for event in self]

        return collect().__await__()
