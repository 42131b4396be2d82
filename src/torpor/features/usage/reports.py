"""Reads the meter: totals and their cost, by sandbox, label and period, and one sandbox's timeline."""

from __future__ import annotations

import datetime
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from torpor.core.host import Host
from torpor.core.meter import Prices
from torpor.errors import InvalidError, LimitError
from torpor.records import checkpoints, sandboxes
from torpor.records.intervals import released, table
from torpor.records.sandboxes import RESTING, SandboxRecord, State

MAX_ROWS = 100_000
PERIODS = ("hour", "day", "week", "month")
_LENGTHS = {"hour": 3600, "day": 86400, "week": 7 * 86400}
_FIRST_MONDAY = 4 * 86400  # of 1970


@dataclass
class Usage:
    active_seconds: float = 0
    resting_seconds: float = 0
    frozen_seconds: float = 0  # running, but frozen to be saved or to wait for a reply
    cpu_seconds: float = 0
    stored_bytes: int = 0  # at the end of the time asked about
    stored_gb_hours: float = 0
    cpu_cost: float = 0
    memory_cost: float = 0
    storage_cost: float = 0
    cost: float = 0
    saved: float = 0  # what the resting time would have cost awake

    def add_time(self, prices: Prices, row: Any, seconds: float, part: float) -> None:
        """Add `part` of the `seconds` of an interval, or of a sum of like intervals."""
        for_cpus = row.cpus * prices.price_vcpu_hour / 3600
        for_memory = row.memory_mb / 1024 * prices.price_gib_hour / 3600
        if row.state == State.RUNNING:
            share = part / seconds if seconds else 1
            active = max(0, seconds - row.frozen_seconds) * share
            self.active_seconds += active
            self.frozen_seconds += seconds * share - active
            self.cpu_seconds += row.cpu_seconds * share
            self.cpu_cost += active * for_cpus
            self.memory_cost += active * for_memory
            self.cost += active * (for_cpus + for_memory)
        elif row.state in RESTING:
            self.resting_seconds += part
            self.saved += part * (for_cpus + for_memory)

    def add_storage(self, prices: Prices, byte_seconds: float) -> None:
        gb_hours = byte_seconds / 1e9 / 3600
        self.stored_gb_hours += gb_hours
        self.storage_cost += gb_hours * prices.price_stored_gb_hour
        self.cost += gb_hours * prices.price_stored_gb_hour


@dataclass
class Row(Usage):
    """The usage of one group. What it was not grouped by is empty."""

    sandbox_id: str | None = None
    name: str | None = None
    labels: dict[str, str | None] = field(default_factory=dict)
    period: str | None = None  # when it begins, in UTC


@dataclass
class Interval(Usage):
    state: str = State.RUNNING
    started_at: float = 0
    ended_at: float = 0


@dataclass(frozen=True)
class Query:
    project_id: str
    sandbox_id: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    since: float = -math.inf
    until: float = math.inf

    def __post_init__(self) -> None:
        if self.since > self.until:
            raise InvalidError("since is later than until; swap them", code="invalid_period")

    def covers(self, source: sa.Table) -> list[sa.ColumnElement[bool]]:
        owner, labels = source.c.get("sandbox_id", source.c.id), sandboxes.label_table
        conditions = [owner == self.sandbox_id if self.sandbox_id else source.c.project_id == self.project_id]
        for key, value in self.labels.items():
            match = labels.c.project_id == self.project_id, labels.c.key == key, labels.c.value == value
            conditions.append(owner.in_(sa.select(labels.c.sandbox_id).where(*match)))
        return conditions


@dataclass(frozen=True)
class Grouping:
    sandbox: bool = False
    labels: tuple[str, ...] = ()
    period: str | None = None

    @classmethod
    def parse(cls, entries: Sequence[str]) -> Grouping:
        words = {each.strip().lower() for each in entries if each[:6].lower() not in ("label:", "label=")}
        labels = tuple(
            dict.fromkeys(each[6:] for each in entries if each[:6].lower() in ("label:", "label="))
        )
        periods = words & set(PERIODS)
        if words - periods - {"sandbox"} or len(periods) > 1 or not all(labels) or len(labels) > 8:
            raise InvalidError(
                f"cannot group by {', '.join(entries)[:200]!r}; choose from sandbox, label:KEY (up to 8) "
                f"and one of {', '.join(PERIODS)}",
                code="invalid_grouping",
            )
        return cls("sandbox" in words, labels, next(iter(periods), None))


