"""The usage meter: one interval for each stretch in one state, less the time that the guest was frozen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from pydantic import Field

from torpor.core.clock import Clock
from torpor.core.guest import Guest, Reading
from torpor.core.slots import Slot, Slots
from torpor.records.database import Records
from torpor.records.intervals import table
from torpor.records.sandboxes import SandboxRecord, State
from torpor.settings import Section

BEAT_SECONDS = 10  # the most that a running sandbox goes unmetered if its host is lost
_CHANGE_OF_PACE = 0.25  # in the share of the time that is spent frozen, or on one CPU

_OPEN = table.select().where(table.c.sandbox_id == sa.bindparam("sandbox"), table.c.is_open)
_UPDATE = table.update().where(table.c.id == sa.bindparam("row"))
_INSERT = table.insert()


class Prices(Section):
    price_vcpu_hour: float = Field(default=0.0362, ge=0, allow_inf_nan=False)
    price_gib_hour: float = Field(default=0.0116, ge=0, allow_inf_nan=False)
    price_stored_gb_hour: float = Field(default=0.00016, ge=0, allow_inf_nan=False)


class Sample:
    """What a guest has used since its usage was last recorded. Call `written` once this is recorded."""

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
            seconds = row.seconds if at is None else self._length(row, at)
            ending = {"cpu_mark": sample.now.cpu_seconds, "is_open": not close}
            if _pace_changed(row, seconds - row.seconds, sample):
                # A period that cuts an interval gets a share of it, so each interval must be of one kind.
                connection.execute(_UPDATE, {"row": row.id, "is_open": False})
                new = {name: value for name, value in row._asdict().items() if name != "id"} | ending
                new |= {name: new[name] + row.seconds for name in ("started_at", "started_steady")}
                new |= {"frozen_seconds": sample.frozen_seconds, "cpu_seconds": sample.cpu_seconds}
                connection.execute(_INSERT, new | {"seconds": seconds - row.seconds})
                continue
            changes = {
                "seconds": seconds,
                "frozen_seconds": row.frozen_seconds + sample.frozen_seconds,
                "cpu_seconds": row.cpu_seconds + sample.cpu_seconds,
            }
            connection.execute(_UPDATE, changes | ending | {"row": row.id})

    async def adopt(self, sandbox_id: str, guest: Guest) -> None:
        """Resume metering where the former daemon stopped. A guest that it left frozen has not run since."""
        row = await self._records.read(lambda c: c.execute(_OPEN, {"sandbox": sandbox_id}).first())
        if row is None or row.cpu_mark is None:
            guest.metered = Reading(0, guest.instance.usage().cpu_seconds)
            return
        unseen = self._length(row, self._clock.steady()) - row.seconds
        left_frozen = (guest.instance.frozen or guest.instance.found_suspended) and row.state == State.RUNNING
        guest.metered = Reading(guest.frozen_seconds() - unseen if left_frozen else 0, row.cpu_mark)

    async def beat(self) -> None:
        """Record the usage of every running sandbox so far."""
        await self._write([slot for slot, _ in self._slots.living() if not slot.lock.locked()])

    async def catch_up(self, sandbox_id: str | None) -> None:
        """Record the usage of one sandbox, or of all, before it is read, so that no crash takes it back."""
        if sandbox_id is None:
            return await self.beat()
        async with self._slots.locked(sandbox_id) as slot:
            await self._write([slot])

    async def _write(self, slots: Sequence[Slot]) -> None:
        at = self._clock.steady()
        samples = {
            slot.id: Sample(slot.guest) for slot in slots if slot.guest and slot.record.state is State.RUNNING
        }

        def write(connection: sa.Connection) -> None:
            for sandbox_id, sample in samples.items():
                self.advance(connection, sandbox_id, sample, at, close=False)

        if samples:
            # At once, so that a move that begins meanwhile does not count the same time again.
            for sample in samples.values():
                sample.written()
            await self._records.write(write)

    def seconds_of(self, row: sa.Row[Any]) -> float:
        """An interval's length: as far as it is recorded if it is running, and otherwise until now."""
        if row.is_open and row.state != State.RUNNING:
            return self._length(row, self._clock.steady())
        return float(row.seconds)

    def _length(self, row: sa.Row[Any], at: float) -> float:
        if row.boot_id == self._clock.boot_id:
            return max(float(row.seconds), at - float(row.started_steady))
        if row.state == State.RUNNING:  # no guest outlives its host
            return float(row.seconds)
        return max(float(row.seconds), self._clock.now() - float(row.started_at))


def _pace_changed(row: sa.Row[Any], seconds: float, sample: Sample) -> bool:
    if row.state != State.RUNNING or min(row.seconds, seconds) < 1:
        return False
    pairs = (row.frozen_seconds, sample.frozen_seconds), (row.cpu_seconds, sample.cpu_seconds)
    return any(abs(before / row.seconds - now / seconds) > _CHANGE_OF_PACE for before, now in pairs)
