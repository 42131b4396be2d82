"""Makes the calls that change a guest, and journals them if the sandbox has `recover`."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Iterator
from typing import Any

from torpor import faults
from torpor.channel import Channel
from torpor.core.host import Host, coded_errors
from torpor.core.lifecycle import attaching, calls
from torpor.core.slots import Slot
from torpor.errors import LimitError, TorporError, UnavailableError
from torpor.features.recovery import output_digests
from torpor.features.recovery.bodies import StoredBody
from torpor.features.recovery.journal import ENTRY_BYTES, Journal, JournalState, perform
from torpor.features.recovery.unrecorded import UnrecordedTraffic
from torpor.records.journal import EntryKind
from torpor.units import MIB

START, RUN_CODE = "process.start", "code.run"
CUT_OFF = ("stream_reset", "sandbox_died")  # what a call gets when its guest dies


def guest_method(method: str) -> str:
    return "recovery.start" if method == START else method


async def once(data: bytes) -> AsyncIterator[bytes]:
    yield data


async def caught_up(host: Host, sandbox_id: str, why: str = "call", *, wake: bool = True) -> Channel:
    """Return the guest's channel once any recovery is over. Nothing is awaited after that is known."""
    with host.slots.pinned(sandbox_id) as slot:
        while True:
            guest = slot.guest
            try:
                reaching = (
                    calls.channel(host, sandbox_id, why)
                    if wake
                    else calls.channel_once_awake(host, sandbox_id)
                )
                channel = await reaching
            except TorporError as error:
                if error.code in CUT_OFF and guest and guest.death and slot.record.spec.recover:
                    continue
                raise
            if slot.replay is not None:
                await attaching.replayed(slot)
            elif not slot.record.spec.recover or (slot.guest and slot.guest.channel is channel):
                return channel


async def mutate(
    host: Host,
    sandbox_id: str,
    method: str,
    params: dict[str, Any],
    body: AsyncIterable[bytes] | None = None,
    *,
    why: str = "call",
) -> dict[str, Any]:
    """Make a call that changes the guest, and return its result. If `body` raises, nothing changes."""
    with host.slots.pinned(sandbox_id) as slot, coded_errors(sandbox_id):
        channel = await caught_up(host, sandbox_id, why)
        if not slot.record.spec.recover:
            return await perform(channel, method, params, body)
        journal, kept, size = host.use(Journal), StoredBody(), 0
        if body is not None:
            async with journal.bodies.spool() as spool:
                async for data in body:
                    await spool.add(data)
                    if spool.size > 2 * slot.record.build.disk_mb * MIB:
                        raise LimitError("that is more than the sandbox's disk can hold", code="disk_full")
                kept, size = await journal.share(slot, await spool.finish()), spool.size
        try:
            channel = await caught_up(host, sandbox_id, why)
        except BaseException:
            host.tasks.spawn(asyncio.to_thread(journal.bodies.remove, [kept.body_file]))
            raise
        with _unanswered(journal.state(slot)) as entry_id:
            await _record_call(journal, slot, entry_id, method, params, kept, size)
            sent = None if body is None else journal.bodies.read(kept)
            outcome = await _outcome(
                host, slot, entry_id, perform(channel, guest_method(method), params, sent)
            )
        return await _record_outcome(journal, slot, entry_id, method, params, outcome)


@contextlib.contextmanager
def _unanswered(state: JournalState) -> Iterator[str]:
    state.unanswered.add(entry_id := secrets.token_hex(8))
    try:
        yield entry_id
    finally:
        state.unanswered.discard(entry_id)
        state.replayed.pop(entry_id, None)


async def _record_call(
    journal: Journal,
    slot: Slot,
    entry_id: str,
    method: str,
    params: dict[str, Any],
    body: StoredBody,
    size: int,
) -> None:
    state = journal.state(slot)
    read_to, state.read_to = state.read_to, {}
    await journal.add(
        slot, entry_id, EntryKind.CALL, {"method": method, "params": params, "read_to": read_to}, body
    )
    faults.point("call-journalled")
    journal.grew(slot, ENTRY_BYTES + size)


async def _outcome(
    host: Host, slot: Slot, entry_id: str, attempt: Awaitable[dict[str, Any]]
) -> dict[str, Any] | TorporError:
    """Await a call's result or error. If the guest dies first, that of the replayed call is returned."""
    state, again = host.use(Journal).state(slot), None
    while True:
        try:
            return await attempt
        except TorporError as error:
            if error.code == "daemon_stopping":
                raise
            if error.code not in CUT_OFF:
                return error
            await caught_up(host, slot.id, wake=False)
            if state.replayed.get(entry_id, again) is again:
                raise
        attempt = asyncio.shield(again := state.replayed[entry_id])


