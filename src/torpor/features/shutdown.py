"""Saves every sandbox before the host shuts down."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable

from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.lifecycle import resting
from torpor.core.slots import Slot
from torpor.errors import TorporError, UnavailableError
from torpor.features.autosave.feature import Autosave
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import SandboxRecord, State
from torpor.runtime.enclosed import EnclosedInstance

_AT_ONCE = 4
_FILES_SECONDS, _MEMORY_SECONDS = 2, 10  # how long a save keeps the next one waiting
_SLOW_FILES_SECONDS = 20  # how much longer a sandbox's files keep its own memory waiting
_STALLED_SECONDS = 120  # with no save ending, before the daemon gives up
_POLL_SECONDS = 0.05

Saves = dict[str, asyncio.Task[None]]  # by sandbox

log = logging.getLogger(__name__)


class Shutdown(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.guest_signalled = asyncio.Event()  # some guest's host processes have been sent SIGTERM
        self._begun = False
        self._progress_at = 0.0

    def attached(self, slot: Slot, guest: Guest) -> None:
        if isinstance(guest.instance, EnclosedInstance):
            guest.instance.on_sigterm(self.guest_signalled.set)

    async def before_start(
        self, record: SandboxRecord, checkpoint: CheckpointRecord | None, count: int
    ) -> None:
        """Refuse wakes once the shutdown has begun, so that timers and traffic do not undo its saves."""
        if self._begun and record.state is State.SLEEPING:
            raise UnavailableError("the daemon is stopping", code="daemon_stopping")

    async def save_all(self) -> None:
        """Put every sandbox on disk. One that cannot be saved stays in memory, with its files saved."""
        self._begun = True
        host, tried = self.host, set[Guest]()
        log.info("shutting down; sandboxes to save: %d", len(host.slots.living()))
        self._progress_at = host.clock.steady()
        # This repeats, since a change of state that had begun may yet start a guest.
        while host.clock.steady() - self._progress_at < _STALLED_SECONDS:
            if new := [(slot, guest) for slot, guest in host.slots.living() if guest not in tried]:
                tried.update(guest for _, guest in new)
                await self._save([slot.id for slot, _ in sorted(new, key=lambda each: _urgency(*each))])
            elif host.tasks.busy:
                await asyncio.sleep(_POLL_SECONDS)
            else:
                break
        if left := [slot.id for slot, _ in host.slots.living()]:
            log.error("sandboxes left in memory: %s", " ".join(left))
            saves = await self._in_turns(self._save_last_files, left, "files", _FILES_SECONDS)
            await _wait(saves, _SLOW_FILES_SECONDS)
        else:
            log.info("no sandbox is left in memory")

    async def _save(self, sandbox_ids: list[str]) -> None:
        """Save the files of all these sandboxes before any memory, since the host may not wait for both."""
        files = await self._in_turns(self.host.use(Autosave).save_now, sandbox_ids, "files", _FILES_SECONDS)
        await _wait(files, _FILES_SECONDS)
        slow = [each for each, save in files.items() if not save.done()]
        await self._save_memory([each for each, save in files.items() if save.done()])
        await _wait(files, _SLOW_FILES_SECONDS)
        await self._save_memory(slow)

    async def _save_last_files(self, sandbox_id: str) -> None:
        """Save the files of a sandbox whose memory could not be saved.

        It is woken first, since only a running guest can hand over its files.
        """
        if (slot := self.host.slots.get(sandbox_id)) and not slot.record.saved:
            await resting.wake(self.host, sandbox_id, "host stopped")
            await self.host.use(Autosave).save_now(sandbox_id)

    async def _save_memory(self, sandbox_ids: list[str]) -> Saves:
        put_away = functools.partial(resting.put_away, self.host)
        return await self._in_turns(put_away, sandbox_ids, "memory", _MEMORY_SECONDS)

    async def _in_turns(
        self, save: Callable[[str], Awaitable[None]], sandbox_ids: list[str], what: str, seconds: float
    ) -> Saves:
        """Start the saves a few at a time, and return once each has ended or has had `seconds`.

        A save that takes longer goes on beside the next one.
        """
        turns, saves = asyncio.Semaphore(_AT_ONCE), Saves()

        async def attempt(sandbox_id: str) -> None:
            try:
                await save(sandbox_id)
            except TorporError as error:
                log.error("the %s of sandbox %s could not be saved: %s", what, sandbox_id, error.message)
            finally:
                self._progress_at = self.host.clock.steady()

        async def take_turn(sandbox_id: str) -> None:
            async with turns:
                saves[sandbox_id] = self.host.tasks.spawn(attempt(sandbox_id))
                await asyncio.wait([saves[sandbox_id]], timeout=seconds)

        await asyncio.gather(*map(take_turn, sandbox_ids))
        return saves


def _urgency(slot: Slot, guest: Guest) -> tuple[bool, int]:
    """The sort key for saves: resting sandboxes first, and then the smallest.

    A resting sandbox's latest files can only be saved with its memory.
    """
    return slot.record.state is State.RUNNING, guest.instance.usage().memory_bytes


async def _wait(saves: Saves, seconds: float) -> None:
    if saves:
        await asyncio.wait(saves.values(), timeout=seconds)
