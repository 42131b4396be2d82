"""Restores a sandbox with `recover=True` when its guest dies, and starts the replay."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

import sqlalchemy as sa

from torpor import faults
from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host, coded_errors, operation
from torpor.core.lifecycle import attaching, launching, resting, saving
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.slots import Slot
from torpor.errors import InvalidError, TorporError, UnavailableError
from torpor.features.egress.feature import Egress
from torpor.features.egress.requests import OutboundRequests
from torpor.features.recovery import checkpointing, matching, unrecorded
from torpor.features.recovery.effects import Effects
from torpor.features.recovery.journal import Journal, JournalState
from torpor.features.recovery.replay import Replay
from torpor.features.recovery.responses import Responses
from torpor.network.rules import Target
from torpor.records import journal
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.journal import EntryKind, entries
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import Spec

MAX_FAILURES = 3
MAX_FRUITLESS = 12  # a background process may kill its guest each time, a while after a flawless replay

_RETRY_SECONDS = 0.5
_PROVEN_SECONDS = 60  # a guest that has lived this long did not die of what was replayed

log = logging.getLogger(__name__)


class Recovery(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._behind: dict[str, dict[str, Any]] = {}  # sandboxes with a replay to do, and what it is about
        self._checkpointers: dict[str, asyncio.Task[None]] = {}
        self._back_at: dict[str, float] = {}
        self._adopting = True

    async def start(self) -> None:
        self._journal, responses = self.host.use(Journal), Responses(self.host)
        hooks = self.host.use(Egress).hooks
        hooks.wrappers.append(Effects(self.host, responses).around)
        hooks.intercepts.append(self._intercepts)
        self.host.use(OutboundRequests).on_delivered.append(responses.settle_ticket)
        await self._read_marks(self.host.cluster.owns(entries.c.sandbox_id))

    async def _read_marks(self, among: sa.ColumnElement[bool]) -> None:
        marks = sa.select(entries.c.sandbox_id, entries.c.data).where(
            entries.c.step == EntryKind.REPLAYING, among
        )
        self._behind.update(await self.host.records.read(lambda c: c.execute(marks).all()))

    async def arrived(self, record: SandboxRecord) -> None:
        self._behind.pop(record.id, None)
        if record.spec.recover:
            await self._read_marks(entries.c.sandbox_id == record.id)

    async def started(self) -> None:
        self._adopting = False

    def _intercepts(self, sandbox_id: str, target: Target) -> bool:
        slot = self.host.slots.get(sandbox_id)
        return slot is not None and self._journal.settings.intercepts(slot.record.spec, target)

    async def configure(self, record: SandboxRecord, config: dict[str, Any]) -> None:
        if record.spec.recover:
            config["recover"] = True

    async def before_start(
        self, record: SandboxRecord, checkpoint: CheckpointRecord | None, count: int
    ) -> None:
        _refuse_writable(record.spec)

    async def amend(self, record: SandboxRecord, former: Spec) -> Spec:
        _refuse_writable(record.spec)
        return record.spec

    def awake_because(self, slot: Slot) -> list[str]:
        return ["it is recovering"] if slot.replay is not None else []

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        over = after.state in (State.STOPPED, State.FAILED, State.TERMINATED)
        if before is not None and after.spec.recover and (over or before.generation != after.generation):
            self._behind.pop(after.id, None)
            self._back_at.pop(after.id, None)
            if slot := self.host.slots.get(after.id):
                self._journal.state(slot).progressed()
                _stop_replay(self._journal.state(slot), slot)
        switched = before is not None and before.spec.recover != after.spec.recover
        if switched and not over and (slot := self.host.slots.get(after.id)) and slot.guest:
            self.detached(slot, slot.guest)
            if (
                after.spec.recover
            ):  # what was under way is in no journal, so the next checkpoint is not skipped
                self._keep_checkpointing(slot, slot.guest, adopted=True)

    def attached(self, slot: Slot, guest: Guest) -> None:
        if not slot.record.spec.recover:
            return
        adopted = self._adopting and not guest.channel.connected
        if slot.id in self._behind and slot.replay is None:
            if adopted:  # nobody knows how far it had come
                guest.death = "the daemon ended in the middle of its recovery"
                return
            self._journal.state(slot).replay_at = 0
            slot.replay = self.host.tasks.spawn(self._catch_up(slot.id, self._behind[slot.id]))
        self._keep_checkpointing(slot, guest, adopted=adopted)

    def _keep_checkpointing(self, slot: Slot, guest: Guest, *, adopted: bool) -> None:
        self._checkpointers[slot.id] = self.host.tasks.spawn(
            checkpointing.run_periodically(self.host, slot, guest, adopted=adopted)
        )

    def detached(self, slot: Slot, guest: Guest) -> None:
        if task := self._checkpointers.pop(slot.id, None):
            task.cancel()

    async def recover(self, slot: Slot, reason: str) -> bool:
        if not slot.record.spec.recover:
            return False
        host, state, noticed_at = self.host, self._journal.state(slot), self.host.clock.steady()
        state.deaths += 1
        _stop_replay(state, slot)
        if noticed_at - self._back_at.pop(slot.id, noticed_at) > _PROVEN_SECONDS:
            state.progressed()
        unseen = slot.guest is None and slot.record.state is State.RUNNING
        await attaching.detach(host, slot, UnavailableError("the sandbox is recovering", code="stream_reset"))
        last = reason
        while state.failures < MAX_FAILURES and state.fruitless < MAX_FRUITLESS:
            state.failures += 1
            state.fruitless += 1
            try:
                with coded_errors():
                    await self._restore(slot, reason, unseen)
                return True
            except TorporError as error:
                log.warning("sandbox %s was not recovered: %s", slot.id, error)
                last = f"{reason}; then {error.message}"
                host.events.note(
                    slot.record.project_id, slot.id, "recovery_failed", {"reason": error.message}
                )
                await asyncio.sleep(_RETRY_SECONDS * state.failures * (state.failures < MAX_FAILURES))
        count = MAX_FAILURES if state.failures >= MAX_FAILURES else MAX_FRUITLESS
        await attaching.fail(host, slot, f"{count} recoveries in a row have failed: {last}")
        return True

    async def _restore(self, slot: Slot, reason: str, unseen: bool) -> None:
        host, record = self.host, slot.record
        head = await saving.head(host, record) if record.checkpoint_id else None
        about = self._behind.get(slot.id) or {
            "paused": record.state is State.PAUSED,
            "since": max(record.changed_at, head.created_at if head else 0),
        }
        about = about | {"reason": reason, "checkpoint": record.checkpoint_id}
        earlier = about.get("may_repeat", [])

        def rewind(connection: sa.Connection) -> None:
            for feature in host.features:
                feature.rewinding(connection, record, head)
            hosts = host.use(unrecorded.UnrecordedTraffic).rewind(connection, record.id)
            about["may_repeat"] = sorted({*earlier, *hosts})
            matching.rewind(connection, record.id)
            _unmark(connection, record.id)
            mark = self._journal.row(record, "") | {"step": EntryKind.REPLAYING, "data": about}
            connection.execute(entries.insert(), mark)

        guest = await launching.start_guest(host, record, head)
        async with attaching.committing(guest):
            values = attaching.running(guest)
            await commit(host, Change(slot, None, guest=guest, unseen=unseen, **values), first=rewind)
            self._behind[slot.id] = about
            for feature in host.features:
                await feature.rewound(slot.record, guest, head)
        self._journal.state(slot).rewound()
        attaching.attach(host, slot, guest)

    async def _catch_up(self, sandbox_id: str, about: dict[str, Any]) -> None:
        """Replay the journal, while callers wait for `Slot.replay`.

        It does not hold the sandbox's lock, since a replayed command may call the daemon.
        """
        host = self.host
        with host.slots.pinned(sandbox_id) as slot:
            replay = Replay(host, slot, about["since"])
            try:
                with coded_errors():
                    await replay.run()
                    faults.point("journal-replayed")
                    await _finish(host, sandbox_id, asyncio.current_task(), about, replay)
            except Exception as error:
                if not isinstance(error, TorporError):
                    log.exception("the replay of sandbox %s failed", sandbox_id)
                await _abandon(host, sandbox_id, asyncio.current_task(), str(error))

    def caught_up(self, slot: Slot, replay: Replay) -> None:
        state = self._journal.state(slot)
        slot.replay = state.replay_at = None
        del self._behind[slot.id]
        self._back_at[slot.id] = self.host.clock.steady()
        if not replay.leaves_an_exec:  # which may be what killed the guest, and may do so again
            state.failures = 0


def _refuse_writable(spec: Spec) -> None:
    if spec.recover and (writable := spec.written_folders):
        raise InvalidError(
            f"recover=True cannot go with the writable volume or mount {writable[0]!r}: a replay would "
            f"change it twice; mount it as '{writable[0]}:ro', or leave recover out",
            code="recover_with_writable_volume",
        )


def _stop_replay(state: JournalState, slot: Slot) -> None:
    if slot.replay is not None:
        slot.replay.cancel()
    slot.replay = state.replay_at = state.repeating = None


def _unmark(connection: sa.Connection, sandbox_id: str) -> None:
    journal.delete(
        connection, entries, entries.c.sandbox_id == sandbox_id, entries.c.step == EntryKind.REPLAYING
    )


@operation
async def _finish(
    host: Host, sandbox_id: str, task: asyncio.Task[Any] | None, about: dict[str, Any], replay: Replay
) -> None:
    async with host.slots.locked(sandbox_id) as slot:
        await attaching.reconcile(host, slot)
        if slot.replay is not task:
            return
        data = {key: about[key] for key in ("reason", "checkpoint")}
        data |= {"replayed": replay.replayed, "diverged": replay.diverged}
        data |= {"may_repeat": about.get("may_repeat", [])}

        def close(connection: sa.Connection) -> None:
            _unmark(connection, sandbox_id)
            host.events.add(connection, slot.record.project_id, sandbox_id, "recovered", data)

        if about["paused"] and slot.record.state is State.RUNNING:
            # In one transaction, since only the mark remembers that it was paused.
            await resting.rest(host, slot, State.PAUSED, wait=False, first=close)
        else:
            await commit(host, Change(slot, None), first=close)
        host.use(Recovery).caught_up(slot, replay)


@operation
async def _abandon(host: Host, sandbox_id: str, task: asyncio.Task[Any] | None, why: str) -> None:
    """Give up a failed replay. Declaring the half-replayed guest dead begins the next attempt."""
    async with host.slots.locked(sandbox_id) as slot:
        if slot.replay is not task:
            return
        if slot.guest is None or slot.record.saved:
            return await attaching.fail(host, slot, f"its journal could not be replayed: {why}")
        slot.guest.death = slot.guest.death or f"its journal could not be replayed: {why}"
        await attaching.reconcile(host, slot)
