"""Traffic to a port of the sandbox's own programs: HTTP and WebSockets."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import os
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side

from torpor.core.host import Host
from torpor.errors import UnavailableError
from torpor.features.listeners.feature import Listeners
from torpor.network import pipes
from torpor.network.ingress import auth
from torpor.network.ingress.upstream import GuestUpstream
from torpor.network.messages import FORWARDED, Headers, end_to_end, header, once, without
from torpor.routes.common import while_connected
from torpor.routes.streaming import streamed_body

TRAFFIC_TOKEN = "e2b-traffic-access-token"
_OURS = (TRAFFIC_TOKEN.encode(), b"e2b-sandbox-id", b"e2b-sandbox-port", b"expect", b"host")
_HANDSHAKE = (b"connection", b"upgrade", b"sec-websocket-key", b"sec-websocket-extensions")
_MAX_MESSAGE = 16 << 20


def _for_guest(scope: Scope, mask: str | None) -> Headers:
    authority = header(scope["headers"], b"host") or b"localhost"
    return [
        (b"host", mask.encode() if mask else authority),
        *without(end_to_end(scope["headers"]), *_OURS, *FORWARDED, *_HANDSHAKE),
        (b"x-forwarded-for", (scope.get("client") or ["127.0.0.1"])[0].encode()),
        (b"x-forwarded-host", authority),
        (b"x-forwarded-proto", b"https" if scope["scheme"] in ("https", "wss") else b"http"),
    ]


async def forward(
    host: Host, sandbox_id: str, number: int, mask: str | None, scope: Scope, receive: Receive, send: Send
) -> None:
    port = host.use(Listeners).ports.port(sandbox_id, number)
    headers = _for_guest(scope, mask and mask.replace("${PORT}", str(number)))
    target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(port.visit())
        stack.push_async_callback((upstream := GuestUpstream(port)).close)
        serve = _websocket if scope["type"] == "websocket" else _http
        await serve(upstream, target, headers, scope, receive, send)


async def _http(
    upstream: GuestUpstream, target: bytes, headers: Headers, scope: Scope, receive: Receive, send: Send
) -> None:
    uploaded = asyncio.Event()

    async def body() -> AsyncIterator[bytes]:
        async for data in streamed_body(Request(scope, receive)):
            yield data
        uploaded.set()

    async def after_upload() -> Message:
        await uploaded.wait()
        return await receive()

    async def exchange() -> None:
        response = await upstream.send(scope["method"].encode(), target, headers, body())
        # The server here does the framing, and adds its own date.
        kept = without(auth.confine_cookies(response.headers), b"transfer-encoding", b"date")
        await send({"type": "http.response.start", "status": response.status, "headers": kept})
        async for data in response.body:
            await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    await while_connected(after_upload, exchange())


async def _websocket(
    upstream: GuestUpstream, target: bytes, headers: Headers, scope: Scope, receive: Receive, send: Send
) -> None:
    """Relay a WebSocket. ASGI delivers whole messages, so they are framed again for the guest."""
    await receive()
    key = base64.b64encode(os.urandom(16))
    upgrade = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket"), (b"sec-websocket-key", key)]
    response = await upstream.send(b"GET", target, [*headers, *upgrade], once())
    if (guest := response.upgraded) is None:
        message = f"the port answered a WebSocket's handshake with {response.status}"
        raise UnavailableError(message, code="upstream_failed")
    chosen = header(response.headers, b"sec-websocket-protocol")
    await send({"type": "websocket.accept", "subprotocol": chosen and chosen.decode("latin-1")})
    frames, sending = Protocol(Side.CLIENT, max_size=_MAX_MESSAGE), asyncio.Lock()

    async def flush() -> None:
        async with sending:
            if data := b"".join(frames.data_to_send()):
                await guest.send(data)

    async def inward() -> None:
        while (message := await receive())["type"] == "websocket.receive" and frames.close_sent is None:
            if message.get("text") is not None:
                frames.send_text(message["text"].encode())
            else:
                frames.send_binary(message["bytes"])
            await flush()
        if frames.close_sent is None:
            frames.send_close()
            await flush()

    async def outward() -> None:
        kind, whole = Opcode.BINARY, bytearray()
        while frames.close_sent is None and (data := await guest.receive()):
            frames.receive_data(data)
            for frame in frames.events_received():
                if isinstance(frame, Frame) and frame.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                    kind = kind if frame.opcode is Opcode.CONT else frame.opcode
                    whole += frame.data
                    if frame.fin:
                        text = whole.decode(errors="replace") if kind is Opcode.TEXT else None
                        content = {"bytes": bytes(whole)} if text is None else {"text": text}
                        await send({"type": "websocket.send", **content})
                        whole.clear()
            await flush()
        closing = frames.close_rcvd
        code = 1011 if closing is None else 1000 if closing.code == 1005 else closing.code
        await send({"type": "websocket.close", "code": code, "reason": closing.reason if closing else ""})

    await pipes.first(inward(), outward())