async def _record_outcome(
    journal: Journal,
    slot: Slot,
    entry_id: str,
    method: str,
    params: dict[str, Any],
    outcome: dict[str, Any] | TorporError,
) -> dict[str, Any]:
    if isinstance(outcome, TorporError):
        await journal.add(slot, entry_id, EntryKind.DONE, {"error": outcome.code})
        raise outcome
    state = journal.state(slot)
    if method == START and not params["spec"].get("background"):
        return outcome  # an exec is complete when it has exited
    if method in (START, "process.write"):
        state.driven.add(params["spec"]["id"] if method == START else params["process"])
    done = {"process": params["spec"]["id"], "pid": _number(outcome.get("pid"))} if method == START else {}
    if method == RUN_CODE and (digest := output_digests.checked(outcome.get("printed"))):
        done["printed"] = digest
    await journal.add(slot, entry_id, EntryKind.DONE, done)
    faults.point("completion-journalled")
    state.progressed()
    return outcome


@contextlib.asynccontextmanager
async def joinable(
    host: Host, sandbox_id: str, method: str, params: dict[str, Any], body: bytes, *, why: str
) -> AsyncIterator[dict[str, Any]]:
    """Journal a streaming call that the block makes. The block fills the yielded dict with its result.

    The guest agent joins a repeat of such a call to the first. The block fills the dict with the call's
    result.
    """
    result: dict[str, Any] = {}
    with host.slots.pinned(sandbox_id) as slot:
        await caught_up(host, sandbox_id, why, wake=params.get("generation") is None)
        if not slot.record.spec.recover:
            yield result
            return
        journal = host.use(Journal)
        params = params | {"generation": None}
        with _unanswered(journal.state(slot)) as entry_id:
            await _record_call(journal, slot, entry_id, method, params, StoredBody(body), len(body))
            yield result
        await _record_outcome(journal, slot, entry_id, method, params, result)


def _number(value: object) -> int | None:
    return value if type(value) is int and abs(value) < 1 << 31 else None


class JournalObserver:
    """Journals what one read of a sandbox's processes tells a caller, since later calls may depend on it."""

    def __init__(self, host: Host, slot: Slot) -> None:
        self._journal, self._slot = host.use(Journal), slot
        self._state: JournalState | None = self._journal.state(slot) if slot.record.spec.recover else None
        self._incarnation = self._journal.incarnation(slot) if self._state else None

    def interrupted(self, error: TorporError) -> bool:
        """Whether the read failed because the sandbox is recovering, and so should be repeated."""
        return self._incarnation is not None and self._incarnation.is_over and error.code in CUT_OFF

    def require_current(self) -> None:
        """Raise if the guest has died since the read began.

        The next guest may still be doing what that one had finished.
        """
        if self._incarnation is not None and self._incarnation.is_over:
            raise UnavailableError("the sandbox is recovering; ask again", code="stream_reset")

    def read(self, process_id: str, offset: int) -> None:
        if self._state and process_id in self._state.driven:
            self._state.read_to[process_id] = offset

    def printed(self, process_id: str, digest: object) -> None:
        if self._state and (checked := output_digests.checked(digest)):
            output_digests.note(self._journal, self._slot, process_id[:64], checked)

    async def finishing(self) -> None:
        """Make outside traffic safe from repeats.

        Call it before reporting that a command or a cell has ended.
        """
        self.require_current()
        await self._journal.host.use(UnrecordedTraffic).make_safe(self._slot)
        self.require_current()

    async def ended(self, process_id: str, pid: int, exit_code: int | None, digest: str | None) -> None:
        """Journal a process's exit. Call it before reporting the exit to a caller."""
        if (state := self._state) is None:
            return
        if process_id not in state.ended:
            await self.finishing()
        self.require_current()
        if process_id in state.ended:
            await self._journal.host.records.write(lambda connection: None)  # the entry may be on its way
            return
        state.ended.add(process_id)
        data = {"process": process_id[:64], "pid": _number(pid), "exit_code": _number(exit_code)}
        data |= {"printed": output_digests.checked(digest)}
        state.printed.pop(process_id[:64], None)
        await self._journal.add(self._slot, "", EntryKind.ENDED, data)
        faults.point("completion-journalled")
        self._journal.grew(self._slot, 1)
        state.progressed()
