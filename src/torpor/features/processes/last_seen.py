"""Records what a sandbox was doing when it went to rest, so that people can see that without waking it."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Annotated

import sqlalchemy as sa
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.slots import Slot
from torpor.errors import TorporError
from torpor.records.glimpses import table
from torpor.records.sandboxes import RESTING, SandboxRecord, State

_BEFORE_REST_SECONDS = 1  # it takes milliseconds, but a hostile guest must not hold up a pause
_ANSWER_SECONDS = 5
_DELETE, _INSERT = table.delete().where(table.c.sandbox_id == sa.bindparam("sandbox")), table.insert()

_Text = Annotated[str, AfterValidator(lambda text: text[-8192:].replace("\0", "\ufffd"))]


class ProcessSummary(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    id: _Text
    name: _Text | None
    pid: int = Field(ge=0, le=1 << 31)
    command: _Text
    state: _Text
    exit_code: int | None = Field(ge=-256, le=256)
    started_at: float
    pty: bool
    output: _Text = Field(description="Its last 4 KiB, both streams together.")
    typed_in: bool = Field(default=True, exclude=True)  # for a terminal; an older guest agent omits it


class Glimpse(BaseModel):
    version: int = 1
    at: float | None = Field(default=None, description="When it was taken. Null if there is none.")
    live: bool = False
    processes: list[ProcessSummary] = Field(default=[], max_length=16)


class LastSeen(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._taken: dict[str, Glimpse] = {}  # on their way into the transaction that begins a rest

    async def take(
        self, guest: Guest, seconds: float = _ANSWER_SECONDS, process: str | None = None
    ) -> Glimpse | None:
        with contextlib.suppress(TorporError, TimeoutError, ValidationError, ValueError):
            async with asyncio.timeout(seconds):
                with guest.channel.open("glimpse", {"process": process}) as stream:
                    reply = await stream.receive_message(limit=1 << 20) or {}
            found = Glimpse(at=self.host.clock.now(), processes=reply.get("processes", []))
            found.model_dump_json()  # fails on text that is not Unicode
            return found
        return None

    async def of(self, record: SandboxRecord, process: str | None = None) -> Glimpse:
        """A fresh glimpse if the sandbox runs, or else the stored one. This never wakes it.

        A fresh one is sure to include the process with the id `process`, and may have no other.
        """
        slot = self.host.slots.get(record.id)
        running = slot and slot.record.state is State.RUNNING and not slot.lock.locked()
        if running and slot and slot.guest and (found := await self.take(slot.guest, process=process)):
            return found.model_copy(update={"live": True})
        query = sa.select(table.c.glimpse).where(table.c.sandbox_id == record.id)
        return Glimpse.model_validate(await self.host.records.read(lambda c: c.scalar(query)) or {})

    async def output_of(self, record: SandboxRecord, process: str | None) -> str:
        """One process's last output.

        It is empty for a terminal that was typed in, which may echo a password.
        """
        for seen in (await self.of(record, process)).processes if process else ():
            if seen.id == process and not (seen.pty and seen.typed_in):
                return seen.output
        return ""

    async def before_rest(self, slot: Slot, guest: Guest) -> None:
        self._taken.pop(slot.id, None)
        if found := await self.take(guest, _BEFORE_REST_SECONDS):
            self._taken[slot.id] = found

    def row_updated(self, connection: sa.Connection, before: SandboxRecord, after: SandboxRecord) -> None:
        taken = self._taken.get(after.id) if after.state is not before.state else None
        keep = taken if after.state in RESTING else None
        ended = after.state in (State.STOPPED, State.TERMINATED) and after.state is not before.state
        if keep or ended or after.generation != before.generation:
            connection.execute(_DELETE, {"sandbox": after.id})
        if keep:
            row = {"sandbox_id": after.id, "project_id": after.project_id, "glimpse": keep.model_dump()}
            connection.execute(_INSERT, row)

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if before is not None and after.state is not before.state:
            self._taken.pop(after.id, None)
