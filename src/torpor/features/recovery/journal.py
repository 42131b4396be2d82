"""The journal's store, and what the daemon holds in memory for each sandbox that keeps one."""

from __future__ import annotations

import asyncio
import dataclasses
import weakref
from collections.abc import AsyncIterable, Collection
from typing import Any

import sqlalchemy as sa

from torpor.channel import Channel
from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.slots import Slot
from torpor.features.recovery.bodies import Bodies, StoredBody
from torpor.features.recovery.settings import RecoverySettings
from torpor.network.flows import Flow
from torpor.records import journal, sandboxes
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.database import after_commit
from torpor.records.journal import EffectState, EntryKind, effects, entries
from torpor.records.sandboxes import SandboxRecord, State

ENTRY_BYTES = 16 << 10  # what an entry counts for beside its body, since replaying it takes time

_RESERVED_SECONDS = 7 * 86400  # the longest that a request can wait
_BATCH = 500
_WITHOUT_JOURNAL = (State.STOPPED, State.TERMINATED)


@dataclasses.dataclass(frozen=True)
class _Position:
    """What a checkpoint holds: the entries up to `last` but for `unfinished`, and these requests."""

    checkpoint_id: str
    last: int
    unfinished: list[str]
    requests: list[tuple[int, EffectState]]
    size: int  # of the journal at the time


class JournalState:
    """One sandbox's journal state in memory. It lasts as long as the slot, and none of it is needed after."""

    def __init__(self) -> None:
        self.unanswered: set[str] = set()  # calls that a caller waits for
        self.replayed: dict[str, asyncio.Task[dict[str, Any]]] = {}  # those that a replay has made again
        self.replaying: set[str] = set()  # calls that the replay has begun and the guest has not answered
        self.replay_at: int | None = None  # the last entry that the replay has come to
        self.ended: set[str] = set()
        self.driven: set[str] = set()  # background processes that a call has started or fed
        self.read_to: dict[str, int] = {}  # how much of their output callers have read since the last call
        self.size = 0
        self.recorded: int | None = None  # the bytes of its `effects`, once `Allowance` has counted them
        self.spooled = 0  # those of the bodies that are on their way
        self.outgrown = asyncio.Event()
        self.saves = self.deaths = 0
        self.failures = self.fruitless = 0  # recoveries in a row that failed, and that nothing came of
        self.position: _Position | None = None
        self.printed: dict[str, tuple[int, str]] = {}  # by process, a generation and a digest to be written
        # While a replay repeats calls that were answered: when the first run began, and its last answer.
        self.repeating: tuple[float, float] | None = None
        # The rest is `UnrecordedTraffic`'s.
        self.has_marks: bool | None = None  # None until the records have been asked
        self.marked: weakref.WeakSet[Flow] = weakref.WeakSet()  # since the latest checkpoint
        self.lasting: weakref.WeakSet[Flow] = weakref.WeakSet()  # direct, and not about to close
        self.unsaved_in: object = None  # the stretch between checkpoints that has its `Mark.UNSAVED`
        self.refused: set[str] = set()  # hosts, since the latest recovery
        self.saving_soon: asyncio.Task[None] | None = None
        self.save_seconds = 0.0

    def progressed(self) -> None:
        self.failures = self.fruitless = 0

    def rewound(self) -> None:
        self.ended.clear()
        self.refused.clear()
        self.has_marks = self.unsaved_in = None


class Incarnation:
    """A sandbox's run from now until it next dies with unsaved state. A rest on disk is part of it."""

    def __init__(self, slot: Slot, state: JournalState) -> None:
        self._slot, self._state, self._deaths = slot, state, state.deaths

    @property
    def is_over(self) -> bool:
        guest = self._slot.guest
        dying = guest is not None and guest.death is not None and not self._slot.record.saved
        return dying or self._state.deaths != self._deaths


def is_current(connection: sa.Connection, record: SandboxRecord) -> bool:
    """Whether the sandbox still keeps the journal that it kept when this record was read."""
    now = sandboxes.get(connection, record.id)
    if now is None or not now.spec.recover:
        return False
    return now.generation == record.generation and now.state not in _WITHOUT_JOURNAL


async def perform(
    channel: Channel, method: str, params: dict[str, Any], body: AsyncIterable[bytes] | None
) -> dict[str, Any]:
    """Make one call to the guest agent. Whatever it sends before its result is dropped."""
    with channel.open(method, params) as stream:
        if body is not None:
            async for data in body:
                await stream.send(data)
            stream.end()
        while await stream.receive():
            pass
        return await stream.result()


