"""Watching a folder: as a stream, and as a watcher that its client polls."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator

from torpor.bounds import Word
from torpor.core.ids import new_id
from torpor.core.lifecycle import calls
from torpor.e2b.bodies import Body
from torpor.e2b.envd import filesystem, rpc
from torpor.e2b.envd.context import RequestContext, valid_unicode
from torpor.e2b.envd.rpc import Message
from torpor.e2b.state import PolledWatch
from torpor.errors import LimitError, NotFoundError, TorporError
from torpor.features.files import guest_files
from torpor.features.files.guest_files import Entry, FileEvent
from torpor.records.sandboxes import State

MAX_WATCHERS, MAX_UNREAD = 64, 10_000

Events = AsyncGenerator[Entry | FileEvent, None]


class Watch(filesystem.PathRequest):
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False  # volumes can always be watched


class WatcherRequest(Body):
    watcher_id: Word


def _overflow() -> LimitError:
    return LimitError("events came faster than they were read, and some are lost", code="watch_overflow")


def _open(context: RequestContext, body: Watch) -> Events:
    path = context.path(body.path)
    return guest_files.watch(
        context.host, context.record.id, path, recursive=body.recursive, user=context.user
    )


async def _views(
    context: RequestContext, event: FileEvent, user: str | None, with_entry: bool
) -> list[Message]:
    if event.type == "overflow":
        raise _overflow()
    shown: Message = {"name": valid_unicode(event.name) or "."}
    if with_entry and event.type not in ("remove", "rename"):
        with contextlib.suppress(NotFoundError):
            shown["entry"] = filesystem.view(
                await guest_files.stat(context.host, context.record.id, event.path, user=user)
            )
    # An upload hands its new file to the user, which E2B reports and we do before the file is seen.
    kinds = ("create", "chmod") if event.uploaded and event.type == "create" else (event.type,)
    return [shown | {"type": f"EVENT_TYPE_{kind.upper()}"} for kind in kinds]


async def stream(context: RequestContext, body: Watch) -> AsyncGenerator[Message, None]:
    async with contextlib.aclosing(_open(context, body)) as events:
        async for event in events:
            if isinstance(event, Entry):
                yield {"start": {}}
            else:
                for shown in await _views(context, event, context.user, body.include_entry):
                    yield {"filesystem": shown}


async def _collect(watcher: PolledWatch, events: Events) -> None:
    try:
        async with contextlib.aclosing(events):
            async for event in events:
                if len(watcher.events) >= MAX_UNREAD:
                    raise _overflow()
                if isinstance(event, FileEvent):
                    watcher.events.append(event)
    except TorporError as error:
        watcher.failure = error


def _forget_ended(context: RequestContext) -> None:
    """A client need not remove its watchers before it kills the sandbox."""
    for sandbox_id, watchers in list(context.e2b_state.watchers.items()):
        slot = context.host.slots.get(sandbox_id)
        gone = slot is None or slot.record.state is State.TERMINATED
        if gone and all(each.task and each.task.done() for each in watchers.values()):
            del context.e2b_state.watchers[sandbox_id]


async def create(context: RequestContext, body: Watch) -> Message:
    _forget_ended(context)
    if len(context.e2b_state.watchers.get(context.record.id, ())) >= MAX_WATCHERS:
        raise LimitError(f"it has {MAX_WATCHERS} watchers; stop one first", code="too_many_watchers")
    await anext(events := _open(context, body))
    watcher, watcher_id = PolledWatch(context.user, body.include_entry), new_id("w")
    watcher.task = context.host.tasks.spawn(_collect(watcher, events))
    context.e2b_state.watchers.setdefault(context.record.id, {})[watcher_id] = watcher
    return {"watcherId": watcher_id}


def _find(context: RequestContext, watcher_id: str) -> PolledWatch:
    if watcher := context.e2b_state.watchers.get(context.record.id, {}).get(watcher_id):
        return watcher
    message = "there is no such watcher; it was stopped, or the daemon has restarted since it was made"
    raise NotFoundError(message, code="watcher_not_found")


async def poll(context: RequestContext, body: WatcherRequest) -> Message:
    watcher, channel = (
        _find(context, body.watcher_id),
        await calls.channel(context.host, context.record.id, "files"),
    )
    for _ in range(2):  # the first lets the guest agent read events, and the second flushes them here
        await channel.call("ping")
    if watcher.failure is not None and not watcher.events:
        raise watcher.failure
    events, watcher.events = watcher.events, []
    return {
        "events": [
            each for e in events for each in await _views(context, e, watcher.user, watcher.with_entries)
        ]
    }


async def remove(context: RequestContext, body: WatcherRequest) -> Message:
    if task := _find(context, body.watcher_id).task:
        task.cancel()
    del context.e2b_state.watchers[context.record.id][body.watcher_id]
    return {}


METHODS = {
    "WatchDir": rpc.server_stream(Watch, stream, {"keepalive": {}}),
    "CreateWatcher": rpc.unary(Watch, create),
    "GetWatcherEvents": rpc.unary(WatcherRequest, poll),
    "RemoveWatcher": rpc.unary(WatcherRequest, remove),
}
