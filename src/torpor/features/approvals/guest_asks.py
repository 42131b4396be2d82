"""Serves `torpor ask`, which the guest agent calls.

The guest agent repeats the call with the same token after a fork, a rollback, a daemon restart and a wake
from disk. So nothing here has to outlive the guest's process, and each call starts from the records.
"""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any, Literal, TypeVar

import sqlalchemy as sa
from pydantic import BaseModel, Field, ValidationError

from torpor import faults
from torpor.bounds import Word
from torpor.channel import Stream
from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host, operation
from torpor.core.lifecycle import calls
from torpor.core.slots import Slot
from torpor.errors import InvalidError, TorporError, UnavailableError
from torpor.features.approvals import asking, decisions, guards, lineage
from torpor.features.approvals.asks import GuestAsk
from torpor.features.approvals.connections import ConnectionApprovals
from torpor.features.approvals.store import PENDING, ApprovalStore
from torpor.features.processes.last_seen import LastSeen
from torpor.features.recovery.journal import Journal
from torpor.features.recovery.unrecorded import UnrecordedTraffic
from torpor.records import approvals
from torpor.records.approvals import ApprovalKind, ApprovalRecord, Status, table
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import SandboxRecord, State

B = TypeVar("B", bound=BaseModel)

_INSIDE = table.c.kind == ApprovalKind.INSIDE
# Calls that are meant to stay open through a sleep.
_LASTING = {"process.output", "files.watch", "connect", "recovery.printed", "group.receive", "group.connect"}
_BUSY_SECONDS = 0.5
_ANSWER_SECONDS = 60


class _Call(BaseModel):
    token: str = Field(max_length=32, pattern="^[0-9a-f]{32}$")
    attempt: Literal["first", "repeated", "moved"]


class _Asking(_Call):
    ask: GuestAsk
    exec: Word | None  # the id of the `exec` that is waiting for it
    process: Word | None = None  # the id of its process; an older guest agent gives only `exec`


class _Ended(_Call):
    exit_code: int | None = Field(ge=0, le=255)


def _parse(kind: type[B], stream: Stream) -> B:
    try:
        return kind.model_validate(stream.params)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(str(part) for part in first["loc"] if part != "ask")[:80]
        raise InvalidError(f"bad value for {field}: {first['msg'][:200].lower()}") from None


def _answer(approval: ApprovalRecord, **changes: Any) -> dict[str, Any]:
    fields = {name: getattr(approval, name) for name in ("id", "status", "comment", "decided_by", "reason")}
    return fields | {"run": False, "exit_code": None} | changes


def _is_early(host: Host, approval: ApprovalRecord) -> bool:
    """Whether to withhold an undelivered yes, because a replay is repeating a call that did not get it."""
    slot = host.slots.get(approval.sandbox_id)
    repeating = slot is not None and host.use(Journal).state(slot).repeating is not None
    return repeating and approval.status is Status.APPROVED and approval.delivered_at is None


def _cut_off() -> UnavailableError:
    return UnavailableError("the guest has been replaced or put away", code="stream_reset")


