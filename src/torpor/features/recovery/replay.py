"""Replays the journal into a restored guest, in the order of the calls and of their completions."""

from __future__ import annotations

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import Any

import sqlalchemy as sa

from torpor import faults
from torpor.core.host import Host
from torpor.core.lifecycle import calls
from torpor.core.slots import Slot
from torpor.errors import ConflictError, TorporError
from torpor.features.recovery import output_digests
from torpor.features.recovery.bodies import StoredBody
from torpor.features.recovery.journal import ENTRY_BYTES, Journal, perform
from torpor.features.recovery.journaled import CUT_OFF, RUN_CODE, START, guest_method
from torpor.records import journal
from torpor.records.journal import Entry, EntryKind, entries
from torpor.records.sandboxes import State

_PAGE = 32
_SLACK_SECONDS = 30  # a step may take twice as long as it first did, and this much more
_BLOCKED_SECONDS = 2  # a call that takes longer may be waiting for a later one, as input to a full pipe does
_OUTPUT_SECONDS = 10
_COMPARING_SECONDS = 0.5
_PAST_THE_END = 1 << 61


class Replay:
    def __init__(self, host: Host, slot: Slot, since: float) -> None:
        """Prepare a replay. `since` is when the guest first ran on from its checkpoint."""
        self._host, self._slot, self._journal = host, slot, host.use(Journal)
        self._state = self._journal.state(slot)
        self._name = secrets.token_hex(4)
        self._since = self._last_at = since
        self._pids: dict[str, int | None] = {}
        self._calls: dict[str, tuple[Entry, asyncio.Task[dict[str, Any]]]] = {}
        self._commands: dict[str, Entry] = {}
        self._printed: dict[str, Entry] = {}  # of processes that nobody had seen end
        self.replayed = self.diverged = 0

    @property
    def leaves_an_exec(self) -> bool:
        """Whether the replay has started an `exec` that is still running."""
        return any(not entry.data["params"]["spec"].get("background") for entry in self._commands.values())

    async def run(self) -> None:
        try:
            await self._follow_journal()
        except BaseException:
            for _, task in self._calls.values():  # or they might reach the next guest, out of turn
                task.cancel()
            self._state.replayed.clear()
            raise

    async def _follow_journal(self) -> None:
        await output_digests.write(self._journal, self._slot)
        answers = await self._host.records.read(self._answers)
        self._pids = {row.data["process"]: row.data["pid"] for row in answers if "process" in row.data}
        self._state.repeating = (self._since, answers[0].at) if answers else None
        await self._call("recovery.mark", {"recovery": self._name})
        steps = {
            EntryKind.CALL: self._make,
            EntryKind.DONE: self._await_call,
            EntryKind.ENDED: self._await_exit,
        }
        async for entry in self._entries():
            if entry.step in steps:
                await steps[entry.step](entry)
                self._last_at = entry.at
                faults.point("entry-replayed")
            elif entry.step is EntryKind.PRINTED:
                self._printed[entry.id] = entry
            self._state.replay_at = entry.number
            if answers and entry.number >= answers[0].number:
                self._state.repeating = None
        # These go on by themselves for as long as their processes need.
        comparing = [self._host.tasks.spawn(self._compare(each)) for each in self._printed.values()]
        if unanswered := [task for _, task in self._calls.values()]:
            await asyncio.wait(unanswered, timeout=_BLOCKED_SECONDS)
        if comparing:
            await asyncio.wait(comparing, timeout=_COMPARING_SECONDS)

    def _answers(self, connection: sa.Connection) -> Sequence[sa.Row[Any, Any, Any]]:
        """The completions that callers were told of, newest first."""
        answered = (
            entries.c.sandbox_id == self._slot.id,
            entries.c.step.in_((EntryKind.DONE, EntryKind.ENDED)),
        )
        query = sa.select(entries.c.number, entries.c.at, entries.c.data).where(*answered)
        return connection.execute(query.order_by(entries.c.number.desc())).all()

    async def _entries(self) -> AsyncIterator[Entry]:
        while page := await self._host.records.read(
            lambda connection: journal.page(connection, self._slot.id, self._state.replay_at or 0, _PAGE)
        ):
            for entry in page:
                yield entry

    async def _call(
        self, method: str, params: dict[str, Any], body: AsyncIterable[bytes] | None = None
    ) -> dict[str, Any]:
        try:
            channel = await calls.channel(self._host, self._slot.id, "replay")
        except ConflictError:  # a limit has paused it
            channel = await calls.channel_once_awake(self._host, self._slot.id)
        return await perform(channel, method, params, body)

    async def _make(self, entry: Entry) -> None:
        method, params, body = (
            entry.data["method"],
            entry.data["params"],
            StoredBody(entry.body, entry.body_file),
        )
        await self._journal.bodies.check(body)
        for process_id, offset in entry.data["read_to"].items():
            await self._await_output(process_id, offset, entry.at - self._last_at)
        if method == START:
            self._commands[params["spec"]["id"]] = entry
            pid = self._pids.get(params["spec"]["id"])
            params = params | {"pid": pid, "recovery": self._name}
        sent = None if body == StoredBody() else self._journal.bodies.read(body)
        # Its own task, since the call may outlast the replay, and its caller may be waiting for it.
        task = asyncio.create_task(self._call(guest_method(method), params, sent))
        self._state.replaying.add(entry.id)
        task.add_done_callback(lambda _: self._finished(entry.id, task))
        self._calls[entry.id] = entry, task
        if entry.id in self._state.unanswered:
            self._state.replayed[entry.id] = task
        self._journal.grew(self._slot, ENTRY_BYTES)
        self.replayed += 1
        await asyncio.wait([task], timeout=_BLOCKED_SECONDS)
        if task.done():
            _error_of(task)

    def _finished(self, entry_id: str, task: asyncio.Task[dict[str, Any]]) -> None:
        self._state.replaying.discard(entry_id)
        if not task.cancelled():
            task.exception()  # whoever cares asks again

    async def _await_call(self, done: Entry) -> None:
        if done.id not in self._calls:
            return
        entry, task = self._calls.pop(done.id)
        await asyncio.wait([task], timeout=_time_limit(done.at - entry.at))
        expected, found = done.data.get("error"), _error_of(task) if task.done() else "no_answer"
        if expected is not None and entry.data["method"] == START:
            self._commands.pop(entry.data["params"]["spec"]["id"], None)
        if found != expected:
            self._diverge(entry, expected_error=expected, error=found)
        elif found is None and _differs(done, task.result()):
            self._diverge(entry, output_differs=True)

    async def _await_exit(self, ended: Entry) -> None:
        process_id, expected = ended.data["process"], ended.data["exit_code"]
        entry = self._commands.pop(process_id, None)
        self._printed.pop(process_id, None)
        ending: dict[str, Any] = {}
        found = problem = None
        try:
            async with asyncio.timeout(_time_limit(ended.at - (entry.at if entry else self._since))):
                ending = await self._call("recovery.output", {"process": process_id, "offset": _PAST_THE_END})
            found = ending.get("exit_code") if type(ending.get("exit_code")) is int else None
        except TimeoutError:
            problem = "still_running"
        except TorporError as error:
            if error.code in CUT_OFF:
                raise
            problem = error.code
        if (differs := _differs(ended, ending)) or found != expected:
            codes = {"expected_exit_code": expected, "exit_code": found, "error": problem}
            self._diverge(entry, ending, process=process_id, output_differs=differs, **codes)

    async def _compare(self, read: Entry) -> None:
        """Report a divergence if a process's output differs from what a caller had read of it."""
        incarnation, entry = self._journal.incarnation(self._slot), self._commands.get(read.id)
        if (guest := self._slot.guest) is None:
            return
        params = {"process": read.id, "printed": read.data["printed"]}
        try:
            async with asyncio.timeout(_time_limit(read.at - (entry.at if entry else self._since))):
                found = await guest.channel.call("recovery.printed", params)
        except TimeoutError:
            if not incarnation.is_over and self._slot.record.state is State.RUNNING:
                self._diverge(entry, process=read.id, output_differs=True, error="still_running")
        except TorporError:
            pass  # it has died again, and the next replay will compare
        else:
            if _differs(read, found):
                self._diverge(entry, found, process=read.id, output_differs=True)

    async def _await_output(self, process_id: str, offset: int, seconds: float) -> None:
        """Wait until a process has printed up to `offset`.

        The caller had read that far before its next call, perhaps to a server's line that it is ready.
        """
        with contextlib.suppress(TimeoutError, TorporError):
            async with asyncio.timeout(min(2 * seconds + 0.5, _OUTPUT_SECONDS)):
                await self._call("recovery.output", {"process": process_id, "offset": offset})

    def _diverge(self, entry: Entry | None, process_info: dict[str, Any] | None = None, **data: Any) -> None:
        """Add a `diverged` event.

        A process older than the checkpoint has no entry, so `process_info` names it.
        """
        self.diverged += 1
        if what := _subject(entry) if entry else (process_info or {}).get("command"):
            text = what if isinstance(what, str) else json.dumps(what)
            data["command"] = text[:4096].encode(errors="replace").decode()
        data["call"] = entry.data["method"] if entry else START
        self._host.events.note(self._slot.record.project_id, self._slot.id, "diverged", data)


def _subject(call: Entry) -> object:
    """What a call was about: its command, its code or its path."""
    params = call.data["params"]
    if call.data["method"] == RUN_CODE:
        return json.loads(call.body[4:])["code"] if call.body else None
    return params["spec"].get("command") if "spec" in params else params.get("path")


def _differs(first: Entry, again: dict[str, Any]) -> bool:
    expected, found = first.data.get("printed"), again.get("printed")
    return expected is not None and found is not None and found != expected


def _time_limit(seconds: float) -> float:
    return 2 * max(seconds, 0) + _SLACK_SECONDS


def _error_of(task: asyncio.Task[dict[str, Any]]) -> str | None:
    """The error code of a finished call, or None. If the guest has died, the error is raised."""
    try:
        task.result()
    except TorporError as error:
        if error.code in CUT_OFF:
            raise
        return error.code
    return None
