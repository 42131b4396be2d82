"""Saves the files of each running sandbox in the background, so that a crash loses few of them."""

from __future__ import annotations

import asyncio
from typing import Annotated

from pydantic import BeforeValidator, Field

from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.slots import Slot
from torpor.features.autosave.saver import Saver
from torpor.records.sandboxes import SandboxRecord, State
from torpor.settings import Duration, Section


def _none_if_off(value: object) -> object:
    return None if str(value).strip().lower() == "off" else value


class AutosaveSettings(Section):
    # How far behind a running sandbox's saved files may be.
    autosave: Annotated[Annotated[Duration, Field(ge=1)] | None, BeforeValidator(_none_if_off)] = 60


class Autosave(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._period = AutosaveSettings.load().autosave
        self._savers: dict[str, tuple[Saver, asyncio.Task[None]]] = {}

    async def save_now(self, sandbox_id: str) -> None:
        """Make a running sandbox's present files durable. The caller must not hold its lock."""
        if sandbox_id in self._savers:
            await self._savers[sandbox_id][0].save_now()

    def warnings(self, record: SandboxRecord) -> list[str]:
        problem = self._savers[record.id][0].warning if record.id in self._savers else None
        return [problem] if problem else []

    def attached(self, slot: Slot, guest: Guest) -> None:
        self._end(slot.id)
        self._begin(slot)

    def detached(self, slot: Slot, guest: Guest) -> None:
        self._end(slot.id)

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if after.state is not State.RUNNING:
            self._end(after.id)
        elif after.id not in self._savers:
            if slot := self.host.slots.get(after.id):
                self._begin(slot)
        elif before and (after.files_saved_at or 0) < (before.files_saved_at or 0):
            self._savers[after.id][0].forced = True  # the checkpoint that held its files has been deleted

    def _begin(self, slot: Slot) -> None:
        if slot.guest is not None and slot.record.state is State.RUNNING:
            saver = Saver(self.host, slot, slot.guest, self._period)
            self._savers[slot.id] = saver, self.host.tasks.spawn(saver.run())

    def _end(self, sandbox_id: str) -> None:
        if sandbox_id in self._savers:
            self._savers.pop(sandbox_id)[1].cancel()
