"""The event log: writing events, and reading or following them."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any

import sqlalchemy as sa

from torpor.core import principal
from torpor.core.clock import Clock
from torpor.core.event_limits import DROPPED, EventLimits, trim
from torpor.records import events, sandboxes
from torpor.records.database import Records, after_commit
from torpor.records.events import EVERYTHING, EventRecord, Filter

PAGE = 1000
_INSERT = events.table.insert()


class Events:
    def __init__(
        self, records: Records, clock: Clock, poll_seconds: Callable[[], float | None] = lambda: None
    ) -> None:
        self._records, self._clock = records, clock
        self._followers: weakref.WeakValueDictionary[tuple[str, str | None], asyncio.Event]
        self._followers = weakref.WeakValueDictionary()
        self._limits = EventLimits()
        self._poll_seconds = poll_seconds  # set where other hosts write events too

    def add(
        self,
        connection: sa.Connection,
        project_id: str,
        sandbox_id: str | None,
        kind: str,
        data: Mapping[str, Any] | None = None,
        *,
        at: float | None = None,
    ) -> None:
        """Write an event in the transaction of the change that it describes."""
        who = principal.current.get()
        row = {"project_id": project_id, "sandbox_id": sandbox_id, "kind": kind, "data": dict(data or {})}
        connection.execute(
            _INSERT, row | {"at": at or self._clock.now(), "actor": who.name if who else "daemon"}
        )
        after_commit(connection, lambda: self._announce(project_id, sandbox_id))
        if sandbox_id:
            after_commit(connection, lambda: self._count(project_id, sandbox_id, kind, data or {}))

    def _count(self, project_id: str, sandbox_id: str, kind: str, data: Mapping[str, Any]) -> None:
        def write(connection: sa.Connection) -> None:
            if dropped := trim(connection, sandbox_id, kind):
                self.add(connection, project_id, sandbox_id, DROPPED, dropped)

        if self._limits.count(sandbox_id, kind, data):
            self._records.write_later(write)

    def note(
        self, project_id: str, sandbox_id: str | None, kind: str, data: Mapping[str, Any] | None = None
    ) -> None:
        """Queue an event without waiting. It is written before every later write."""
        at = self._clock.now()
        self._records.write_later(lambda c: self.add(c, project_id, sandbox_id, kind, data, at=at))

    async def page(
        self,
        project_id: str,
        sandbox_id: str | None,
        after: int,
        limit: int,
        only: Filter = EVERYTHING,
        *,
        last: bool = False,
    ) -> list[EventRecord]:
        await self._records.flush()
        return await self._records.read(
            lambda c: events.page(c, project_id, sandbox_id, after, limit, only, last=last)
        )

    async def pages(
        self, project_id: str, sandbox_id: str | None, after: int, only: Filter = EVERYTHING, *, follow: bool
    ) -> AsyncGenerator[list[EventRecord], None]:
        """Yield the events after this one.

        `follow` waits for more, until the sandbox, if any, is terminated.
        """

        def read(connection: sa.Connection) -> tuple[list[EventRecord], bool]:
            record = sandboxes.get(connection, sandbox_id) if follow and sandbox_id else None
            ended = record is not None and record.state is sandboxes.State.TERMINATED
            return events.page(connection, project_id, sandbox_id, after, PAGE, only), ended

        while True:
            written = self._followers.setdefault((project_id, sandbox_id), asyncio.Event())
            await self._records.flush()
            found, ended = await self._records.read(read)
            if found:
                yield found
                after = found[-1].id
            if len(found) < PAGE:
                if ended or not follow:
                    return
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._poll_seconds()):
                        await written.wait()

    def _announce(self, project_id: str, sandbox_id: str | None) -> None:
        for key in ((project_id, sandbox_id), (project_id, None)):
            if written := self._followers.pop(key, None):
                written.set()
