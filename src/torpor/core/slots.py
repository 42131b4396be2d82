"""Slots: what the daemon holds in memory for each sandbox.

A sandbox that rests on disk, with nothing waiting for it, has no slot.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from torpor.channel import Channel
from torpor.core.guest import Guest
from torpor.core.waits import Waits
from torpor.errors import NotFoundError
from torpor.records.sandboxes import SandboxRecord, State


class OvertakenError(Exception):
    """The sandbox changed while a background save had released its lock, so that save is of no use."""


class Slot:
    def __init__(self, sandbox_id: str, record: SandboxRecord | None = None) -> None:
        self.id = sandbox_id
        self.known = record
        self.foreign = False  # another host of the fleet has it, so `known` may be out of date
        self.lost_with: str | None = None  # the host that its guest was on, if that host is lost
        self.guest: Guest | None = None
        self.parked: Channel | None = None  # streams that wait for the guest to come back from disk
        self.replay: asyncio.Task[None] | None = None  # its guest is catching up after a recovery
        self.lock = asyncio.Lock()
        self.saving = asyncio.Lock()  # taken before `lock` by a save in the background
        self.waits = Waits()
        self.users = 0
        self.writing = False  # a commit is under way, so readers of the database may be ahead of `known`
        self.used_at = 0.0  # the steady time of the last call that needed the guest
        self._changed = asyncio.Event()

    @property
    def record(self) -> SandboxRecord:
        assert self.known is not None
        return self.known

    @record.setter
    def record(self, record: SandboxRecord) -> None:
        self.known = record
        self._changed.set()
        self._changed = asyncio.Event()

    def next_change(self) -> asyncio.Event:
        """An event that is set when the record is next written. Keep the slot pinned while waiting for it."""
        return self._changed


def not_found(reference: str, former: SandboxRecord | None = None) -> NotFoundError:
    """The error for an unknown id or name. `former` is the last sandbox that had the name."""
    message = f"there is no sandbox {reference[:80]!r}"
    if former is not None and former.state is State.TERMINATED:
        message += f": {former.id} had that name, and was terminated"
        message += f" ({former.reason})" if former.reason else ""
    message += "; `torpor ls` or Sandbox.list() shows those that exist"
    return NotFoundError(message, code="sandbox_not_found")


class Slots:
    def __init__(self, load: Callable[[Slot], Awaitable[None]]) -> None:
        self._load = load  # reads the record of a locked slot
        self._slots: dict[str, Slot] = {}

    def get(self, sandbox_id: str) -> Slot | None:
        slot = self._slots.get(sandbox_id)
        return slot if slot and slot.known and not slot.foreign else None

    def current_record(self, sandbox_id: str) -> SandboxRecord | None:
        """The record in memory, unless there is none or a commit may have put the database ahead of it."""
        slot = self.get(sandbox_id)
        return slot.record if slot and not slot.writing else None

    def known(self) -> list[Slot]:
        """The slots of this host's sandboxes. They include every running one, even between two guests."""
        return [slot for slot in self._slots.values() if slot.known and not slot.foreign]

    def living(self) -> list[tuple[Slot, Guest]]:
        return [(slot, slot.guest) for slot in self._slots.values() if slot.guest]

    @contextlib.contextmanager
    def pinned(self, sandbox_id: str) -> Iterator[Slot]:
        """Keep the sandbox's slot in memory for the block, without locking it or loading its record."""
        slot = self._slots.setdefault(sandbox_id, Slot(sandbox_id))
        slot.users += 1
        try:
            yield slot
        finally:
            slot.users -= 1
            if not slot.users and not slot.guest and (slot.parked is None or slot.parked.idle):
                del self._slots[sandbox_id]

    @contextlib.asynccontextmanager
    async def locked_to_save(self, sandbox_id: str) -> AsyncIterator[Slot]:
        """Lock a sandbox for a save that may release the lock midway. Two such saves never overlap."""
        with self.pinned(sandbox_id) as slot:
            async with slot.saving, self.locked(sandbox_id):
                yield slot

    @contextlib.asynccontextmanager
    async def locked(self, sandbox_id: str, new: SandboxRecord | None = None) -> AsyncIterator[Slot]:
        """Lock a sandbox and load its record. `new` is the record of one that is being created."""
        with self.pinned(sandbox_id) as slot:
            async with slot.lock:
                if slot.foreign or (slot.known is None and new is None):
                    await self._load(slot)
                    if slot.known is None:
                        raise not_found(sandbox_id)
                yield slot
