"""Admits guests by the host's measured free memory. Resting sandboxes move to disk for them, oldest first."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path

from torpor.core.host import Host
from torpor.core.lifecycle import resting
from torpor.core.slots import Slot
from torpor.errors import TorporError, UnavailableError
from torpor.features.limits.settings import LimitSettings
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import SandboxRecord, Tier
from torpor.records.spec import Spec
from torpor.runtime import cgroups
from torpor.units import MIB, format_size

FRESH_GUEST = 48 * MIB  # a little more than a guest holds once it has booted
_SINK_SECONDS = 60


def host_available() -> int:
    text = Path("/proc/meminfo").read_text()
    return int(text.partition("MemAvailable:")[2].split(None, 1)[0]) * 1024


def needed(spec: Spec, checkpoint: CheckpointRecord | None) -> int:
    # A checkpoint's size includes the guest's files, which do not come back into RAM.
    saved = checkpoint.size_bytes if checkpoint and checkpoint.memory else 0
    return max(FRESH_GUEST, min(saved, spec.memory_mb * MIB) + FRESH_GUEST // 2)


def _full(need: int, free: int) -> UnavailableError:
    return UnavailableError(
        f"the host is out of memory: it needs {format_size(need)} and {format_size(max(0, free))} is "
        "free; pause or terminate a running sandbox, or try again later",
        code="host_full",
    )


class MemoryAdmission:
    def __init__(self, host: Host, settings: LimitSettings) -> None:
        self._host, self._settings = host, settings
        self._cgroup = (cgroups.own() | cgroups.places()).get("memory")
        self._promised: dict[str, int] = {}  # to guests that are starting, which no measurement shows yet
        self._lent: dict[str, int] = {}  # out of the reserve, to starts that their guests may yet refuse
        self._sinking: dict[str, asyncio.Task[None]] = {}

    def held(self) -> int:
        guests = sum(guest.instance.usage().memory_bytes for _, guest in self._host.slots.living())
        return guests + self._host.pool.status().memory_bytes

    def free(self) -> int:
        """The bytes that are free for new guests. Negative under pressure."""
        if not self._host.pool.starting:  # what is left was promised to starts that failed
            self._promised.clear()
        available, capped = host_available(), cgroups.memory_left(self._cgroup)
        free = min(available, available if capped is None else capped) - self._settings.memory_reserve
        if self._settings.memory_budget is not None:
            free = min(free, self._settings.memory_budget - self.held())
        return free - sum(self._promised.values())

    def arrived(self, sandbox_id: str) -> None:
        self._promised.pop(sandbox_id, None)
        if self._lent.pop(sandbox_id, None):
            self._host.tasks.spawn(self.clear(0))

    def _lend(self, record: SandboxRecord, checkpoint: CheckpointRecord | None, need: int) -> bool:
        """Let a start that may yet fail borrow from the reserve, so that nobody is evicted for it in vain.

        Only a guest can tell whether its volumes' paths are good and its files fit.
        """
        mounts = record.spec.has_folders and self._host.slots.get(record.id) is None
        spare = self.free() + self._settings.memory_reserve // 2 - sum(self._lent.values())
        if lends := bool(mounts or (checkpoint and not checkpoint.memory)) and need <= spare:
            self._lent[record.id] = need
        return lends

    def require_possible(self, need: int) -> None:
        """Refuse what would not fit even if every evictable sandbox and the pool made way."""
        if (free := self.free()) < need:
            guests = filter(None, (slot.guest for slot in self._evictable()))
            free += sum(guest.instance.usage().memory_bytes for guest in guests)
            if (free := free + self._host.pool.status().memory_bytes) < need:
                raise _full(need, free)

    async def admit(
        self,
        record: SandboxRecord,
        checkpoint: CheckpointRecord | None,
        verify: Callable[[], Awaitable[None]],
    ) -> None:
        if self._host.pool.starting == 1:
            self._promised.clear()
            self._lent.clear()
        if self.free() < (need := needed(record.spec, checkpoint)):
            if self._evictable():
                self.require_possible(need)
                if self._lend(record, checkpoint, need):
                    return
                await verify()
            if (free := await self.clear(need)) < need:
                raise _full(need, free)
        self._promised[record.id] = need

    def resting(self) -> list[Slot]:
        slots = [slot for slot, _ in self._host.slots.living() if slot.record.tier is Tier.MEMORY]
        return sorted(slots, key=lambda slot: slot.record.changed_at)

    def _evictable(self) -> list[Slot]:
        """The resting sandboxes that can be moved to disk now.

        Locked ones are left out, since the caller may hold a sandbox's lock and must not wait for one.
        """
        return [slot for slot in self.resting() if slot.id in self._sinking or not slot.lock.locked()]

    async def clear(self, need: int) -> int:
        """Free `need` bytes if that can be done, and return what is free."""
        if (free := self.free()) >= need:
            return free
        await self._host.pool.empty()
        tried: set[str] = set()
        while (free := self.free()) < need:
            slot = next((each for each in self._evictable() if each.id not in tried), None)
            if slot is None:
                break
            tried.add(slot.id)
            if slot.id not in self._sinking:
                self._sinking[slot.id] = self._host.tasks.spawn(self._sink(slot.id))
            await asyncio.wait([self._sinking[slot.id]], timeout=_SINK_SECONDS)
        return free

    async def _sink(self, sandbox_id: str) -> None:
        try:
            with contextlib.suppress(TorporError):
                await resting.sink(self._host, sandbox_id)
        finally:
            del self._sinking[sandbox_id]
