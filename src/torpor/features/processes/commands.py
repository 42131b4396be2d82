"""Runs commands in a guest.

The guest agent owns them and their output, and its replies are validated here.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from torpor import wire
from torpor.bounds import MAX_VALUES, AtMost, RequestModel
from torpor.channel import Channel, Stream
from torpor.core.host import Host
from torpor.core.ids import new_id
from torpor.core.lifecycle import calls
from torpor.errors import InvalidError, LimitError, TorporError
from torpor.features.activity import CommandActivity
from torpor.features.recovery import journaled
from torpor.guest.frames import MAX_PAYLOAD, dump
from torpor.guest.output import DIGEST
from torpor.guest.streams import message
from torpor.records.sandboxes import SandboxRecord
from torpor.records.spec import Env, Name, Seconds, is_text

MAX_WRITE = MAX_COMMAND = 1 << 20
_MAX_LISTED = 8192


def _check_text(text: str) -> str:
    if not is_text(text):
        raise InvalidError("a command, a folder or a user cannot hold NUL or half of a surrogate pair")
    return text


_BULK = "pass the bulk as stdin or in a file"
Text = Annotated[str, AtMost(MAX_PAYLOAD, "command_too_large", _BULK), AfterValidator(_check_text)]
Script = Annotated[str, AtMost(MAX_COMMAND, "command_too_large", _BULK), AfterValidator(_check_text)]


class Command(RequestModel):
    command: Script | Annotated[list[Script], Field(min_length=1), AtMost(MAX_VALUES)] | None = Field(
        default=None, description="Text for a shell, or an argv. With none, the user's login shell."
    )
    cwd: Text | None = None
    env: Env = {}
    user: Text | None = None
    timeout: Seconds | None = None
    name: Name | None = None
    pty: bool = False
    rows: int = Field(default=24, ge=1, le=10000)
    cols: int = Field(default=80, ge=1, le=10000)
    service: bool = False
    restart: Literal["always", "on-failure", "never"] = Field(
        default="always", description="Whether a service is restarted when it exits."
    )
    keep_stdin: bool = Field(default=False, description="Leave the input open for later writes.")


class ProcessInfo(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    id: str
    name: str | None
    pid: int
    command: str | list[str]
    user: str
    cwd: str
    pty: bool
    service: bool
    background: bool
    state: Literal["running", "restarting", "exited"]
    exit_code: int | None
    timed_out: bool
    restarts: int
    started_at: float
    ended_at: float | None
    output_start: int
    output_end: int
    generation: str
    joined: bool = Field(default=False, exclude=True)  # a repeated key found it already started
    signal: int | None = Field(default=None, exclude=True)  # the one that ended it
    env: dict[str, str] = Field(default={}, exclude=True)  # what its call added; only in `listed`
    printed: str | None = Field(default=None, exclude=True)  # a digest of its output, with `recover`


@dataclass(frozen=True)
class Chunk:
    kind: int  # wire.STDOUT or wire.STDERR
    offset: int
    data: bytes
    printed: str | None = None  # a digest of the process's output up to here or further


# The process as it was found, its output, and the process as it was left.
Output = AsyncGenerator[ProcessInfo | Chunk, None]


def pending(host: Host, sandbox_id: str) -> int:
    """How many callers wait for an `exec` or a `run_code`. Readers of spawned processes do not count."""
    return host.use(CommandActivity).pending[sandbox_id]


def last_exec(host: Host, sandbox_id: str) -> float | None:
    """When a caller last stopped waiting for an `exec` or a `run_code` in this guest, by `clock.now()`."""
    return host.use(CommandActivity).ended_at.get(sandbox_id)


def last_input(host: Host, sandbox_id: str) -> float | None:
    """When a terminal or a process in this guest was last given input, by `clock.now()`."""
    return host.use(CommandActivity).input_at.get(sandbox_id)


def id_for(prefix: str, key: str | None) -> str:
    """Derive an id from an idempotency key.

    The guest agent joins starts by id, so a key works across daemons.
    """
    return new_id(prefix) if key is None else prefix + hashlib.sha256(key.encode()).hexdigest()[:20]


def _protocol_error(sandbox_id: str) -> TorporError:
    return TorporError(
        "its agent sent nonsense about a process", code="protocol_error", sandbox_id=sandbox_id
    )


def _info(sandbox_id: str, reply: dict[str, Any] | bytes) -> ProcessInfo:
    try:
        return ProcessInfo.model_validate_json(reply if isinstance(reply, bytes) else json.dumps(reply))
    except ValidationError as error:
        raise _protocol_error(sandbox_id) from error


def _fits_a_call(spec: dict[str, Any]) -> bool:
    return len(dump(spec)) <= MAX_PAYLOAD - 1024


async def _start_call(
    host: Host, sandbox_id: str, command: Command, stdin: bytes, key: str | None, *, background: bool
) -> tuple[dict[str, Any], bytes]:
    """The parameters and the body of the call that starts a command. A long command goes in the body."""
    if len(stdin) > MAX_WRITE:
        raise LimitError("stdin is over 1 MiB; write the rest to the process", code="input_too_large")
    spec = command.model_dump(exclude_defaults=True) | {"id": id_for("p", key), "background": background}
    if stdin:  # so that the guest agent refuses the same key with other input
        spec["stdin_sha256"] = hashlib.sha256(stdin).hexdigest()
    head = b""
    if not _fits_a_call(spec):
        words = [command.command] if isinstance(command.command, str) else command.command or []
        if sum(len(word.encode(errors="replace")) for word in words) > MAX_COMMAND:
            raise LimitError(f"the command is over 1 MiB; {_BULK}", code="command_too_large")
        head = message({"command": command.command})
        spec |= {"command": ["(a long command)"], "command_sha256": hashlib.sha256(head).hexdigest()}
        if not _fits_a_call(spec):
            why = f"the command's variables, folder and user are over 255 KiB; {_BULK}"
            raise LimitError(why, code="command_too_large")
        channel = await calls.channel(host, sandbox_id, "spawn" if background else "exec")
        await channel.call("knows.long_commands")
    return {"spec": spec, "stdin_bytes": len(stdin)}, head + stdin


def _note(host: Host, record: SandboxRecord, kind: str, info: ProcessInfo, command: Command) -> None:
    if info.joined:
        return
    text = command.command if isinstance(command.command, str) else json.dumps(command.command)
    data = {"process": info.id[:64], "command": text[:4096], "user": command.user, "name": command.name}
    host.events.note(record.project_id, record.id, kind, data)


def _note_end(host: Host, sandbox_id: str, info: ProcessInfo) -> None:
    if info.state == "exited" and (slot := host.slots.get(sandbox_id)):
        ending = {"process": info.id[:64], "exit_code": info.exit_code, "timed_out": info.timed_out}
        host.events.note(slot.record.project_id, sandbox_id, "exited", ending)


async def spawn(
    host: Host, record: SandboxRecord, command: Command, stdin: bytes = b"", key: str | None = None
) -> ProcessInfo:
    params, body = await _start_call(host, record.id, command, stdin, key, background=True)
    if command.restart != "always":
        await (await calls.channel(host, record.id, "spawn")).call("knows.restart")
    reply = await journaled.mutate(
        host, record.id, journaled.START, params, journaled.once(body), why="spawn"
    )
    info = _info(record.id, reply)
    _note(host, record, "spawn", info, command)
    return info


async def run(
    host: Host, record: SandboxRecord, command: Command, stdin: bytes = b"", key: str | None = None
) -> Output:
    """Start a command and follow it to its end. Closing this early leaves the command running."""
    params, body = await _start_call(host, record.id, command, stdin, key, background=False)
    with host.use(CommandActivity).waiting(record.id):
        begin = _begin_journalled if record.spec.recover else _begin
        async with contextlib.aclosing(begin(host, record.id, params, body)) as items:
            first = None
            async for item in items:
                if isinstance(item, ProcessInfo) and first is None:
                    _note(host, record, "exec", first := item, command)
                elif (
                    isinstance(item, ProcessInfo) and first and not (first.joined and first.state == "exited")
                ):
                    _note_end(host, record.id, item)
                yield item


async def _begin(host: Host, sandbox_id: str, params: dict[str, Any], body: bytes) -> Output:
    channel = await calls.channel(host, sandbox_id, "exec")
    with channel.open(journaled.START, params | {"follow": True}) as stream:
        await stream.send(body)
        async for item in _read(sandbox_id, stream):
            yield item


async def run_on(channel: Channel, spec: dict[str, Any]) -> Output:
    """Run a command as `run` does, in a guest that is no sandbox."""
    with channel.open("process.start", {"spec": spec, "follow": True}) as stream:
        async for item in _read(channel.sandbox_id, stream):
            yield item


async def _begin_journalled(host: Host, sandbox_id: str, params: dict[str, Any], body: bytes) -> Output:
    reply = await journaled.mutate(
        host, sandbox_id, journaled.START, params, journaled.once(body), why="exec"
    )
    yield (info := _info(sandbox_id, reply))
    reading = {"process": params["spec"]["id"], "offset": 0, "owner": True, "generation": info.generation}
    async with contextlib.aclosing(_follow(host, sandbox_id, reading)) as items:
        await anext(items)
        async for item in items:
            yield item


async def _follow(host: Host, sandbox_id: str, params: dict[str, Any]) -> Output:
    """Yield a process's output across recoveries.

    An exec's goes on where it was, and a background process's at the recovery's marker.
    """
    began, params = False, dict(params)
    with host.slots.pinned(sandbox_id) as slot:
        while True:
            channel = await journaled.caught_up(host, sandbox_id, wake=params["generation"] is None)
            observer, found = journaled.JournalObserver(host, slot), None
            try:
                with channel.open("process.output", params | {"digests": True}) as stream:
                    async for item in _read(sandbox_id, stream):
                        if isinstance(item, Chunk):
                            params["offset"] = item.offset + len(item.data)
                            observer.read(params["process"], params["offset"])
                            observer.printed(params["process"], item.printed)
                        elif found is None:
                            found = item
                            params |= {"process": item.id, "generation": item.generation}
                            if began:
                                continue
                        elif item.state == "exited":
                            await observer.ended(item.id, item.pid, item.exit_code, item.printed)
                        began = True
                        yield item
                return
            except TorporError as error:
                if not observer.interrupted(error):
                    raise


async def output(
    host: Host,
    sandbox_id: str,
    process: str,
    *,
    offset: int = 0,
    follow: bool = True,
    owner: bool = False,
    generation: str | None = None,
    keep_awake: bool | None = None,
) -> Output:
    """Yield a process's description, its output from `offset`, and its description at the end.

    With `generation`, the caller is going on where a connection broke, and wakes nothing. An `owner` holds
    the process back as a pipe would, and counts as a pending exec unless `keep_awake` is false. A negative
    offset counts from the end.
    """
    params = {
        "process": process,
        "offset": offset,
        "follow": follow,
        "owner": owner,
        "generation": generation,
    }
    activity = host.use(CommandActivity)
    with contextlib.ExitStack() as stack:
        if owner and keep_awake is not False:
            stack.enter_context(activity.waiting(sandbox_id))
        elif keep_awake:
            stack.enter_context(activity.awaiting(sandbox_id, process))
        async with contextlib.aclosing(_follow(host, sandbox_id, params)) as items:
            began = False
            async for item in items:
                if not began and isinstance(item, ProcessInfo) and item.pty:
                    stack.enter_context(activity.watching(sandbox_id))
                if owner and began and isinstance(item, ProcessInfo):
                    _note_end(host, sandbox_id, item)
                began = True
                yield item


async def _read(sandbox_id: str, stream: Stream) -> Output:
    stream.widen()
    began, printed = False, None
    while first := await stream.receive(wire.RECORD.size):
        kind, offset, length = wire.RECORD.unpack(
            first + await stream.receive_exactly(wire.RECORD.size - len(first))
        )
        if (
            kind not in (wire.INFO, wire.STDOUT, wire.STDERR, DIGEST)
            or length > MAX_PAYLOAD
            or began == (kind == wire.INFO)
        ):
            raise _protocol_error(sandbox_id)
        began = True
        data = await stream.receive_exactly(length)
        if kind == DIGEST:
            printed = data.decode("latin-1")
        else:
            yield _info(sandbox_id, data) if kind == wire.INFO else Chunk(kind, offset, data, printed)
            printed = None
    yield _info(sandbox_id, await stream.result())


async def get(host: Host, sandbox_id: str, process: str) -> ProcessInfo:
    with host.slots.pinned(sandbox_id) as slot:
        channel, observer = await journaled.caught_up(host, sandbox_id), journaled.JournalObserver(host, slot)
        info = _info(sandbox_id, await channel.call("process.get", {"process": process}))
        if info.state == "exited":
            await observer.ended(info.id, info.pid, info.exit_code, info.printed)
    return info


async def listed(host: Host, sandbox_id: str) -> list[ProcessInfo]:
    found: list[ProcessInfo] = []
    with (await calls.channel(host, sandbox_id)).open("process.list") as stream:
        while len(found) < _MAX_LISTED and (reply := await stream.receive_message(limit=1 << 19)):
            found.append(_info(sandbox_id, reply))
    return found


async def write(
    host: Host, sandbox_id: str, process: str, data: bytes, *, close: bool = False, key: str | None = None
) -> None:
    if len(data) > MAX_WRITE:
        raise LimitError("one write takes at most 1 MiB; send it in pieces", code="input_too_large")
    # Always with a key, by which the guest agent knows a write that a replay repeats.
    params = {"process": process, "bytes": len(data), "close": close, "key": key or new_id("w")}
    await journaled.mutate(host, sandbox_id, "process.write", params, journaled.once(data), why="input")
    activity = host.use(CommandActivity)
    activity.stamp(activity.input_at, sandbox_id)


async def send_signal(host: Host, sandbox_id: str, process: str, number: int) -> ProcessInfo:
    params = {"process": process, "signal": number}
    return _info(sandbox_id, await journaled.mutate(host, sandbox_id, "process.signal", params))


async def resize(host: Host, sandbox_id: str, process: str, rows: int, cols: int) -> None:
    await journaled.mutate(
        host, sandbox_id, "process.resize", {"process": process, "rows": rows, "cols": cols}
    )