class GuestAsks(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._waiting: dict[str, set[Stream]] = {}

    async def start(self) -> None:
        self.host.guest_methods["ask"] = self._ask
        self.host.guest_methods["ask.ended"] = self._ended

    def execs_waiting(self, sandbox_id: str) -> int:
        """How many `exec` calls only wait for a person, and so are no reason to stay awake."""
        return len({each.params["exec"] for each in self._waiting.get(sandbox_id, ())} - {None})

    def askers(self, sandbox_id: str) -> set[str]:
        """The processes that wait for a person."""
        return {each.params.get("process") or "" for each in self._waiting.get(sandbox_id, ())}

    def detached(self, slot: Slot, guest: Guest) -> None:
        """Reset the guest's waiting calls, so that a sandbox on disk holds no task.

        It asks again on waking.
        """
        for stream in list(self._waiting.get(slot.id, ())):
            stream.reset()

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if before is not None and before.generation != after.generation:
            self.host.tasks.spawn(_cancel_orphans(self.host, after))

    async def rewound(self, record: SandboxRecord, guest: Guest, checkpoint: CheckpointRecord | None) -> None:
        self.host.tasks.spawn(_cancel_orphans(self.host, record))

    async def _ask(self, record: SandboxRecord, stream: Stream) -> dict[str, Any]:
        call, host = _parse(_Asking, stream), self.host
        if call.ask.allow and not call.ask.command:
            raise InvalidError("--allow opens a destination while a command runs; give one after --")
        self._waiting.setdefault(record.id, set()).add(stream)
        try:
            while True:
                async with host.locks[f"ask/{record.id}"]:
                    approval, awake = await _join(host, record, call)
                if not call.ask.wait and (approval.status is Status.PENDING or _is_early(host, approval)):
                    return _answer(approval, status=Status.PENDING, comment=None, decided_by=None)
                if (
                    approval.status in (Status.PENDING, Status.APPROVED)
                    and approval.binding != call.ask.binding()
                ):
                    reason = "its key was used for another question, command or set of files; use a new key"
                    return _answer(approval, status=Status.STALE, comment=None, reason=reason)
                while awake and not await _sleep_if_free(host, record.id, record.generation, approval, call):
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_BUSY_SECONDS):
                            await host.use(ApprovalStore).decided(approval.id)
                if (
                    approval := await host.use(ApprovalStore).decided(approval.id)
                ).status is not Status.CANCELLED:
                    return await _deliver(host, record, approval, call.token)
        except UnavailableError as error:
            slot = host.slots.get(record.id)
            if error.code == "agent_silent" and slot and slot.record.state is not State.RUNNING:
                raise _cut_off() from error  # it went to rest while its guarded files were being read
            raise
        finally:
            self._waiting[record.id].discard(stream)
            if not self._waiting[record.id]:
                del self._waiting[record.id]

    async def _ended(self, record: SandboxRecord, stream: Stream) -> None:
        """Record that the approved command has exited, or that `torpor ask` was killed."""
        call, store = _parse(_Ended, stream), self.host.use(ApprovalStore)
        own = table.c.sandbox_id == record.id

        def write(connection: sa.Connection) -> None:
            unnamed = table.c.asker == call.token, table.c.key.is_(None)
            store.cancel(connection, "the process that asked has ended", own, PENDING, *unnamed)
            running = table.c.delivered_to == call.token, table.c.finished_at.is_(None)
            for approval in approvals.where(
                connection, own, *running, table.c.generation == record.generation
            ):
                values = {
                    "finished_at": self.host.clock.now(),
                    "exit_code": call.exit_code,
                    "open_until": None,
                }
                store.change(connection, approval, "approval_finished", **values)
                # Also if a checkpoint holds the yes: only one from now on holds the command's end.
                self.host.use(UnrecordedTraffic).mark_approval(connection, slot, knowing=False)

        # behind an ask that is being written
        async with self.host.locks[f"ask/{record.id}"], self.host.slots.locked(record.id) as slot:
            await self.host.records.write(write)
        await self.host.use(ConnectionApprovals).refresh(record.id)
        with self.host.slots.pinned(record.id) as slot:
            # Before its next line runs, so that a recovery need not ask again.
            if await self.host.records.read(
                lambda c: approvals.latest(c, own, table.c.delivered_to == call.token)
            ):
                await self.host.use(UnrecordedTraffic).make_safe(slot, at_any_cost=True)


def _current(connection: sa.Connection, record: SandboxRecord, call: _Asking) -> ApprovalRecord | None:
    """The approval that this call names, unless it has to be asked again."""
    named = table.c.asker == call.token if call.ask.key is None else table.c.key == call.ask.key
    found = approvals.latest(connection, table.c.sandbox_id == record.id, _INSIDE, named)
    if found is None or found.undone or found.status is Status.CANCELLED:
        return None
    unheard = found.delivered_to == call.token and found.generation != record.generation
    return None if unheard else found


async def _join(host: Host, record: SandboxRecord, call: _Asking) -> tuple[ApprovalRecord, bool]:
    """Find or open the approval. Also says whether the sandbox has yet to be put to sleep for it."""
    ask = call.ask
    if found := await host.records.read(lambda connection: _current(connection, record, call)):
        return found, found.status is Status.PENDING and call.attempt != "repeated"
    fields = ask.model_dump(include={"command", "cwd", "allow", "key"})
    fields |= await host.records.read(lambda connection: lineage.of(connection, record, call.token, ask))
    await calls.channel_once_awake(host, record.id)
    output = await host.use(LastSeen).output_of(record, call.process or call.exec)
    new = await asking.draft(host, record, ApprovalKind.INSIDE, ask, output, asker=call.token, **fields)
    return new.approval, await _open(host, record.id, record.generation, new, call)


