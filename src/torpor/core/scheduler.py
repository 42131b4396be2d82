"""Runs work that falls due by the clock, with a task for each item, so that no item holds up another."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Set

import sqlalchemy as sa

from torpor.core.host import Host
from torpor.core.tasks import Job
from torpor.errors import TorporError

# Given the time, the ids to leave out and the most that are wanted, it returns the ids that are due, and
# when the next one falls due.
Source = Callable[[float, Set[str], int | None], Awaitable[tuple[list[str], float | None]]]
# Given a failure and the previous delay, or 0, it returns the seconds until the next attempt.
RetryDelay = Callable[[Exception, float], float]

RETRY_SECONDS, LONGEST_RETRY_SECONDS = 10, 300
_RETRIES_AT_ONCE = 4
_CHEAP_REFUSALS = ("quota_exceeded", "host_full", "no_capacity", "daemon_stopping")  # no guest is started

log = logging.getLogger(__name__)


def due_rows(host: Host, due_at: sa.Column[float], sandbox_id: sa.Column[str] | None = None) -> Source:
    """A source of the rows whose `due_at` has come, oldest first, among this host's sandboxes.

    `sandbox_id` is the column that names a row's sandbox, unless the rows are the sandboxes themselves.
    """

    async def source(now: float, skip: Set[str], limit: int | None) -> tuple[list[str], float | None]:
        mine = host.cluster.owns(sandbox_id)
        due = sa.select(due_at.table.c.id).where(due_at <= now, mine).order_by(due_at)
        due = due.limit(None if limit is None else len(skip) + limit)
        later = sa.select(sa.func.min(due_at)).where(due_at > now, mine)
        ids, next_at = await host.records.read(lambda c: (c.scalars(due).all(), c.scalar(later)))
        return [each for each in ids if each not in skip][:limit], next_at

    return source


def due_items(times: Callable[[], Iterable[tuple[str, float]]]) -> Source:
    """A source of items in memory. `times` gives each one's id and when it is due."""

    async def source(now: float, skip: Set[str], limit: int | None) -> tuple[list[str], float | None]:
        due, next_at = [], math.inf
        for item, at in times():
            if at <= now and item not in skip:
                due.append(item)
            elif now < at < next_at:
                next_at = at
        return due[:limit], next_at

    return source


def back_off(error: Exception, previous: float) -> float:
    """Double the delay, unless the attempt was refused before it cost anything."""
    if _code(error) in _CHEAP_REFUSALS:
        return RETRY_SECONDS
    return min(2 * previous or RETRY_SECONDS, LONGEST_RETRY_SECONDS)


def _code(error: Exception) -> str | None:
    return error.code if isinstance(error, TorporError) else None


class Scheduler:
    """Calls `work` with the id of each item that `source` says is due. `what` names the work in the log.

    `work` must check that its item is still due, and must either raise or leave it no longer due. No item
    has two attempts at once.

    An attempt takes one of `places` until it ends or has had `turn` seconds, and then goes on without one.
    With None there is no limit. An attempt that fails is retried after `retry_delay`, in separate places, so
    that failing items cannot crowd out new ones.
    """

    def __init__(
        self,
        host: Host,
        what: str,
        source: Source,
        work: Callable[[Host, str], Awaitable[None]],
        *,
        places: int | None = 16,
        turn: float = 30,
        retry_delay: RetryDelay = back_off,
    ) -> None:
        self._host, self._what, self._source, self._work = host, what, source, work
        self._places, self._turn, self._retry_delay = places, turn, retry_delay
        self._job: Job | None = None
        self._attempts: dict[str, asyncio.Task[None]] = {}
        self._turn_ends: dict[str, float] = {}  # of the attempts that have a place
        self._retries: dict[str, asyncio.Task[None]] = {}  # each waits to begin its item's next attempt
        self._retry_places = asyncio.Semaphore(_RETRIES_AT_ONCE)

    def start(self) -> None:
        self._job = self._host.tasks.job(self._poll)

    def poll_by(self, moment: float = 0) -> None:
        """Ask the source again no later than `moment`; by default, now."""
        if self._job is not None:
            self._job.run_by(moment)

    def changed(self, item: str, due_at: float | None) -> None:
        """Take note that an item has changed. If it has failed, it no longer waits for its retry."""
        if retry := self._retries.pop(item, None):
            retry.cancel()
        if due_at is not None:
            self.poll_by(due_at)

    def run_now(self, item: str) -> asyncio.Task[None]:
        """Return the item's present attempt, or begin one even if no place is free. It raises nothing."""
        if item not in self._attempts:
            self.changed(item, None)
            self._turn_ends[item] = self._host.clock.now() + self._turn
            self._begin(item, 0)
        return self._attempts[item]

    async def _poll(self) -> float | None:
        now = self._host.clock.now()
        self._turn_ends = {item: end for item, end in self._turn_ends.items() if end > now}
        free = None if self._places is None else self._places - len(self._turn_ends)
        if free is None or free > 0:
            due, next_at = await self._source(now, self._attempts.keys() | self._retries.keys(), free)
            for item in due:
                self.run_now(item)
            if free is None or len(due) < free:
                return next_at
        # More may be due. An attempt that ends before its turn does asks for a poll itself.
        return min(self._turn_ends.values(), default=now)

    def _begin(self, item: str, delay: float) -> asyncio.Task[None]:
        self._attempts[item] = self._host.tasks.spawn(self._attempt(item, delay))
        return self._attempts[item]

    async def _attempt(self, item: str, delay: float) -> None:
        try:
            await self._work(self._host, item)
        except Exception as error:
            if (code := _code(error)) not in ("sandbox_moved", "daemon_stopping"):  # another daemon does it
                log.warning(
                    "%s %s failed, and will be retried: %s", self._what, item, error, exc_info=not code
                )
            if code != "sandbox_moved":
                delay = self._retry_delay(error, delay)
                retry = self._retry(item, delay, self._host.clock.now() + delay)
                self._retries[item] = self._host.tasks.spawn(retry)
        finally:
            del self._attempts[item]
            if self._turn_ends.pop(item, None) is not None or item not in self._retries:
                self.poll_by()

    async def _retry(self, item: str, delay: float, at: float) -> None:
        clock, ended = self._host.clock, asyncio.Event()
        await clock.wait(ended, at)
        async with self._retry_places:
            del self._retries[item]
            self._begin(item, delay).add_done_callback(lambda _: ended.set())
            await clock.wait(ended, clock.now() + self._turn)
