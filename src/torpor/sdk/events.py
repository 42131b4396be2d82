"""Events and usage, for one sandbox or the whole project."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import json
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

from torpor.errors import InvalidError, UnavailableError
from torpor.sdk.base import SandboxHandle
from torpor.sdk.client import Client
from torpor.sdk.transport import iterate
from torpor.sdk.usage import Interval, Usage, UsageReport, UsageRow
from torpor.sdk.values import Value, timestamp

Moment = float | datetime.datetime | None


@dataclasses.dataclass(frozen=True)
class Event(Value):
    """One entry in the project's audit trail."""

    id: int
    """Its number, which gives the order. Pass it as `after` to read on from here."""
    sandbox_id: str | None
    """The sandbox that it concerns, if any."""
    at: float
    """When it happened, as Unix time."""
    kind: str
    """What happened, such as `created` or `paused`."""
    actor: str
    """Who caused it."""
    data: dict[str, Any]
    """Details, which depend on the kind."""


class EventFilter(TypedDict, total=False):
    """The keyword arguments that narrow a query for events."""

    kinds: str | Sequence[str] | None
    since: Moment
    until: Moment
    limit: int | None
    tail: int | None


def _period(since: Moment, until: Moment) -> dict[str, float | None]:
    return {"since": timestamp(since), "until": timestamp(until)}


class EventCalls(SandboxHandle):
    def events(
        self, after: int | Event | None = None, follow: bool = False, **only: Unpack[EventFilter]
    ) -> AsyncEvents:
        """Read its events after the given one: await a list, or use `async for`. `follow` waits for more.

        `only` takes `kinds`, `since`, `until`, `limit`, and `tail` to begin that many from the end.
        """
        return AsyncEvents(self._client, after, follow, sandbox=self.id, **only)

    @classmethod
    def project_events(
        cls,
        after: int | Event | None = None,
        follow: bool = False,
        *,
        sandbox: str | None = None,
        **only: Unpack[EventFilter],
    ) -> AsyncEvents:
        """Iterate over the events of the whole project, or of `sandbox`. It filters as `events` does."""
        return AsyncEvents(cls._connect(), after, follow, sandbox=sandbox, **only)

    async def usage(self, since: Moment = None, until: Moment = None) -> Usage:
        """Return its metered time, storage and cost, between two moments if they are given."""
        params = _period(since, until)
        return Usage.from_json(await self._client.json("GET", f"{self._path}/usage", params=params))

    async def timeline(self, since: Moment = None, until: Moment = None) -> list[Interval]:
        """List the last 1,000 intervals that it spent in one state, oldest first."""
        found = await self._client.json("GET", f"{self._path}/timeline", params=_period(since, until))
        return [Interval.from_json(each) for each in found]

    @classmethod
    async def project_usage(
        cls,
        by: str | Sequence[str] = "sandbox",
        labels: Mapping[str, str] | None = None,
        since: Moment = None,
        until: Moment = None,
        *,
        sandbox: str | None = None,
    ) -> UsageReport:
        """Report usage by any of `sandbox`, `label:KEY` and one of `hour`, `day`, `week` and `month`."""
        groups = [by] if isinstance(by, str) else list(by)
        params = {"by": groups, "label": [f"{key}={value}" for key, value in (labels or {}).items()]}
        body = await cls._connect().json(
            "GET", "/usage", params={**params, "sandbox": sandbox, **_period(since, until)}
        )
        rows = [UsageRow.from_json(each) for each in body["rows"]]
        return UsageReport(groups, rows, Usage.from_json(body["total"]), body["prices"])


class BlockingEventCalls(SandboxHandle):
    """The calls of `Sandbox` that cannot be generated, since they return other types than their twins."""

    @overload
    def events(
        self, after: int | Event | None = None, follow: Literal[False] = False, **only: Unpack[EventFilter]
    ) -> list[Event]: ...
    @overload
    def events(
        self, after: int | Event | None = None, *, follow: Literal[True], **only: Unpack[EventFilter]
    ) -> Generator[Event, None, None]: ...
    @overload
    def events(
        self, after: int | Event | None = None, follow: bool = False, **only: Unpack[EventFilter]
    ) -> Iterable[Event]: ...
    def events(
        self, after: int | Event | None = None, follow: bool = False, **only: Unpack[EventFilter]
    ) -> Iterable[Event]:
        """List its events after the given one. With `follow`, return an iterator that waits for more.

        `only` takes `kinds`, `since`, `until`, `limit`, and `tail` to begin that many from the end.
        """
        found = iterate(aiter(AsyncEvents(self._client, after, follow, sandbox=self.id, **only)))
        return found if follow else list(found)

    @classmethod
    def project_events(
        cls,
        after: int | Event | None = None,
        follow: bool = False,
        *,
        sandbox: str | None = None,
        **only: Unpack[EventFilter],
    ) -> Generator[Event, None, None]:
        """Iterate over the events of the whole project, or of `sandbox`. It filters as `events` does."""
        return iterate(aiter(AsyncEvents(cls._connect(), after, follow, sandbox=sandbox, **only)))


class AsyncEvents:
    """A query for events. Await it for a list, or use it in `async for`."""

    def __init__(
        self,
        client: Client,
        after: int | Event | None,
        follow: bool,
        *,
        sandbox: str | None = None,
        kinds: str | Sequence[str] | None = None,
        since: Moment = None,
        until: Moment = None,
        limit: int | None = None,
        tail: int | None = None,
    ) -> None:
        if limit is not None and limit < 1:
            raise InvalidError("limit must be at least 1")
        self._client, self._limit, self._tail = client, limit, tail
        self._after = after.id if isinstance(after, Event) else after or 0
        self._path = "/events/follow" if follow else "/events/export"
        self._params = {"sandbox": sandbox, "kind": kinds, **_period(since, until)}

    async def __aiter__(self) -> AsyncGenerator[Event, None]:
        count = 0
        async with contextlib.aclosing(self._read()) as events:
            async for event in events:
                yield event
                if (count := count + 1) == self._limit:
                    return

    async def _read(self) -> AsyncGenerator[Event, None]:
        """Yield the events, and go on after the last one if the connection breaks."""
        client, after, attempt = self._client, self._after, 0
        if self._tail is not None:
            params = {**self._params, "after": after, "limit": self._tail, "last": True}
            if found := await client.json("GET", "/events", params=params):
                after = found[0]["id"] - 1
        while True:
            try:
                async with client.stream("GET", self._path, params={**self._params, "after": after}) as reply:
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

    def __await__(self) -> Generator[Any, None, list[Event]]:
        async def collect() -> list[Event]:
            return [event async for event in self]

        return collect().__await__()
