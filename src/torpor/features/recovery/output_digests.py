"""Digests of the output that callers have read from processes that still run."""

from __future__ import annotations

import asyncio
import re

import sqlalchemy as sa

from torpor.core.slots import Slot
from torpor.features.recovery.journal import Journal, is_current
from torpor.records import journal
from torpor.records.journal import Step, entries

_GATHER_SECONDS = 0.05  # most commands end sooner, and then their exit holds the digest
_DIGEST = re.compile(r"\d{1,19}:[0-9a-f]{8}(,\d{1,19}:[0-9a-f]{8}){2}", re.ASCII)


def checked(said: object) -> str | None:
    """A digest as `guest.digest` writes it, or None."""
    return said if isinstance(said, str) and _DIGEST.fullmatch(said) else None


def note(keeper: Journal, slot: Slot, process_id: str, digest: str) -> None:
    """Nobody waits for this to be durable. Each process has one entry, which the next replaces."""
    journal_state = keeper.journal_state(slot)
    if not journal_state.printed:
        keeper.host.tasks.spawn(_write_later(keeper, slot))
    journal_state.printed[process_id] = slot.record.generation, digest


async def _write_later(keeper: Journal, slot: Slot) -> None:
    await asyncio.sleep(_GATHER_SECONDS)
    await write(keeper, slot)


async def write(keeper: Journal, slot: Slot) -> None:
    journal_state = keeper.journal_state(slot)
    record, noted, journal_state.printed = slot.record, journal_state.printed, {}
    rows = [
        keeper.row(record, process_id) | {"step": Step.PRINTED, "data": {"printed": digest}}
        for process_id, (generation, digest) in noted.items()
        if generation == record.generation
    ]

    def replace(connection: sa.Connection) -> None:
        former = entries.c.sandbox_id == slot.id, entries.c.step == Step.PRINTED
        journal.delete(connection, entries, *former, entries.c.id.in_([row["id"] for row in rows]))
        if is_current(connection, record):
            connection.execute(entries.insert(), rows)

    if rows:
        await keeper.host.records.write(replace)
