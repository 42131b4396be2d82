"""A TCP connection to a port in a sandbox, over a WebSocket. Unlike a listener, it opens nothing on the host.

Binary messages are the connection's bytes. Text messages are JSON with a `type`. The server begins with
`opened`, either side sends `close` after its last bytes, and the server ends with `finished` or `error`.
"""

from __future__ import annotations

import asyncio
import contextlib
from typing import Annotated

from fastapi import Path, WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from torpor.errors import InvalidError, TorporError
from torpor.features.listeners.feature import Listeners, check_not_proxy
from torpor.features.listeners.ports import Port
from torpor.network import pipes
from torpor.routes.access import Call, Run
from torpor.routes.common import accept, make_router
from torpor.routes.v1.listeners import PortNumber, check_port
from torpor.routes.v1.terminals import MAX_CONTROL, Close

router = make_router("listeners")

_PATH = "/sandboxes/{sandbox}/ports/{port}/tunnel"


async def _find(call: Call, sandbox: str, port: int) -> Port:
    found = await call.sandbox(sandbox)
    check_not_proxy(check_port(port))
    return call.host.use(Listeners).ports.port(found.id, port)


@router.get(_PATH, status_code=204)
async def check_tunnel(call: Run, sandbox: str, port: Annotated[PortNumber, Path()]) -> None:
    """Check that the caller may open a tunnel to the port, which is a WebSocket at this path.

    This wakes nothing.
    """
    await _find(call, sandbox, port)


@router.websocket(_PATH)
async def open_tunnel(call: Run, socket: WebSocket, sandbox: str, port: int) -> None:
    await accept(socket)
    client = _Client(socket)
    with contextlib.suppress(WebSocketDisconnect):
        try:
            target = await _find(call, sandbox, port)
            await pipes.first(target.relay(client, lambda: client.tell("opened")), client.read())
            await client.tell("finished")
        except TorporError as error:
            await client.tell("error", error=error.to_json())
        await socket.close()


class _Client:
    """A `Pipe` to the WebSocket's client."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._received: asyncio.Queue[bytes] = asyncio.Queue(1)
        self._ending: asyncio.Task[None] | None = None

    async def read(self) -> None:
        """Feed `receive` until the client has gone, which may be long after it has sent `close`."""
        ended = False
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            data = message.get("bytes")
            if ended or (data is None and not _is_close(message["text"])):
                raise InvalidError("send the connection's bytes as binary messages, and last `close` as text")
            if (ended := data is None) or data:
                await self._received.put(data or b"")
        raise WebSocketDisconnect

    async def receive(self) -> bytes:
        return await self._received.get()

    async def send(self, data: bytes) -> None:
        await self._socket.send_bytes(data)

    def end(self) -> None:
        self._ending = asyncio.create_task(self._socket.send_json({"type": "close"}))
        self._ending.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def tell(self, kind: str, **fields: object) -> None:
        if self._ending is not None:
            await self._ending
        await self._socket.send_json({"type": kind, **fields})


def _is_close(text: str) -> bool:
    with contextlib.suppress(ValidationError):
        return len(text) <= MAX_CONTROL and bool(Close.model_validate_json(text))
    return False
