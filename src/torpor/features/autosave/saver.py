"""Decides when one running guest's files are saved: once they are quiet, or else when time is up."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
from typing import Any

from torpor.core.guest import Guest
from torpor.core.host import Host, coded_errors, operation
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.slots import OvertakenError, Slot
from torpor.errors import DamagedError, TorporError, UnavailableError
from torpor.features.autosave.transfer import BackgroundSave
from torpor.units import format_duration

_IDLE_POLL, _BUSY_POLL = 2.0, 1.0  # seconds between polls, with everything saved and with something to save
_SPACING = 5.0  # the least time from one save of quiet files to the next
_ASKING_SECONDS = 120
_PLAIN_CUTS = 3  # attempts that stall nothing
_STALL, _LONG_STALL = 0.9, 20.0  # seconds
_SHORT_STALLS, _LONG_STALLS = 5, 3
_BREATHER = 0.1  # seconds for which programs run between two stalls
_FIRST_RETRY = 2.0
_WARNING_SECONDS = 60.0  # seconds behind

_TOO_OLD = (
    "its files are not saved in the background, since its agent predates that; stop() and start() it once"
)

log = logging.getLogger(__name__)


class Saver:
    def __init__(self, host: Host, slot: Slot, guest: Guest, period: float | None) -> None:
        """With no `period`, it saves only on request, as for a backup or a shutdown."""
        self._host, self._slot, self._guest = host, slot, guest
        self._period, self._on_request = period or _WARNING_SECONDS, period is None
        self._problem: str | None = None  # why the files are falling behind
        self.forced = False  # whether to save although nothing has changed
        self._afresh = self._saving = False
        self._count: object = None  # of the guest's changes, at the latest poll
        self._quiet = False  # whether the latest poll saw no new change
        self._cut_at = 0.0
        self._raced = False  # whether the latest cut was made while files changed
        self._written = False  # whether the disk has been written to since the latest cut
        self._current_at = max(slot.record.files_saved_at or 0, slot.record.changed_at)  # nothing was unsaved
        self._requests: list[asyncio.Future[None]] = []
        self._requested = asyncio.Event()

    async def run(self) -> None:
        """Save whenever it is due, until cancelled. A failed save is retried."""
        retry = _FIRST_RETRY
        try:
            while True:
                self._saving = False
                try:
                    with coded_errors(self._slot.id), contextlib.suppress(OvertakenError):
                        await self._await_changes()
                        self._saving = True
                        await self._save()
                    self._problem, retry = None, _FIRST_RETRY
                except Exception as error:
                    if (failure := self._failed(error)).code == "agent_too_old":
                        retry = 86400
                    self._answer(list(self._requests), failure)
                    await self._wait(retry)
                    retry = min(2 * retry, max(self._period, _FIRST_RETRY))
        finally:
            self._answer(list(self._requests))

    async def save_now(self) -> None:
        """Return once the present files are durable, or the guest has stopped running."""
        self._requests.append(request := asyncio.get_running_loop().create_future())
        self._requested.set()
        await request

    @property
    def warning(self) -> str | None:
        behind = self._host.clock.now() - self._current_at
        slow = self._saving and not self._on_request and behind > max(self._period, _WARNING_SECONDS)
        if self._problem is None and slow:
            return f"its saved files are {format_duration(behind)} behind, since a save is taking that long"
        return self._problem

    def _answer(self, requests: list[asyncio.Future[None]], error: TorporError | None = None) -> None:
        for request in requests:
            self._requests.remove(request)
            if request.done():  # its caller has gone
                continue
            if error is None:
                request.set_result(None)
            else:
                request.set_exception(error)
        if not self._requests:
            self._requested.clear()

    def _failed(self, error: Exception) -> TorporError:
        if not isinstance(error, TorporError | OSError):  # a timeout is an OSError
            log.error("the files of sandbox %s were not saved", self._slot.id, exc_info=error)
            self._afresh = True
        if not isinstance(error, TorporError):
            error = UnavailableError(str(error) or "its agent does not answer", code="save_failed")
        self._afresh |= isinstance(error, DamagedError)
        self._written = True
        too_old = error.code == "agent_too_old"
        problem = _TOO_OLD if too_old else f"its files are not being saved: {error.message}"
        if problem != self._problem and not too_old and self._guest.death is None:
            data = {"code": error.code, "reason": problem}
            self._host.events.note(self._slot.record.project_id, self._slot.id, "save_failed", data)
        self._problem = problem
        return error

    @property
    def _overdue(self) -> bool:
        """Whether a save must begin now. Half of the period is left for the save itself."""
        return bool(self._requests) or self._host.clock.now() >= self._current_at + self._period / 2

    async def _wait(self, seconds: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._requested.wait(), seconds)

    async def _call(self, method: str, **params: object) -> dict[str, Any]:
        async with asyncio.timeout(_ASKING_SECONDS):
            with self._guest.channel.open(method, params, quietly=True) as stream:
                return await stream.result()

    async def _ask_mappable(self, *any_of: str) -> bool:
        return any(map((await self._call("autosave.mappable")).get, any_of))

    async def _poll(self) -> bool:
        """Ask whether anything may be unsaved, and note whether the files are quiet."""
        status = await self._call("autosave.status", count=self._count)
        stirred, self._count = status.get("count") != self._count, status.get("count")
        record = self._slot.record
        # After a recovery, say, the guest counts its changes from another save than the one on record.
        astray = status.get("base") != record.autosave_id and (record.autosave_id or not record.checkpoint_id)
        changed = bool(status.get("changed") or astray or self.forced)
        # Only the host sees a write through a mapping. To look for one costs a flush, which a save that is
        # coming anyway needs only to tell whether mapped files are quiet.
        if not changed or (not stirred and not self._overdue and await self._ask_mappable("found")):
            written = await self._guest.instance.disk_written()
            if written is not False and await self._ask_mappable("found", "changed"):
                self._written, stirred = True, stirred or written is True
        self._quiet = not stirred
        return changed or self._written

    async def _await_changes(self) -> None:
        while True:
            await self._wait(None if self._on_request else min(_IDLE_POLL, self._period / 4))
            requests, now = list(self._requests), self._host.clock.now()
            if self._slot.replay is not None:  # it has been rewound, and its saved files are ahead of it
                self._current_at = now
                self._answer(requests)
                continue
            if await self._poll():
                return
            if self._raced or not self._quiet:
                await _redate(self._host, self._slot.id, self._guest, now)
            self._current_at, self._problem, self._raced = now, None, False
            self._answer(requests)

    async def _await_lull(self) -> None:
        while not (self._overdue or (self._quiet and self._host.clock.steady() >= self._cut_at + _SPACING)):
            await self._wait(min(_BUSY_POLL, self._period / 4))
            await self._poll()

    async def _save(self) -> None:
        await self._await_lull()
        async with BackgroundSave.begin(self._host, self._slot, self._guest, afresh=self._afresh) as transfer:
            while True:
                requests, now = list(self._requests), self._host.clock.now()
                self._raced, self._quiet, self._cut_at = not self._quiet, False, self._host.clock.steady()
                if await self._cut(transfer):
                    break
                await self._await_lull()
            forced, self.forced = self.forced, False
            try:
                self.forced |= not await transfer.finish(always=forced)
            except BaseException:
                self.forced |= forced
                raise
        self._afresh = self._written = False
        if not self.forced:
            self._current_at = now
            self._answer(requests)

    async def _cut(self, transfer: BackgroundSave) -> bool:
        for _ in range(_PLAIN_CUTS):
            if not await transfer.copy():
                break
            if await transfer.cut():
                return True
        if not self._overdue:
            return False
        # Each short stall gains on the writers. A long one is for files too large to be read in a second.
        late = self._current_at + 0.75 * self._period
        for attempt in itertools.count():
            if attempt >= _SHORT_STALLS and (self._requests or self._host.clock.now() > late):
                break
            if await transfer.cut(_STALL):
                return True
            await asyncio.sleep(_BREATHER)
        for _ in range(_LONG_STALLS):
            await transfer.copy()
            if await transfer.cut(_LONG_STALL):
                return True
        raise UnavailableError("they changed faster than they could be copied", code="save_failed")


@operation
async def _redate(host: Host, sandbox_id: str, guest: Guest, moment: float) -> None:
    """Record that the saved files were still the present ones at a later moment.

    A save that raced with writes may hold some from just after the moment that it could vouch for.
    """
    async with host.slots.locked(sandbox_id) as slot:
        record = slot.record
        if slot.guest is guest and record.autosave_id and (record.files_saved_at or 0) < moment:
            await commit(host, Change(slot, None, files_saved_at=moment))
