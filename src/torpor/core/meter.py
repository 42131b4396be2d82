"""The meter: an interval for each stretch in one state, less the time that the guest was frozen."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from pydantic import Field

from torpor.core.clock import Clock
from torpor.core.guest import Guest, Reading
from torpor.core.slots import Slots
from torpor.records import checkpoints
from torpor.records.database import Records
from torpor.records.intervals import table
from torpor.records.sandboxes import RESTING, SandboxRecord, State
from torpor.settings import Section

BEAT_SECONDS = 10  # the most that a running sandbox goes unmetered if its host is lost

_OPEN = table.select().where(table.c.sandbox_id == sa.bindparam("sandbox"), table.c.is_open)
_UPDATE = table.update().where(table.c.id == sa.bindparam("row"))
_INSERT = table.insert()


class Prices(Section):
    price_vcpu_hour: float = Field(default=0.0362, ge=0, allow_inf_nan=False)
    price_gib_hour: float = Field(default=0.0116, ge=0, allow_inf_nan=False)


@dataclass
class Usage:
    active_seconds: float = 0
    resting_seconds: float = 0
    cpu_seconds: float = 0
    stored_bytes: int = 0
    cost: float = 0


class Sample:
    """What a guest has used since the records last heard of it. Call `written` once they have."""

    def __init__(self, guest: Guest | None, *, running: bool = True) -> None:
        self._guest = guest
        before = guest.metered if guest else Reading()
        if guest is None:
            self.now = before
        else:  # a resting guest is frozen, so reading its CPU time would only slow the wake
            self.now = guest.reading() if running else Reading(guest.frozen_seconds(), before.cpu_seconds)
        self.frozen_seconds = self.now.frozen_seconds - before.frozen_seconds if running else 0
        self.cpu_seconds = self.now.cpu_seconds - before.cpu_seconds

    def written(self) -> None:
        if self._guest is not None:
            self._guest.metered = self.now


class Meter:
    def __init__(self, records: Records, clock: Clock, slots: Slots) -> None:
        self._records, self._clock, self._slots = records, clock, slots
        self.prices = Prices.load()

    def begin(self, connection: sa.Connection, record: SandboxRecord, guest: Guest | None, at: float) -> None:
        """Open an interval for the record's state at the steady time `at`."""
        if record.state is not State.TERMINATED:
            row = {"project_id": record.project_id, "sandbox_id": record.id, "state": record.state}
            start = {"started_at": self._clock.now() - (self._clock.steady() - at), "started_steady": at}
            size = {"cpus": record.spec.cpus, "memory_mb": record.spec.memory_mb}
            totals = {"seconds": 0, "frozen_seconds": 0, "cpu_seconds": 0, "is_open": True}
            mark = {"boot_id": self._clock.boot_id, "cpu_mark": guest.metered.cpu_seconds if guest else None}
            connection.execute(_INSERT, row | start | size | totals | mark)

    def advance(
        self, connection: sa.Connection, sandbox_id: str, sample: Sample, at: float | None, *, close: bool
    ) -> None:
        """Bring the open interval up to the steady time `at`. With None it ends where it was last seen."""
        for row in connection.execute(_OPEN, {"sandbox": sandbox_id}).all():
            changes = {
                "seconds": row.seconds if at is None else self._length(row, at),
                "frozen_seconds": row.frozen_seconds + sample.frozen_seconds,
                "cpu_seconds": row.cpu_seconds + sample.cpu_seconds,
                "cpu_mark": sample.now.cpu_seconds,
            }
            connection.execute(_UPDATE, changes | {"row": row.id, "is_open": not close})

    def cpu_mark(self, connection: sa.Connection, sandbox_id: str) -> float | None:
        row = connection.execute(_OPEN, {"sandbox": sandbox_id}).first()
        return row.cpu_mark if row else None

    async def beat(self) -> None:
        """Write down how far each running sandbox has got."""
        at = self._clock.steady()
        samples = {
            slot.id: Sample(guest)
            for slot, guest in self._slots.living()
            if slot.record.state is State.RUNNING and not slot.lock.locked()
        }

        def write(connection: sa.Connection) -> None:
            for sandbox_id, sample in samples.items():
                self.advance(connection, sandbox_id, sample, at, close=False)

        if samples:
            # At once, so that a move that begins meanwhile does not count the same time again.
            for sample in samples.values():
                sample.written()
            await self._records.write(write)

    async def usage(self, sandbox_id: str, since: float | None = None, until: float | None = None) -> Usage:
        mine = table.select().where(table.c.sandbox_id == sandbox_id)
        sizes = sa.select(sa.func.sum(checkpoints.table.c.size_bytes))
        stored = sizes.where(checkpoints.table.c.sandbox_id == sandbox_id)
        async with self._slots.locked(sandbox_id) as slot:
            at = self._clock.steady()
            sample = Sample(slot.guest, running=slot.record.state is State.RUNNING)
            # Behind any beat that is being written, and ahead of the next.
            rows, size = await self._records.write(lambda c: (c.execute(mine).all(), c.scalar(stored)))
        usage = Usage(stored_bytes=int(size or 0))
        for row in rows:
            seconds = self._length(row, at) if row.is_open else row.seconds
            frozen = row.frozen_seconds + (sample.frozen_seconds if row.is_open else 0)
            start = max(row.started_at, -math.inf if since is None else since)
            end = min(row.started_at + seconds, math.inf if until is None else until)
            if end <= start:
                continue
            whole = start == row.started_at and end == row.started_at + seconds
            share = 1 if whole else (end - start) / seconds
            if row.state == State.RUNNING:
                active = max(0, seconds - frozen) * share
                hourly = (
                    row.cpus * self.prices.price_vcpu_hour + row.memory_mb / 1024 * self.prices.price_gib_hour
                )
                usage.active_seconds += active
                usage.cost += active / 3600 * hourly
                usage.cpu_seconds += (row.cpu_seconds + (sample.cpu_seconds if row.is_open else 0)) * share
            elif row.state in RESTING:
                usage.resting_seconds += seconds * share
        return usage

    def _length(self, row: sa.Row[Any], at: float) -> float:
        if row.boot_id == self._clock.boot_id:
            return max(float(row.seconds), at - float(row.started_steady))
        if row.state == State.RUNNING:  # no guest outlives its host
            return float(row.seconds)
        return max(float(row.seconds), self._clock.now() - float(row.started_at))
