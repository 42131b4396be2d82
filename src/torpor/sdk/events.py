"""Events and the meter, for one sandbox or the whole project."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import json
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic

from torpor.errors import InvalidError, UnavailableError
from torpor.sdk.base import SandboxHandle
from torpor.sdk.modes import Handle, M, call, class_call, iteration
from torpor.sdk.usage import Interval, Usage, UsageReport, UsageRow
from torpor.sdk.values import Value, timestamp

if TYPE_CHECKING:
    from torpor.sdk.client import Client

Moment = float | datetime.datetime | None


@dataclasses.dataclass(frozen=True)
class Event(Value):
    id: int
    sandbox_id: str | None
    at: float
    kind: str
    actor: str
    data: dict[str, Any]


def _period(since: Moment, until: Moment) -> dict[str, float | None]:
    return {"since": timestamp(since), "until": timestamp(until)}


class EventCalls(SandboxHandle[M]):
    def events(self, after: int | Event | None = None, follow: bool = False, **only: Any) -> Any:
        """A list of its events after the given one. With `follow`, an iterator that waits for more.

        `only` takes `kinds`, `since`, `until`, `limit`, and `tail` to begin that many from the end.
        On an `AsyncSandbox`, await the result or use it in `async for`.
        """
        found: Any = _Events(self._client, after, follow, sandbox=self.id, **only)
        if self._client.blocking:
            return found.each() if follow else list(found.each())
        return found

    @classmethod
    def project_events(cls, after: int | Event | None = None, follow: bool = False, **only: Any) -> Any:
        """Like `events`, for every sandbox. Since there may be very many, it is always an iterator."""
        found: Any = _Events(client := cls._connect(), after, follow, **only)
        return found.each() if client.blocking else found

    @call
    async def usage(self, since: Moment = None, until: Moment = None) -> Usage:
        """What the meter has counted, between two moments if they are given."""
        params = _period(since, until)
        return Usage.from_json(await self._client.json("GET", f"{self._path}/usage", params=params))

    @call
    async def timeline(self, since: Moment = None, until: Moment = None) -> list[Interval]:
        """The last 1,000 stretches that it spent in one state, oldest first."""
        found = await self._client.json("GET", f"{self._path}/timeline", params=_period(since, until))
        return [Interval.from_json(each) for each in found]

    @class_call
    async def project_usage(
        cls: Any,
        by: str | Sequence[str] = "sandbox",
        labels: Mapping[str, str] | None = None,
        since: Moment = None,
        until: Moment = None,
        *,
        sandbox: str | None = None,
    ) -> UsageReport:
        """Usage grouped by any of `sandbox`, `label:KEY` and one of `hour`, `day`, `week` and `month`."""
        groups = [by] if isinstance(by, str) else list(by)
        params = {"by": groups, "label": [f"{key}={value}" for key, value in (labels or {}).items()]}
        body = await cls._connect().json(
            "GET", "/usage", params={**params, "sandbox": sandbox, **_period(since, until)}
        )
        rows = [UsageRow.from_json(each) for each in body["rows"]]
        return UsageReport(groups, rows, Usage.from_json(body["total"]), body["prices"])


class _Events(Handle[M], Generic[M]):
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

    @iteration
    def each(self) -> AsyncGenerator[Event, None]:
        return self.__aiter__()

    async def __aiter__(self) -> AsyncGenerator[Event, None]:
        count = 0
        async with contextlib.aclosing(self._read()) as events:
            async for event in events:
                yield event
                if (count := count + 1) == self._limit:
                    return

    async def _read(self) -> AsyncGenerator[Event, None]:
        """Goes on after the last event if the connection breaks."""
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