@operation
async def _open(host: Host, sandbox_id: str, generation: int, new: asking.Draft, call: _Asking) -> bool:
    async with host.slots.locked(sandbox_id) as slot:
        if slot.record.generation != generation or slot.record.instance_id is None:
            raise _cut_off()
        free = await _is_free(host, slot, call)
        if call.ask.wait and free and slot.record.state is not State.PAUSED:
            await asking.sleep_on(host, slot, new)
            return False
        await asking.put(host, new)
        return True


@operation
async def _sleep_if_free(
    host: Host, sandbox_id: str, generation: int, approval: ApprovalRecord, call: _Asking
) -> bool:
    """Put the sandbox to sleep for a pending approval. False if it is busy, so the caller should retry."""
    async with host.slots.locked(sandbox_id) as slot:
        pending = (await host.use(ApprovalStore).get(approval.id)).status is Status.PENDING
        if pending and slot.record.state is State.RUNNING and slot.record.generation == generation:
            if not await _is_free(host, slot, call):
                return False
            await asking.sleep_on(host, slot, approval)
        return True


async def _is_free(host: Host, slot: Slot, call: _Asking) -> bool:
    """Whether the sandbox can sleep now without stranding a command or a caller.

    Another approved command must be left to finish. And a question that repeats itself after a fork or
    a rollback comes as a surprise to whoever is using the sandbox, so their calls end first.
    """
    running = table.c.generation == slot.record.generation, table.c.finished_at.is_(None)
    others = table.c.sandbox_id == slot.id, table.c.id != (call.ask.within or ""), _INSIDE
    if await host.records.read(lambda connection: approvals.latest(connection, *others, *running)):
        return False
    return call.attempt == "first" or slot.guest is None or not slot.guest.channel.calls - _LASTING


async def _deliver(host: Host, record: SandboxRecord, approval: ApprovalRecord, token: str) -> dict[str, Any]:
    """Check the guarded files, record the delivery, and only then return the guest's answer."""
    store = host.use(ApprovalStore)
    channel = await calls.channel_once_awake(host, record.id)
    spent = approval.command is not None and approval.delivered_at is not None
    checked = approval.status is Status.APPROVED and not spent
    change = await guards.find_change(channel, approval.guards) if checked else None

    def write(connection: sa.Connection) -> dict[str, Any]:
        found, now = approvals.get(connection, approval.id) or approval, host.clock.now()
        if found.status is not Status.APPROVED:
            return _answer(found)
        if found.command and found.delivered_to not in (None, token):
            if found.exit_code is None:
                reason = "its command was started before, and may still run; use a new key to run it again"
                return _answer(found, status=Status.STALE, reason=reason)
            return _answer(found, exit_code=found.exit_code, reason="its command has already run")
        if change and found.delivered_at is not None:
            return _answer(found, status=Status.STALE, reason=change)
        if change:
            return _answer(decisions.mark_stale(store, connection, found, change))
        if found.delivered_at is None:
            values = {"delivered_at": now, "delivered_to": token, "generation": record.generation}
            values["finished_at"] = None if found.command else now
            values["open_until"] = now + store.settings.approval_allow_time if found.allow else None
            store.change(connection, found, "approval_delivered", unchecked=False, **values)
            host.use(UnrecordedTraffic).mark_approval(connection, slot, knowing=found.may_have_run)
        # If this token has had it before, a crash kept the answer from it, or it would not be asking.
        return _answer(found, run=bool(found.command))

    async with host.slots.locked(record.id) as slot:
        if slot.record.generation != record.generation:
            raise _cut_off()
        answer = await host.records.write(write)
    faults.point("approval-delivered")
    return answer


async def _cancel_orphans(host: Host, record: SandboxRecord) -> None:
    """Cancel the questions that no process waits for after a rollback or a recovery to before them."""
    unnamed = table.c.sandbox_id == record.id, PENDING, _INSIDE, table.c.key.is_(None)
    if not (pending := await host.records.read(lambda connection: approvals.where(connection, *unnamed))):
        return
    with contextlib.suppress(TorporError, TimeoutError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            tokens = (await (await calls.channel_once_awake(host, record.id)).call("asks.waiting")).get(
                "tokens"
            )
        gone = table.c.id.in_(
            [a.id for a in pending if not isinstance(tokens, list) or a.asker not in tokens]
        )
        reason = "its sandbox has gone back to before the question"
        await host.records.write(lambda c: host.use(ApprovalStore).cancel(c, reason, PENDING, gone))
