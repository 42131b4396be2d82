"""The Connect protocol, in the JSON form that E2B's SDKs speak.

The library for it pins a protobuf runtime that the SDKs pin too, so the two could not share an environment.
"""

from __future__ import annotations

import contextlib
import json
import struct
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from pydantic import BaseModel
from starlette.responses import JSONResponse, Response

from torpor.bounds import MAX_JSON_BYTES, check_value_count
from torpor.e2b import errors
from torpor.e2b.envd.context import RequestContext
from torpor.errors import InvalidError, LimitError
from torpor.routes.common import Streamed, read_json, while_connected

B = TypeVar("B", bound=BaseModel)
Message = dict[str, Any]
Handler = Callable[[RequestContext], Awaitable[Response]]

STREAM = "application/connect+json"
MAX_INPUT = 32 << 20  # for a message with a process's input; the others are as small as any request
_HEAD = struct.Struct(">BI")
_LAST = 2


def _frame(message: Message, flags: int = 0) -> bytes:
    data = json.dumps(message, separators=(",", ":")).encode()
    return _HEAD.pack(flags, len(data)) + data


def failure(error: Exception, content_type: str) -> Response:
    status, body = errors.for_rpc(error)
    if content_type.startswith(STREAM):
        return Response(_frame({"error": body}, _LAST), media_type=STREAM)
    return JSONResponse(body, status)


def _check_encoding(context: RequestContext) -> None:
    headers = context.request.headers
    compressed = {headers.get(name, "identity") for name in ("content-encoding", "connect-content-encoding")}
    if "json" not in headers.get("content-type", "") or compressed != {"identity"}:
        raise errors.unsupported("this encoding of a call", "send JSON, not compressed")


async def _messages(context: RequestContext, limit: int) -> AsyncGenerator[bytes, None]:
    _check_encoding(context)
    buffer = bytearray()
    async for data in context.request.stream():
        buffer += data
        while len(buffer) >= _HEAD.size:
            if (end := _HEAD.size + _HEAD.unpack_from(buffer)[1]) > limit:
                raise LimitError(f"a message is over {limit >> 20} MiB", code="body_too_large")
            if len(buffer) < end:
                break
            check_value_count(message := bytes(buffer[_HEAD.size : end]))
            yield message
            del buffer[:end]
    if buffer:
        raise InvalidError("the request ends in the middle of a message")


def unary(
    kind: type[B],
    method: Callable[[RequestContext, B], Coroutine[Any, Any, Message]],
    limit: int = MAX_JSON_BYTES,
) -> Handler:
    async def handle(context: RequestContext) -> Response:
        _check_encoding(context)
        body = kind.model_validate_json(await read_json(context.request, limit) or b"{}")
        return JSONResponse(await while_connected(context.request.receive, method(context, body)))

    return handle


def client_stream(
    kind: type[B], method: Callable[[RequestContext, AsyncGenerator[B, None]], Awaitable[None]]
) -> Handler:
    async def handle(context: RequestContext) -> Response:
        await method(
            context, (kind.model_validate_json(each) async for each in _messages(context, MAX_INPUT))
        )
        return Response(_frame({}) + _frame({}, _LAST), media_type=STREAM)

    return handle


def server_stream(
    kind: type[B], method: Callable[[RequestContext, B], AsyncGenerator[Message, None]], keepalive: Message
) -> Handler:
    async def frames(context: RequestContext, body: B) -> AsyncGenerator[bytes, None]:
        timeout, quiet = (
            context.seconds("connect-timeout-ms", 0.001),
            context.seconds("keepalive-ping-interval"),
        )
        messages, began = context.following(method(context, body), timeout=timeout, quiet=quiet), False
        try:
            async with contextlib.aclosing(messages):
                async for message in messages:
                    if began or message is not None:  # nothing may come before the start
                        began = True
                        yield _frame(keepalive if message is None else message)
        except Exception as error:
            yield _frame({"error": errors.for_rpc(error)[1]}, _LAST)
        else:
            yield _frame({}, _LAST)

    async def handle(context: RequestContext) -> Response:
        body = None
        async for message in _messages(context, MAX_JSON_BYTES):
            if body is not None:
                raise InvalidError("this call takes one message")
            body = kind.model_validate_json(message)
        if body is None:
            raise InvalidError("this call takes one message")
        return Streamed(frames(context, body), STREAM)

    return handle
