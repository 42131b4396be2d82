"""Bounds the bytes of a sandbox's recorded requests: those under way, and the responses that are kept."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator

import sqlalchemy as sa

from torpor.core.host import Host
from torpor.core.slots import Slot
from torpor.errors import LimitError
from torpor.features.recovery.journal import Journal
from torpor.records.journal import effects
from torpor.units import MIB, format_size

ROW_BYTES = 4096  # what a request counts for beside its response
_HEADROOM = 64 * MIB  # past the limit, for the responses to requests that have been sent


class Allowance:
    def __init__(self, host: Host, slot: Slot) -> None:
        self._host, self._slot, self._journal = host, slot, host.use(Journal)
        self._state = self._journal.state(slot)
        self._limit = slot.record.spec.disk_mb * MIB

    async def load(self) -> None:
        """Count the recorded bytes, if they are not known.

        Well before the limit, ask for a checkpoint to free most.
        """
        while self._state.recorded is None:
            saves, size = self._state.saves, await self._count()
            if self._state.recorded is None and saves == self._state.saves:
                self._state.recorded = size
        if self._state.size >= self._limit // 4:
            self._state.outgrown.set()

    async def _count(self) -> int:
        head = sa.func.length(sa.cast(effects.c.outcome, sa.Text))
        query = sa.select(effects.c.body_file, sa.func.length(effects.c.body), head)
        mine = query.where(effects.c.sandbox_id == self._slot.id)
        rows = await self._host.records.read(lambda connection: connection.execute(mine).all())

        def add_up() -> int:
            total = sum(ROW_BYTES + (body or 0) + (outcome or 0) for _, body, outcome in rows)
            for name in filter(None, (row[0] for row in rows)):
                with contextlib.suppress(FileNotFoundError):
                    total += self._journal.bodies.path(name).stat().st_size
            return total

        return await asyncio.to_thread(add_up)

    @property
    def _used(self) -> int:
        return (self._state.recorded or 0) + self._state.spooled

    def require_room(self, size: int) -> None:
        """Refuse a request, before it is sent, if `size` more bytes would pass the limit."""
        if self._used + size > self._limit:
            raise LimitError(
                f"its recorded requests would take more than its disk_mb, {format_size(self._limit)}, so "
                "this one was not sent; a checkpoint frees those without a key, and 7 days the others",
                code="journal_full",
            )

    def has_room_for_response(self, size: int) -> bool:
        return self._used + size <= self._limit + _HEADROOM

    def recorded(self, size: int) -> None:
        if self._state.recorded is not None:
            self._state.recorded += size

    @contextlib.contextmanager
    def spooling(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that counts bytes until the block ends."""
        total = 0

        def add(size: int) -> None:
            nonlocal total
            total += size
            self._state.spooled += size

        try:
            yield add
        finally:
            self._state.spooled -= total