class Journal(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.settings = RecoverySettings.load()
        self.bodies = Bodies(host.home / "journal")
        self._states: weakref.WeakKeyDictionary[Slot, JournalState] = weakref.WeakKeyDictionary()

    async def start(self) -> None:
        files = sa.union(sa.select(entries.c.body_file), sa.select(effects.c.body_file))
        await asyncio.to_thread(
            self.bodies.sweep, await self.host.records.read(lambda c: set(c.scalars(files)))
        )

    def state(self, slot: Slot) -> JournalState:
        if slot not in self._states:
            self._states[slot] = JournalState()
        return self._states[slot]

    def incarnation(self, slot: Slot) -> Incarnation:
        return Incarnation(slot, self.state(slot))

    def grew(self, slot: Slot, size: int) -> None:
        state = self.state(slot)
        state.size += size
        if state.size >= self.settings.recovery_journal_size:
            state.outgrown.set()

    def row(self, record: SandboxRecord, entry_id: str, body: StoredBody | None = None) -> dict[str, Any]:
        own = {"project_id": record.project_id, "sandbox_id": record.id, "at": self.host.clock.now()}
        return own | {"id": entry_id} | vars(body or StoredBody())

    async def share(self, slot: Slot, body: StoredBody) -> StoredBody:
        """In a fleet, put a body's file where the host that takes over will find it."""
        if body.body_file is not None:
            path = self.bodies.path(body.body_file)
            await self.host.cluster.share_file(slot.record.project_id, path)
        return body

    async def arrived(self, record: SandboxRecord) -> None:
        if self.host.cluster.shared and record.spec.recover:
            own = (sa.select(t.c.body_file).where(t.c.sandbox_id == record.id) for t in (entries, effects))
            files = sa.union(*own)
            for name in filter(None, await self.host.records.read(lambda c: c.scalars(files).all())):
                await self.host.cluster.fetch_file(record.project_id, self.bodies.path(name))

    async def add(
        self, slot: Slot, entry_id: str, step: EntryKind, data: dict[str, Any], body: StoredBody | None = None
    ) -> None:
        """Append an entry.

        It takes its place in the order before this first suspends, and is durable on return.

        In a fleet, a body's file must have been through `share`.
        """
        if not slot.record.spec.recover:  # it was turned off during the call
            return
        row = self.row(slot.record, entry_id, body) | {"step": step, "data": data}
        await self.host.records.write(lambda connection: connection.execute(entries.insert(), row).close())

    async def memory_saved(self, slot: Slot, guest: Guest, checkpoint: CheckpointRecord) -> None:
        if not slot.record.spec.recover:
            return
        state, mine = self.state(slot), entries.c.sandbox_id == slot.id
        unfinished, replay_at, size = [*state.unanswered, *state.replaying], state.replay_at, state.size
        asked = effects.c.sandbox_id == slot.id, effects.c.use.in_((EffectState.OPEN, EffectState.SETTLED))

        def look(connection: sa.Connection) -> _Position:
            last = connection.scalar(sa.select(sa.func.max(entries.c.number)).where(mine)) or 0
            rows = connection.execute(sa.select(effects.c.number, effects.c.use).where(*asked))
            requests = [(number, EffectState(use)) for number, use in rows]
            last = last if replay_at is None else replay_at
            return _Position(checkpoint.id, last, unfinished, requests, size)

        # As a write, so that it comes after every entry that has been begun.
        state.position = await self.host.records.write(look)

    def row_updated(self, connection: sa.Connection, before: SandboxRecord, after: SandboxRecord) -> None:
        if not (before.spec.recover or after.spec.recover) or (slot := self.host.slots.get(after.id)) is None:
            return
        state = self._states.get(slot) or JournalState()
        switched = before.spec.recover != after.spec.recover
        if switched or after.generation != before.generation or after.state in _WITHOUT_JOURNAL:
            files = journal.delete(connection, entries, entries.c.sandbox_id == after.id)
            files += journal.delete(connection, effects, effects.c.sandbox_id == after.id)
            size = state.size
        elif state.position and state.position.checkpoint_id == after.checkpoint_id != before.checkpoint_id:
            files, size = self._trim(connection, after.id, state.position), state.position.size
        else:
            return
        after_commit(connection, lambda: self._trimmed(state, files, size))

    def _trim(self, connection: sa.Connection, sandbox_id: str, position: _Position) -> list[str]:
        held = entries.c.number <= position.last, entries.c.id.not_in(position.unfinished)
        mine = entries.c.sandbox_id == sandbox_id, entries.c.step != EntryKind.REPLAYING
        files = journal.delete(connection, entries, *mine, *held)
        for start in range(0, len(position.requests), _BATCH):
            batch = position.requests[start : start + _BATCH]
            settled = effects.c.number.in_([number for number, use in batch if use is EffectState.SETTLED])
            files += journal.delete(connection, effects, settled, ~effects.c.keyed)
            # An open connection is reset by a restore, and its program may well send the request again.
            ticketed = effects.c.number.in_([number for number, _ in batch]) & effects.c.ticket.is_not(None)
            connection.execute(effects.update().where(settled | ticketed), {"use": EffectState.RESERVED})
        old = effects.c.use == EffectState.RESERVED, effects.c.at < self.host.clock.now() - _RESERVED_SECONDS
        return files + journal.delete(connection, effects, effects.c.sandbox_id == sandbox_id, *old)

    def _trimmed(self, state: JournalState, files: Collection[str], size: int) -> None:
        """Update the state after a trim.

        Calls that came while the checkpoint was uploaded stay in the journal.
        """
        state.size, state.position = max(0, state.size - size), None
        state.saves += 1
        state.recorded = state.has_marks = None
        state.outgrown.clear()
        state.ended.clear()
        if not state.size:
            state.driven.clear()
        state.progressed()
        if files:
            self.host.tasks.spawn(asyncio.to_thread(self.bodies.remove, files))