def _period_around(moment: float, period: str) -> tuple[float, float]:
    if period in _LENGTHS:
        start = (moment - _FIRST_MONDAY) // _LENGTHS[period] * _LENGTHS[period] + _FIRST_MONDAY
        return start, start + _LENGTHS[period]
    day = datetime.datetime.fromtimestamp(moment // 86400 * 86400, datetime.UTC).replace(day=1)
    return day.timestamp(), (day + datetime.timedelta(days=31)).replace(day=1).timestamp()


def _pieces(
    query: Query, period: str | None, start: float, end: float
) -> Iterator[tuple[float, float, float]]:
    """Cut the part of an interval that the query covers into periods. Yields (period's start, start, end)."""
    start, end = max(start, query.since), min(end, query.until)
    while start < end:
        begins, ends = _period_around(start, period) if period else (0, end)
        yield begins, start, min(end, ends)
        start = ends


def _part(row: Any, seconds: float, start: float, end: float) -> float:
    return seconds if (start, end) == (row.started_at, row.started_at + seconds) else end - start


class _Tally:
    def __init__(self, host: Host, connection: sa.Connection, query: Query, by: Grouping) -> None:
        self._host, self._connection, self._query, self._by = host, connection, query, by
        self._rows: dict[tuple[Any, ...], Row] = {}
        self._known: dict[str, tuple[str | None, dict[str, str]]] = defaultdict(lambda: (None, {}))
        if by.sandbox or by.labels:
            source = sandboxes.table
            known = sa.select(source.c.id, source.c.name, source.c.labels).where(*query.covers(source))
            self._known |= {row.id: (row.name, row.labels) for row in connection.execute(known)}

    def rows(self) -> list[Row]:
        self._add_time()
        self._add_storage()
        return sorted(
            self._rows.values(),
            key=lambda row: (row.period or "", [each or "" for each in row.labels.values()], -row.cost),
        )

    def _row(self, sandbox_id: str, begins: float) -> Row:
        by, (name, labels) = self._by, self._known[sandbox_id]
        key = (by.sandbox and sandbox_id, begins, *map(labels.get, by.labels))
        if key not in self._rows:
            if len(self._rows) >= MAX_ROWS:
                message = f"that is over {MAX_ROWS:,} rows; ask for less time, or for longer periods"
                raise LimitError(message, code="too_many_rows")
            row = self._rows[key] = Row(labels={each: labels.get(each) for each in by.labels})
            if by.sandbox:
                row.sandbox_id, row.name = sandbox_id, name
            if by.period:
                row.period = f"{datetime.datetime.fromtimestamp(begins, datetime.UTC):%Y-%m-%dT%H:%M:%SZ}"
        return self._rows[key]

    def _add_time(self) -> None:
        query, meter, c = self._query, self._host.meter, table.c
        mine = *query.covers(table), c.state.in_([State.RUNNING, *RESTING])
        # The database sums those that need no cutting, which are nearly all.
        inside = ~c.is_open & (c.started_at >= query.since) & (c.started_at + c.seconds <= query.until)
        if self._by.period is None:
            like = c.sandbox_id, c.state, c.cpus, c.memory_mb
            sums = (
                sa.func.sum(each).label(each.name) for each in (c.seconds, c.frozen_seconds, c.cpu_seconds)
            )
            for row in self._connection.execute(sa.select(*like, *sums).where(*mine, inside).group_by(*like)):
                self._row(row.sandbox_id, 0).add_time(meter.prices, row, row.seconds, row.seconds)
            mine = *mine, ~inside
        for row in self._connection.execute(table.select().where(*mine, _overlaps(query))):
            seconds = meter.seconds_of(row)
            for begins, start, end in _pieces(
                query, self._by.period, row.started_at, row.started_at + seconds
            ):
                part = _part(row, seconds, start, end)
                self._row(row.sandbox_id, begins).add_time(meter.prices, row, seconds, part)

    def _add_storage(self) -> None:
        query, period, now = self._query, self._by.period, self._host.clock.now()
        point = checkpoints.table.c
        for source, size_bytes, began_at, ended_at in (
            (released, released.c.size_bytes, released.c.created_at, released.c.ended_at),
            (
                checkpoints.table,
                point.held_bytes,
                sa.func.coalesce(point.held_since, point.created_at),
                sa.null(),
            ),
        ):
            columns = source.c.sandbox_id, size_bytes, began_at, ended_at
            found = sa.select(*columns).where(*query.covers(source), began_at <= query.until)
            if source is released:
                found = found.where(ended_at > query.since)
            for sandbox_id, size, start, ended in self._connection.execute(found):
                # After a step back of the clock, one that is still stored seems to lie in the future.
                last = max(now, start + 0.001) if ended is None else ended
                for begins, since, until in _pieces(query, period, start, last):
                    row = self._row(sandbox_id, begins)
                    row.add_storage(self._host.meter.prices, size * (until - since))
                    row.stored_bytes += size if ended is None or until < ended else 0


def _overlaps(query: Query) -> sa.ColumnElement[bool]:
    c = table.c
    return (c.started_at < query.until) & (c.is_open | (c.started_at + c.seconds > query.since))


async def report(host: Host, query: Query, by: Grouping) -> list[Row]:
    await host.meter.catch_up(query.sandbox_id)
    return await host.records.read(lambda connection: _Tally(host, connection, query, by).rows())


async def total(host: Host, query: Query) -> Usage:
    return summed(await report(host, query, Grouping()))


def summed(rows: Sequence[Row]) -> Usage:
    whole = Usage(**{name: sum(getattr(row, name) for row in rows) for name in vars(Usage())})
    whole.stored_bytes = sum(row.stored_bytes for row in rows if row.period == rows[-1].period)
    return whole


async def timeline(host: Host, record: SandboxRecord, query: Query, limit: int) -> list[Interval]:
    """The last `limit` stretches in one state, oldest first. Their cost leaves out storage."""

    def read(connection: sa.Connection) -> list[Interval]:
        mine = table.select().where(table.c.sandbox_id == record.id, _overlaps(query))
        found: list[Interval] = []
        with connection.execute(mine.order_by(table.c.id.desc())) as rows:
            for row in rows:
                seconds = host.meter.seconds_of(row)
                for _, start, end in _pieces(query, None, row.started_at, row.started_at + seconds):
                    if not found or found[-1].state != row.state:
                        if len(found) == limit:
                            return found
                        found.append(Interval(state=row.state, ended_at=end))
                    found[-1].started_at = start
                    found[-1].add_time(host.meter.prices, row, seconds, _part(row, seconds, start, end))
        return found

    await host.meter.catch_up(record.id)
    return (await host.records.read(read))[::-1]
