"""Guards against repeats of outside traffic whose responses are not recorded, and so cannot be replayed.

Each such request or connection leaves a mark among the `effects` before its first byte goes out. A call that
is about to be answered while there are marks waits for a checkpoint, which clears them. If the guest dies
first, each mark refuses one connection to its host, unless it belongs to a call that was never answered.
"""

from __future__ import annotations

import asyncio
import enum
import secrets

import sqlalchemy as sa

from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.slots import Slot
from torpor.errors import ConflictError
from torpor.features.activity import CommandActivity
from torpor.features.egress.feature import Egress
from torpor.features.recovery import checkpointing
from torpor.features.recovery.allowance import ROW_BYTES, Allowance
from torpor.features.recovery.journal import ENTRY_BYTES, Journal, is_current
from torpor.network.flows import Flow, FlowObserver
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.database import after_commit
from torpor.records.journal import EffectState, EntryKind, effects, entries
from torpor.records.sandboxes import SandboxRecord


class Mark(enum.StrEnum):
    """The kind of a mark. It is stored in place of a recorded request's fingerprint."""

    ONCE = "unrecorded, once"  # a recovery refuses its repeat
    REPEATABLE = "unrecorded, repeatable"  # a call that was waiting may have sent it, and will run again
    UNSAVED = "unsaved"  # it only calls for a checkpoint: a yes, or an outcome that has no record


IS_MARK = effects.c.fingerprint.in_(list(Mark))

_CLOSING_SECONDS, _CLOSING_CHECKS = 0.01, 25  # for the connections of a command that has just exited
_HOSTS_REPORTED = 100
_SOONEST_SECONDS = 5
_SAVE_SHARE = 20  # a checkpoint that nobody waits for comes this many times its last duration later


