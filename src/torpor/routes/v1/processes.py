"""Running commands, and reading and feeding processes."""

from __future__ import annotations

import base64
import binascii
import contextlib
import json
from collections.abc import AsyncGenerator
from types import NoneType
from typing import Annotated, Any

from fastapi import Query, Request, Response
from pydantic import BaseModel, Field

from torpor import wire
from torpor.bounds import AtMost
from torpor.errors import InvalidError, TorporError
from torpor.features.processes import commands
from torpor.features.processes.commands import Chunk, Command, Output, ProcessInfo
from torpor.routes.access import Run
from torpor.routes.common import Body, Streamed, make_router, read_body, while_connected
from torpor.routes.streaming import BYTES

router = make_router("processes")

MAX_JSON_OUTPUT = 4 << 20
_RECORDS: dict[int | str, dict[str, Any]] = {
    200: {
        "content": BYTES,
        "description": "Records of `kind (1) | offset (8) | length (4) | payload`, little-endian. "
        "Kinds: 0 the process as JSON, 1 stdout, 2 stderr, 3 the process at the end, 4 an error.",
    }
}


class Start(Command):
    stdin_base64: Annotated[
        str, AtMost(2 * commands.MAX_WRITE, "input_too_large", "write it to the process")
    ] = ""

    def split(self) -> tuple[Command, bytes]:
        try:
            stdin = base64.b64decode(self.stdin_base64, validate=True)
        except (binascii.Error, ValueError):
            raise InvalidError("stdin_base64 is not base64") from None
        return Command.model_construct(**self.model_dump(exclude={"stdin_base64"})), stdin


class ExecResult(BaseModel):
    process: ProcessInfo
    exit_code: int | None
    stdout: str
    stderr: str
    timed_out: bool
    truncated: bool


class Signal(Body):
    signal: int = Field(default=9, ge=1, le=64)


class Size(Body):
    rows: int = Field(ge=1, le=10000)
    cols: int = Field(ge=1, le=10000)


def _record(kind: int, payload: bytes, offset: int = 0) -> bytes:
    return wire.RECORD.pack(kind, offset, len(payload)) + payload


async def _records(output: Output) -> AsyncGenerator[bytes, None]:
    began = False
    try:
        async with contextlib.aclosing(output):
            async for item in output:
                if isinstance(item, Chunk):
                    yield _record(item.kind, item.data, item.offset)
                else:
                    yield _record(wire.END if began else wire.INFO, item.model_dump_json().encode())
                began = True
    except TorporError as error:
        if not began:
            raise
        yield _record(wire.ERROR, json.dumps(error.to_json()).encode())


@router.post("/sandboxes/{sandbox}/exec", response_model=ExecResult)
async def exec_command(call: Run, sandbox: str, body: Start, request: Request) -> ExecResult | Response:
    """Run a command to its end. The reply has the last 4 MiB of each stream, as text."""
    output = commands.run(call.host, await call.sandbox(sandbox), *body.split(), call.key)

    async def collect() -> ExecResult:
        kept = {wire.STDOUT: bytearray(), wire.STDERR: bytearray()}
        async with contextlib.aclosing(output):
            async for item in output:
                if isinstance(item, Chunk):
                    kept[item.kind] += item.data
                    del kept[item.kind][:-MAX_JSON_OUTPUT]
                else:
                    info = item
        stdout, stderr = (data.decode(errors="replace") for data in kept.values())
        total = sum(map(len, kept.values()))
        ending = info.model_dump(include={"exit_code", "timed_out"})
        return ExecResult(
            process=info, stdout=stdout, stderr=stderr, truncated=total < info.output_end, **ending
        )

    return await while_connected(request.receive, collect()) or Response()


@router.post("/sandboxes/{sandbox}/exec/stream", response_class=Response, responses=_RECORDS)
async def exec_streaming(call: Run, sandbox: str, body: Start) -> Response:
    """Run a command, and stream its output as binary records."""
    return Streamed(_records(commands.run(call.host, await call.sandbox(sandbox), *body.split(), call.key)))


@router.post("/sandboxes/{sandbox}/processes")
async def spawn_process(call: Run, sandbox: str, body: Start) -> ProcessInfo:
    """Start a command in the background, and return at once."""
    return await commands.spawn(call.host, await call.sandbox(sandbox), *body.split(), call.key)


@router.get("/sandboxes/{sandbox}/processes")
async def list_processes(call: Run, sandbox: str) -> list[ProcessInfo]:
    """List the processes that were started through Torpor."""
    return await commands.listed(call.host, (await call.sandbox(sandbox)).id)


@router.get("/sandboxes/{sandbox}/processes/{process}")
async def get_process(call: Run, sandbox: str, process: str) -> ProcessInfo:
    """Describe a process, by id or name."""
    return await commands.get(call.host, (await call.sandbox(sandbox)).id, process)


@router.get("/sandboxes/{sandbox}/processes/{process}/output", response_class=Response, responses=_RECORDS)
async def read_output(
    call: Run,
    sandbox: str,
    process: str,
    offset: Annotated[int, Query(ge=-(1 << 62), le=1 << 62, description="Negative counts from the end.")] = 0,
    follow: bool = True,
    owner: Annotated[bool, Query(description="Hold the process back as a pipe would.")] = False,
    generation: Annotated[str | None, Query(description="To go on after a broken connection.")] = None,
    keep_awake: Annotated[
        bool | None, Query(description="Put off idle sleep while this is open. By default an owner does.")
    ] = None,
) -> Response:
    """Stream a process's output from `offset`."""
    found = await call.sandbox(sandbox)
    output = commands.output(
        call.host,
        found.id,
        process,
        offset=offset,
        follow=follow,
        owner=owner,
        generation=generation,
        keep_awake=keep_awake,
    )
    return Streamed(_records(output))


@router.post(
    "/sandboxes/{sandbox}/processes/{process}/stdin",
    status_code=204,
    openapi_extra={"requestBody": {"content": BYTES}},
)
async def write_input(call: Run, sandbox: str, process: str, request: Request, close: bool = False) -> None:
    """Write the request's body to a process's standard input. With `close`, the input then ends."""
    found, data = await call.sandbox(sandbox), await read_body(request, commands.MAX_WRITE)
    await while_connected(
        request.receive, commands.write(call.host, found.id, process, data, close=close, key=call.key)
    )


@router.post("/sandboxes/{sandbox}/processes/{process}/signal")
async def signal_process(call: Run, sandbox: str, process: str, body: Signal) -> ProcessInfo:
    """Send a process a signal. SIGKILL reaches all its descendants."""
    found = await call.sandbox(sandbox)
    return await call.once(
        ProcessInfo, lambda _: commands.send_signal(call.host, found.id, process, body.signal)
    )


@router.post("/sandboxes/{sandbox}/processes/{process}/resize", status_code=204)
async def resize_terminal(call: Run, sandbox: str, process: str, body: Size) -> None:
    """Set the size of a process's terminal."""
    found = await call.sandbox(sandbox)
    await call.once(NoneType, lambda _: commands.resize(call.host, found.id, process, body.rows, body.cols))
