"""What the routes share: bounded bodies, the shape of an error, and streamed replies."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query, Request, Response, WebSocket
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from fastapi.security.base import SecurityBase
from pydantic import BaseModel, ConfigDict
from starlette.types import Message, Receive, Scope, Send

from torpor.bounds import MAX_JSON_BYTES, RequestModel, check_value_count
from torpor.errors import LimitError
from torpor.routes.access import authenticate

T = TypeVar("T")

MAX_KEYLESS_BYTES = 128 << 10  # what is read of a body before the caller is known

Cursor = Annotated[int, Query(ge=0, le=1 << 62, description="Only what comes after this one.")]
PageSize = Annotated[int, Query(ge=1, le=1000)]
Search = Annotated[
    str,
    Query(
        max_length=256,
        pattern=r"^[^\x00]*$",
        description="Parts of words, and `KEY=VALUE` for a sandbox's label. All must match.",
    ),
]


class Body(RequestModel):
    """The base of request bodies. A field that the server does not know is refused, never ignored."""

    model_config = ConfigDict(allow_inf_nan=False)


class Problem(BaseModel):
    kind: str
    code: str
    message: str
    retryable: bool
    sandbox_id: str | None


class ErrorReply(BaseModel):
    error: Problem


class _BoundedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, takes_key = super().get_route_handler(), _takes_key(self.dependant)

        async def bounded(request: Request) -> Response:
            # FastAPI reads and parses the body before it looks at the key.
            if takes_key and _may_be_large(request):
                await authenticate(request.app.state.host, request)
            body = await read_json(request, MAX_JSON_BYTES if takes_key else MAX_KEYLESS_BYTES)
            return await handle(Request(request.scope, _replay(body, request.receive)))

        return bounded if self.body_field else handle


def _takes_key(dependant: Dependant) -> bool:
    return isinstance(dependant.call, SecurityBase) or any(map(_takes_key, dependant.dependencies))


def _declared_size(request: Request) -> int:
    declared = request.headers.get("content-length", "")
    return int(declared) if declared.isdecimal() else 0


def _may_be_large(request: Request) -> bool:
    return "transfer-encoding" in request.headers or _declared_size(request) > MAX_KEYLESS_BYTES


def _replay(body: bytes, then: Receive) -> Receive:
    waiting: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return waiting.pop() if waiting else await then()

    return receive


async def read_body(request: Request, limit: int = MAX_JSON_BYTES) -> bytes:
    too_large = LimitError(f"the request's body is over {limit >> 10} KiB", code="body_too_large")
    if _declared_size(request) > limit:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def read_json(request: Request, limit: int = MAX_JSON_BYTES) -> bytes:
    """Read a JSON body, and refuse one that would be costly to parse."""
    check_value_count(body := await read_body(request, limit))
    return body


def make_router(tag: str) -> APIRouter:
    errors: dict[int | str, dict[str, Any]] = {status: {"model": ErrorReply} for status in ("4XX", "5XX")}
    return APIRouter(
        prefix="/v1",
        tags=[tag],
        route_class=_BoundedRoute,
        responses=errors,
        generate_unique_id_function=lambda route: route.name,
    )


def paged(found: Sequence[T], limit: int) -> tuple[Sequence[T], T | None]:
    """Cut a page from `limit + 1` rows. Also returns its last row, if another page follows."""
    return found[:limit], found[limit - 1] if len(found) > limit else None


async def accept(socket: WebSocket) -> None:
    """Accept a WebSocket. A browser offers `torpor` beside its key, and hangs up unless one is chosen."""
    await socket.accept("torpor" if "torpor" in socket.scope.get("subprotocols", ()) else None)


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] not in ("http.disconnect", "websocket.disconnect"):
        pass


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T | None:
    """Cancel work that may wait for long if its client goes away. The request's body must have been read."""
    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(_disconnected(receive))
    watching.add_done_callback(lambda _: working.cancel())
    try:
        await asyncio.wait([working])
        return None if working.cancelled() else working.result()
    finally:
        working.cancel()
        watching.cancel()


class Streamed(Response):
    """A streamed reply. The status waits for the first piece, so that an early error is an ordinary one.

    The generator is always closed. An error after the first piece cuts the connection.
    """

    def __init__(
        self,
        pieces: AsyncGenerator[bytes, None],
        media_type: str = "application/octet-stream",
        headers: dict[str, str] | None = None,
    ) -> None:
        self._pieces, self.media_type, self.status_code, self.background = pieces, media_type, 200, None
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await while_connected(receive, self._send(send))

    async def _send(self, send: Send) -> None:
        async with contextlib.aclosing(self._pieces) as pieces:
            first = await anext(pieces, b"")
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for piece in pieces:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