class UnrecordedTraffic(Feature, FlowObserver):
    async def start(self) -> None:
        self._journal = self.host.use(Journal)
        self.host.use(Egress).hooks.observers.append(self)

    async def sending_unwrapped(self, flow: Flow) -> None:
        await self._mark(flow, is_new=not flow.unwrapped)

    async def delivering(self, flow: Flow) -> None:
        """Mark a flow again when a reply arrives.

        A guest that is put back to before the reply finds its connection reset, and may ask again.
        """
        if flow.unwrapped:
            await self._mark(flow, is_new=False)

    async def failed(self, sandbox_id: str) -> None:
        """Mark a connection that failed.

        In a replay it might succeed, and send what was reported as not sent.
        """
        if (slot := self.host.slots.get(sandbox_id)) and slot.record.spec.recover:
            await self.mark_loss(slot)

    async def _mark(self, flow: Flow, *, is_new: bool) -> None:
        slot = self.host.slots.get(flow.sandbox_id)
        if slot is None or not slot.record.spec.recover:
            return
        state, record, host = self._journal.state(slot), slot.record, str(flow.target)
        if not is_new and flow in state.marked:
            return
        await (allowance := Allowance(self.host, slot)).load()
        if is_new:
            allowance.require_room(ROW_BYTES)
        # After a recovery, a person is asked again for a connection that needed their approval.
        repeatable = flow.approved or self.host.use(CommandActivity).pending[slot.id]
        row = self._row(record, Mark.REPEATABLE if repeatable else Mark.ONCE, host)
        checked = is_new and not flow.approved
        again = checked and state.repeating is not None and host in state.refused
        since = self.refusing_since()

        def write(connection: sa.Connection) -> bool:
            if checked and _claim(connection, slot.id, host, since):
                return False
            if is_current(connection, record):
                connection.execute(effects.insert(), row)
            return True

        state.marked.add(flow)
        state.has_marks = True
        if again or not await self.host.records.write(write):
            state.refused.add(host)
            raise self._refusal(slot, host)
        allowance.recorded(ROW_BYTES)
        self._journal.grew(slot, ENTRY_BYTES)
        if not repeatable and state.saving_soon is None:
            state.saving_soon = self.host.tasks.spawn(self._save_soon(slot))

    def _row(self, record: SandboxRecord, mark: Mark, host: str) -> dict[str, object]:
        own = {"host": host, "fingerprint": mark, "keyed": False, "use": EffectState.SETTLED}
        return self._journal.row(record, secrets.token_hex(16)) | own

    def _refusal(self, slot: Slot, host: str) -> ConflictError:
        self.host.events.note(
            slot.record.project_id, slot.id, "outcome_unknown", {"method": None, "host": host}
        )
        return ConflictError(
            f"outcome unknown: before its recovery this sandbox had sent something to {host} that was not "
            "recorded, and this may be the same again; check whether the server acted on it, then try again",
            code="outcome_unknown",
        )

    def mark_approval(self, connection: sa.Connection, slot: Slot, *, knowing: bool) -> None:
        """Call for a checkpoint, in the transaction that delivers a yes or ends its command.

        `knowing` says that the person saw `may_have_run`, so that earlier marks no longer refuse a
        connection.
        """
        if not slot.record.spec.recover:
            return
        if knowing:
            connection.execute(effects.delete().where(*_waiting(slot.id)))
        self._mark_unsaved(connection, slot)

    async def mark_loss(self, slot: Slot) -> None:
        """Call for a checkpoint, since the guest gets an outcome that no replay could give it again.

        One mark stands for all such outcomes between two checkpoints.
        """
        state, record = self._journal.state(slot), slot.record
        stretch = (
            state.saves,
            state.deaths,
            state.position and state.position.checkpoint_id,
        )

        def write(connection: sa.Connection) -> None:
            if is_current(connection, record):
                self._mark_unsaved(connection, slot)

        if state.unsaved_in != stretch:
            await self.host.records.write(write)
            state.unsaved_in = stretch

    def _mark_unsaved(self, connection: sa.Connection, slot: Slot) -> None:
        state = self._journal.state(slot)
        connection.execute(effects.insert(), self._row(slot.record, Mark.UNSAVED, ""))
        after_commit(connection, lambda: setattr(state, "has_marks", True))

    async def memory_saved(self, slot: Slot, guest: Guest, checkpoint: CheckpointRecord) -> None:
        if slot.record.spec.recover:
            self._journal.state(slot).marked.clear()

    async def make_safe(self, slot: Slot, *, at_any_cost: bool = False) -> None:
        """See that no recovery repeats the traffic so far. Call it before reporting that something has ended.

        A checkpoint would reset a direct connection that is still in use, so then the marks have to do.
        """
        if not slot.record.spec.recover:
            return
        incarnation = self._journal.incarnation(slot)
        if not await self._has_marks(slot):
            return
        harmless = at_any_cost or await self._direct_flows_end(slot)
        if not (harmless and await self._save(slot)) and not incarnation.is_over:
            await self.host.records.write(lambda connection: forbid_repeats(connection, slot.id))

    async def _has_marks(self, slot: Slot) -> bool:
        state = self._journal.state(slot)
        if state.has_marks is None:
            made = sa.exists().where(
                effects.c.sandbox_id == slot.id, IS_MARK, effects.c.use != EffectState.WAITING
            )
            # As a write, so that it comes after every mark that has been begun.
            found = await self.host.records.write(lambda connection: connection.scalar(sa.select(made)))
            state.has_marks = state.has_marks or bool(found)
        return state.has_marks

    async def _direct_flows_end(self, slot: Slot) -> bool:
        lasting = self._journal.state(slot).lasting
        for _ in range(_CLOSING_CHECKS):
            direct = checkpointing.direct_flows(self.host, slot.id)
            if not direct or any(flow in lasting for flow in direct):
                return not direct
            await asyncio.sleep(_CLOSING_SECONDS)
        lasting.update(direct)
        return False

    async def _save(self, slot: Slot) -> bool:
        state, began = self._journal.state(slot), self.host.clock.steady()
        saved = await checkpointing.take(self.host, slot, wanted=lambda: self._has_marks(slot))
        state.save_seconds = self.host.clock.steady() - began
        return saved

    async def _save_soon(self, slot: Slot) -> None:
        """Checkpoint after a short delay.

        The fewer marks at a death, the fewer connections are refused after it.
        """
        state = self._journal.state(slot)
        try:
            await asyncio.sleep(max(_SOONEST_SECONDS, _SAVE_SHARE * state.save_seconds))
            if slot.guest is not None and not checkpointing.direct_flows(self.host, slot.id):
                await self._save(slot)
        finally:
            state.saving_soon = None

    def rewind(self, connection: sa.Connection, sandbox_id: str) -> list[str]:
        """Keep the marks that will refuse a connection. Returns the hosts that may get something twice."""
        if _has_spawned(connection, sandbox_id):  # the traffic may be that process's, whoever was waiting
            forbid_repeats(connection, sandbox_id)
        mine = effects.c.sandbox_id == sandbox_id, IS_MARK
        repeatable = sa.select(effects.c.host).where(*mine, effects.c.fingerprint == Mark.REPEATABLE)
        hosts = list(
            connection.scalars(repeatable.distinct().order_by(effects.c.host).limit(_HOSTS_REPORTED))
        )
        lapsed = (effects.c.use == EffectState.WAITING) & (effects.c.at < self.refusing_since())
        connection.execute(effects.delete().where(*mine, (effects.c.fingerprint != Mark.ONCE) | lapsed))
        connection.execute(effects.update().where(*mine), {"at": self.host.clock.now()})
        return hosts

    def refusing_since(self) -> float:
        """The time of the oldest mark that can still refuse a connection.

        A recovery loses no more time than this, so a connection that comes later is no repeat.
        """
        return self.host.clock.now() - 2 * max(self._journal.settings.recovery_checkpoint_age, 60)

    def detached(self, slot: Slot, guest: Guest) -> None:
        if slot.record.spec.recover and (task := self._journal.state(slot).saving_soon):
            task.cancel()
            self._journal.state(slot).saving_soon = None


def _waiting(sandbox_id: str) -> tuple[sa.ColumnElement[bool], ...]:
    return effects.c.sandbox_id == sandbox_id, IS_MARK, effects.c.use == EffectState.WAITING


def _has_spawned(connection: sa.Connection, sandbox_id: str) -> bool:
    """Whether the journal holds a `spawn` that has been answered."""
    done = sa.select(entries.c.data).where(
        entries.c.sandbox_id == sandbox_id, entries.c.step == EntryKind.DONE
    )
    return any("process" in data for data in connection.scalars(done).all())


def _claim(connection: sa.Connection, sandbox_id: str, host: str, since: float) -> bool:
    """Use up a mark that a recovery has left for this host, if there is one from after `since`."""
    oldest = sa.select(effects.c.number).where(*_waiting(sandbox_id), effects.c.host == host)
    number = connection.scalar(oldest.where(effects.c.at > since).order_by(effects.c.number).limit(1))
    if number is not None:
        connection.execute(effects.update().where(effects.c.number == number), {"use": EffectState.SETTLED})
    return number is not None


def forbid_repeats(connection: sa.Connection, sandbox_id: str) -> None:
    repeatable = effects.c.sandbox_id == sandbox_id, effects.c.fingerprint == Mark.REPEATABLE
    connection.execute(effects.update().where(*repeatable), {"fingerprint": Mark.ONCE})
