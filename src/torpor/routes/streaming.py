"""Streamed request bodies, and replies as JSON lines."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from torpor.errors import TorporError, UnavailableError
from torpor.routes.common import Streamed

BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
LINES: dict[int | str, dict[str, Any]] = {
    200: {
        "content": {"application/x-ndjson": {"schema": {"type": "string"}}},
        "description": 'Lines of JSON. A failure after the first line is a last line, `{"error": ...}`.',
    }
}


async def streamed_body(request: Request) -> AsyncIterator[bytes]:
    try:
        async for data in request.stream():
            yield data
    except ClientDisconnect:
        raise UnavailableError(
            "the upload was cut off; nothing was changed", code="connection_lost"
        ) from None


def json_lines(items: AsyncGenerator[BaseModel, None]) -> Response:
    async def lines() -> AsyncGenerator[bytes, None]:
        began = False
        try:
            async with contextlib.aclosing(items):
                async for item in items:
                    began = True
                    yield json.dumps(item.model_dump()).encode() + b"\n"
        except TorporError as error:
            if not began:
                raise
            yield json.dumps({"error": error.to_json()}).encode() + b"\n"

    return Streamed(lines(), "application/x-ndjson")
