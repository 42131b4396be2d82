"""Digests of the output that callers have read from processes that still run."""

from __future__ import annotations

import asyncio
import re

import sqlalchemy as sa

from torpor.core.slots import Slot
from torpor.features.recovery.journal import Journal, is_current
from torpor.records import journal
from torpor.records.journal import EntryKind, entries

_GATHER_SECONDS = 0.05  # most commands end sooner, and then their exit holds the digest
_DIGEST = re.compile(r"\d{1,19}:[0-9a-f]{8}(,\d{1,19}:[0-9a-f]{8}){2}", re.ASCII)


def checked(value: object) -> str | None:
    """The value if it is a digest as `guest.digest` writes it, or else None."""
    return value if isinstance(value, str) and _DIGEST.fullmatch(value) else None


def note(store: Journal, slot: Slot, process_id: str, digest: str) -> None:
    """Journal a digest soon, without waiting. Each process has one entry, which the next replaces."""
    state = store.state(slot)
    if not state.printed:
        store.host.tasks.spawn(_write_later(store, slot))
    state.printed[process_id] = slot.record.generation, digest


async def _write_later(store: Journal, slot: Slot) -> None:
    await asyncio.sleep(_GATHER_SECONDS)
    await write(store, slot)


async def write(store: Journal, slot: Slot) -> None:
    state = store.state(slot)
    record, noted, state.printed = slot.record, state.printed, {}
    rows = [
        store.row(record, process_id) | {"step": EntryKind.PRINTED, "data": {"printed": digest}}
        for process_id, (generation, digest) in noted.items()
        if generation == record.generation
    ]

    def replace(connection: sa.Connection) -> None:
        former = entries.c.sandbox_id == slot.id, entries.c.step == EntryKind.PRINTED
        journal.delete(connection, entries, *former, entries.c.id.in_([row["id"] for row in rows]))
        if is_current(connection, record):
            connection.execute(entries.insert(), rows)

    if rows:
        await store.host.records.write(replace)
