"""Saving every sandbox before the host shuts down."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable

from torpor.core import resting
from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.slots import Slot
from torpor.errors import TorporError, UnavailableError
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import SandboxRecord, State
from torpor.runtime.enclosed import EnclosedInstance

_AT_ONCE = 4
# A save that outlasts its turn goes on, but no longer keeps the next one waiting.
_FILES_TURN_SECONDS, _MEMORY_TURN_SECONDS = 2, 10
_STALLED_SECONDS = 120
_POLL_SECONDS = 0.05

log = logging.getLogger(__name__)


class Shutdown(Feature):
    comes_first = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.guest_signalled = asyncio.Event()  # some guest's host processes have been sent SIGTERM
        self._begun = False
        self._progress_at = 0.0

    def attached(self, slot: Slot, guest: Guest) -> None:
        if isinstance(guest.instance, EnclosedInstance):
            guest.instance.on_sigterm(self.guest_signalled.set)

    async def make_room(self, record: SandboxRecord, checkpoint: CheckpointRecord | None) -> None:
        """Timers and traffic must not wake what has been saved."""
        if self._begun and record.state is State.SLEEPING:
            raise UnavailableError("the daemon is stopping", code="daemon_stopping")

    async def save_all(self) -> None:
        """Put every sandbox on disk. One that cannot be saved is left as it is."""
        self._begun = True
        host, tried = self.host, set[Guest]()
        log.info("shutting down; sandboxes to save: %d", len(host.slots.living()))
        self._progress_at = host.clock.steady()
        # Again and again, since a move that had begun may yet start a guest.
        while host.clock.steady() - self._progress_at < _STALLED_SECONDS:
            if new := {guest: slot for slot, guest in host.slots.living() if guest not in tried}:
                tried.update(new)
                by_size = sorted(new, key=lambda guest: guest.instance.usage().memory_bytes)
                await self._save([new[guest].id for guest in by_size])
            elif host.tasks.busy:
                await asyncio.sleep(_POLL_SECONDS)
            else:
                break
        log.info("sandboxes left in memory: %d", len(host.slots.living()))

    async def _save(self, sandbox_ids: list[str]) -> None:
        """Nothing says how long the host will wait, so the files of all come before any memory."""
        put_away = functools.partial(resting.put_away, self.host)
        await self._in_turns(put_away, sandbox_ids, "memory", _MEMORY_TURN_SECONDS)

    async def _in_turns(
        self, save: Callable[[str], Awaitable[object]], sandbox_ids: list[str], what: str, seconds: float
    ) -> None:
        """Returns once each has had its turn."""
        turns = asyncio.Semaphore(_AT_ONCE)

        async def attempt(sandbox_id: str) -> None:
            try:
                await save(sandbox_id)
            except TorporError as error:
                log.error("the %s of sandbox %s could not be saved: %s", what, sandbox_id, error.message)
            finally:
                self._progress_at = self.host.clock.steady()

        async def take_turn(sandbox_id: str) -> None:
            async with turns:
                await asyncio.wait([self.host.tasks.spawn(attempt(sandbox_id))], timeout=seconds)

        await asyncio.gather(*map(take_turn, sandbox_ids))
