"""One ASGI call over the link between hosts: a request, a stream or a WebSocket alike.

Each message is a frame. The host that answers ends with `done`, and the caller replies with its own, after
which the connection is free for the next call.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from torpor.features.fleet.link import Head, PeerConnection
from torpor.network import pipes

_PLAIN = (
    "type",
    "asgi",
    "http_version",
    "method",
    "scheme",
    "path",
    "root_path",
    "client",
    "server",
    "subprotocols",
)
_BINARY = ("raw_path", "query_string")
_DONE = "done"
_WAITING_MESSAGES = 4

log = logging.getLogger(__name__)


def _pack(message: Message) -> tuple[Head, bytes]:
    head, body = dict(message), b""
    if head.get("headers") is not None:
        head["headers"] = [
            [name.decode("latin-1"), value.decode("latin-1")] for name, value in head["headers"]
        ]
    for field in ("body", "bytes"):
        if head.get(field) is not None:
            head["carries"], body = field, bytes(head.pop(field))
    return head, body


def _unpack(head: Head, body: bytes) -> Message:
    if head.get("headers") is not None:
        head["headers"] = [
            (name.encode("latin-1"), value.encode("latin-1")) for name, value in head["headers"]
        ]
    if field := head.pop("carries", None):
        head[field] = body
    return head


async def call(wire: PeerConnection, about: Head, scope: Scope, receive: Receive, send: Send) -> None:
    async def pass_on() -> None:
        with contextlib.suppress(OSError):  # the other direction reports it
            while not (message := await receive())["type"].endswith(".disconnect"):
                await wire.send(*_pack(message))
            await wire.send(*_pack(message))

    fields: dict[str, Any] = {name: scope[name] for name in _PLAIN if name in scope}
    fields |= {name: scope[name].decode("latin-1") for name in _BINARY if scope.get(name) is not None}
    fields |= {"extensions": scope.get("extensions") or {}}
    wire.write({"type": "call", "scope": _pack(fields | {"headers": scope["headers"]})[0], **about})
    passing = asyncio.create_task(pass_on())
    try:
        while (frame := await wire.receive())[0]["type"] != _DONE:
            await send(_unpack(*frame))
    finally:
        await pipes.stop(passing)
    await wire.send({"type": _DONE})
    wire.reusable = True


async def answer(wire: PeerConnection, head: Head, app: ASGIApp) -> None:
    scope = dict(_unpack(head["scope"], b""))
    scope |= {name: scope[name].encode("latin-1") for name in _BINARY if name in scope}
    scope |= {name: tuple(scope[name]) for name in ("client", "server") if scope.get(name)}
    inbox: asyncio.Queue[Message] = asyncio.Queue(_WAITING_MESSAGES)
    gone: Message = {"type": f"{scope['type']}.disconnect", "code": 1006}
    over = False

    async def listen() -> None:
        with contextlib.suppress(OSError):
            while (frame := await wire.receive())[0]["type"] != _DONE:
                if not over:
                    await inbox.put(_unpack(*frame))
            wire.reusable = True
        if not over:
            await inbox.put(gone)

    async def receive() -> Message:
        if (message := await inbox.get())["type"] == gone["type"] and inbox.empty():
            inbox.put_nowait(message)  # for whoever asks next
        return message

    async def send(message: Message) -> None:
        with contextlib.suppress(OSError):  # as with a client that has gone, `receive` tells
            await wire.send(*_pack(message))

    listening = asyncio.create_task(listen())
    try:
        try:
            await asyncio.create_task(_run(app, scope, receive, send))  # for a context of its own
        finally:
            over = True
            while not inbox.empty():
                inbox.get_nowait()
        await wire.send({"type": _DONE})
        await listening
    finally:
        await pipes.stop(listening)


async def _run(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    try:
        await app(scope, receive, send)
    except Exception as error:
        log.warning("a forwarded call failed: %r", error)
