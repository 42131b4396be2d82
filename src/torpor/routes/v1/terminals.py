"""A process's terminal over a WebSocket, where a keystroke costs one frame each way.

Binary messages are bytes: typed ones from the client, printed ones from the server. Text messages are
JSON with a `type`. The client sends `resize` (rows, cols) and `close` (the end of input). The server sends
`attached` (process), `offset` (offset: of the bytes that follow, whenever that is not the expected one),
`refused` (error: for one message, as while the sandbox is paused), and last `exited` (process) or `error`.
"""

from __future__ import annotations

import asyncio
import contextlib
from typing import Annotated, Literal

from fastapi import Query, WebSocket, WebSocketDisconnect
from pydantic import Field, TypeAdapter, ValidationError

from torpor.core.host import Host
from torpor.errors import InvalidError, TorporError
from torpor.features.processes import commands
from torpor.features.processes.commands import Chunk, Output, ProcessInfo
from torpor.routes.access import Run
from torpor.routes.common import Body, accept, make_router
from torpor.routes.v1.processes import Size

router = make_router("processes")

SCROLLBACK = 256 << 10
MAX_CONTROL = 1024


class Resize(Size):
    type: Literal["resize"]


class Close(Body):
    type: Literal["close"]


_CONTROL: TypeAdapter[Resize | Close] = TypeAdapter(Annotated[Resize | Close, Field(discriminator="type")])


@router.websocket("/sandboxes/{sandbox}/processes/{process}/terminal")
async def attach_terminal(
    call: Run,
    socket: WebSocket,
    sandbox: str,
    process: str,
    offset: Annotated[int, Query(ge=-(1 << 62), le=1 << 62)] = -SCROLLBACK,
    owner: bool = False,
    generation: str | None = None,
) -> None:
    # A browser cannot read why a handshake was refused, so errors come as messages.
    await accept(socket)
    with contextlib.suppress(WebSocketDisconnect):
        try:
            host, found = call.host, await call.sandbox(sandbox)
            output = commands.output(
                host, found.id, process, offset=offset, owner=owner, generation=generation
            )
            attached = asyncio.get_running_loop().create_future()
            if generation is not None:  # typing must wake a sandbox that this viewer only waits for
                attached.set_result(process)
            showing = asyncio.ensure_future(_show(socket, output, attached))
            typing = asyncio.ensure_future(_type(socket, host, found.id, attached))
            try:
                done, _ = await asyncio.wait([showing, typing], return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                showing.cancel()
                typing.cancel()
                await asyncio.gather(showing, typing, return_exceptions=True)
        except TorporError as error:
            await socket.send_json({"type": "error", "error": error.to_json()})
        await socket.close()


async def _show(socket: WebSocket, output: Output, attached: asyncio.Future[str]) -> None:
    kind, expected = "attached", None
    async with contextlib.aclosing(output):
        async for item in output:
            if isinstance(item, ProcessInfo):
                await socket.send_json({"type": kind, "process": item.model_dump()})
                if not attached.done():
                    attached.set_result(item.id)  # a name may pass to another process
                kind = "exited"
            elif isinstance(item, Chunk):
                if item.offset != expected:
                    await socket.send_json({"type": "offset", "offset": item.offset})
                await socket.send_bytes(item.data)
                expected = item.offset + len(item.data)


async def _type(socket: WebSocket, host: Host, sandbox_id: str, attached: asyncio.Future[str]) -> None:
    process = await attached
    while (message := await socket.receive())["type"] == "websocket.receive":
        try:
            if message.get("bytes") is not None:
                await commands.write(host, sandbox_id, process, message["bytes"])
            elif isinstance(control := _control(message["text"]), Resize):
                await commands.resize(host, sandbox_id, process, control.rows, control.cols)
            else:
                await commands.write(host, sandbox_id, process, b"", close=True)
        except TorporError as error:
            await socket.send_json({"type": "refused", "error": error.to_json()})
    raise WebSocketDisconnect


def _control(text: str) -> Resize | Close:
    if len(text) <= MAX_CONTROL:
        with contextlib.suppress(ValidationError):
            return _CONTROL.validate_json(text)
    raise InvalidError("a text message must be `resize` or `close`; send keys as binary")
