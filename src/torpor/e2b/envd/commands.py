"""The service `process.Process`: commands and terminals."""

from __future__ import annotations

import base64
import contextlib
import signal
from collections.abc import AsyncGenerator
from typing import Annotated, Literal

from pydantic import Base64Bytes

from torpor import wire
from torpor.bounds import MAX_VALUES, AtMost, Word
from torpor.e2b import views
from torpor.e2b.bodies import Body
from torpor.e2b.envd import rpc
from torpor.e2b.envd.context import RequestContext, valid_unicode
from torpor.e2b.envd.rpc import Message
from torpor.errors import InvalidError, NotFoundError, WaitTimeoutError
from torpor.features.processes import commands
from torpor.features.processes.commands import Chunk, Command, ProcessInfo, Script, Text
from torpor.records.spec import Env

_KEEPALIVE: Message = {"event": {"keepalive": {}}}


class Config(Body):
    cmd: Text
    args: Annotated[list[Script], AtMost(MAX_VALUES)] = []
    envs: Env = {}
    cwd: Text = ""


class Size(Body):
    cols: int = 0
    rows: int = 0


class Pty(Body):
    size: Size = Size()


class Start(Body):
    process: Config
    pty: Pty | None = None
    tag: Word | None = None
    stdin: bool = True


class Selector(Body):
    pid: int = 0
    tag: Word | None = None


class ProcessRequest(Body):
    process: Selector


class Update(ProcessRequest):
    pty: Pty | None = None


class Input(Body):
    stdin: Annotated[Base64Bytes, AtMost(rpc.MAX_INPUT)] = b""
    pty: Annotated[Base64Bytes, AtMost(rpc.MAX_INPUT)] = b""


class Data(Body):
    input: Input = Input()


class SendInput(ProcessRequest, Data):
    pass


class StreamInput(Body):
    start: ProcessRequest | None = None
    data: Data | None = None
    keepalive: Body | None = None


class SendSignal(ProcessRequest):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL", 15, 9]


async def _running(context: RequestContext, selector: Selector) -> ProcessInfo:
    reference = (selector.tag or f"pid:{selector.pid}")[:200]
    info = await commands.get(context.host, context.record.id, reference)
    if info.state == "exited":
        raise NotFoundError(f"the process {reference} has ended", code="process_finished")
    return info


def _ending(info: ProcessInfo) -> Message:
    if info.timed_out:
        raise WaitTimeoutError("the command was killed at its timeout; pass a longer one, or 0 for none")
    if info.signal in signal.valid_signals() and info.signal:
        status = f"signal: {(signal.strsignal(info.signal) or '').lower()}"
        return {"exitCode": -1, "status": status, "error": status}
    status = f"exit status {info.exit_code}"
    return {"exitCode": info.exit_code, "exited": True, "status": status} | (
        {"error": status} if info.exit_code else {}
    )


async def _events(output: commands.Output) -> AsyncGenerator[Message, None]:
    first = None
    async with contextlib.aclosing(output):
        async for item in output:
            if isinstance(item, Chunk):
                name = "pty" if first and first.pty else "stderr" if item.kind == wire.STDERR else "stdout"
                yield {"event": {"data": {name: base64.b64encode(item.data).decode()}}}
            elif first is None:
                yield {"event": {"start": {"pid": (first := item).pid}}}
            else:
                yield {"event": {"end": _ending(item)}}


async def start(context: RequestContext, body: Start) -> AsyncGenerator[Message, None]:
    """Start a process and stream its events. The call's deadline kills it, even after the client has gone."""
    config, size = body.process, (body.pty or Pty()).size
    command = Command(
        command=[config.cmd, *config.args],
        cwd=context.path(config.cwd) if config.cwd else views.working_folder(context.record),
        env=views.variables(context.record) | config.envs,
        user=context.user,
        timeout=context.seconds("connect-timeout-ms", 0.001),
        name=body.tag,
        pty=body.pty is not None,
        rows=size.rows or 24,
        cols=size.cols or 80,
        keep_stdin=body.stdin or body.pty is not None,
    )
    async with contextlib.aclosing(_events(commands.run(context.host, context.record, command))) as events:
        async for event in events:
            yield event


async def connect(context: RequestContext, body: ProcessRequest) -> AsyncGenerator[Message, None]:
    """Stream a running process's events. As in E2B, its earlier output is not sent."""
    info = await _running(context, body.process)
    output = commands.output(context.host, context.record.id, info.id, offset=info.output_end)
    async with contextlib.aclosing(_events(output)) as events:
        async for event in events:
            yield event


async def list_running(context: RequestContext, body: Body) -> Message:
    added = views.variables(context.record)

    def view(info: ProcessInfo) -> Message:
        argv = ["/bin/bash", "-c", info.command] if isinstance(info.command, str) else info.command
        program, *args = map(valid_unicode, argv or ["/bin/bash"])
        envs = {
            valid_unicode(name): valid_unicode(value) for name, value in info.env.items() if name not in added
        }
        config = {"cmd": program, "args": args, "envs": envs, "cwd": valid_unicode(info.cwd)}
        return {"pid": info.pid, "config": config} | ({"tag": info.name} if info.name else {})

    found = await commands.listed(context.host, context.record.id)
    return {"processes": [view(info) for info in found if info.state == "running"]}


async def _write(context: RequestContext, info: ProcessInfo, given: Input) -> None:
    if given.stdin if info.pty else given.pty:
        raise InvalidError(
            f"process {info.pid} has {'a' if info.pty else 'no'} terminal; send the other input"
        )
    data = given.stdin or given.pty
    for offset in range(0, len(data), commands.MAX_WRITE):
        await commands.write(
            context.host, context.record.id, info.id, data[offset : offset + commands.MAX_WRITE]
        )


async def send_input(context: RequestContext, body: SendInput) -> Message:
    await _write(context, await _running(context, body.process), body.input)
    return {}


async def stream_input(context: RequestContext, messages: AsyncGenerator[StreamInput, None]) -> None:
    info = None
    async for message in messages:
        if message.start is not None:
            info = await _running(context, message.start.process)
        elif message.data is not None:
            if info is None:
                raise InvalidError("the first message must name the process")
            await _write(context, info, message.data.input)


async def close_stdin(context: RequestContext, body: ProcessRequest) -> Message:
    info = await _running(context, body.process)
    await commands.write(context.host, context.record.id, info.id, b"", close=True)
    return {}


async def send_signal(context: RequestContext, body: SendSignal) -> Message:
    number = signal.SIGKILL if body.signal in ("SIGNAL_SIGKILL", 9) else signal.SIGTERM
    await commands.send_signal(
        context.host, context.record.id, (await _running(context, body.process)).id, number
    )
    return {}


async def update(context: RequestContext, body: Update) -> Message:
    info = await _running(context, body.process)
    if body.pty is not None:
        size = Command(rows=body.pty.size.rows, cols=body.pty.size.cols)
        await commands.resize(context.host, context.record.id, info.id, size.rows, size.cols)
    return {}


METHODS = {
    "Start": rpc.server_stream(Start, start, _KEEPALIVE),
    "Connect": rpc.server_stream(ProcessRequest, connect, _KEEPALIVE),
    "List": rpc.unary(Body, list_running),
    "SendInput": rpc.unary(SendInput, send_input, rpc.MAX_INPUT),
    "StreamInput": rpc.client_stream(StreamInput, stream_input),
    "CloseStdin": rpc.unary(ProcessRequest, close_stdin),
    "SendSignal": rpc.unary(SendSignal, send_signal),
    "Update": rpc.unary(Update, update),
}
