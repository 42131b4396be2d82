"""The trail of events."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncGenerator

from fastapi import Response

from torpor.records.events import EventRecord
from torpor.routes.access import Read
from torpor.routes.common import Cursor, PageSize, Streamed, make_router

router = make_router("events")

JSON_LINES = "application/x-ndjson"


@router.get("/events")
async def list_events(
    call: Read, sandbox: str | None = None, after: Cursor = 0, limit: PageSize = 1000
) -> list[EventRecord]:
    """The project's events, or one sandbox's, oldest first."""
    sandbox_id = None if sandbox is None else (await call.sandbox(sandbox)).id
    return await call.host.events.page(call.project_id, sandbox_id, after, limit)


@router.get("/events/follow", response_class=Response, responses={200: {"content": {JSON_LINES: {}}}})
async def follow_events(call: Read, sandbox: str | None = None, after: Cursor = 0) -> Response:
    """One line of JSON for each event, as it happens. A sandbox's lines end when it is terminated."""
    sandbox_id = None if sandbox is None else (await call.sandbox(sandbox)).id

    async def lines() -> AsyncGenerator[bytes, None]:
        yield b""
        async with contextlib.aclosing(call.host.events.follow(call.project_id, sandbox_id, after)) as events:
            async for event in events:
                yield json.dumps(vars(event)).encode() + b"\n"

    return Streamed(lines(), JSON_LINES)
