"""Listing, exporting and following events."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncGenerator
from typing import Annotated, Any

from fastapi import Depends, Query, Response

from torpor.records.events import EventRecord, Filter
from torpor.routes.access import Call, Read
from torpor.routes.common import Cursor, PageSize, Streamed, make_router
from torpor.routes.redaction import events_for
from torpor.routes.v1.usage import Moment

router = make_router("events")

JSON_LINES = "application/x-ndjson"
_LINES: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {JSON_LINES: {}}}}}


async def _filter(
    kind: Annotated[list[str] | None, Query(max_length=64, description="Can be repeated.")] = None,
    since: Moment = None,
    until: Moment = None,
    before: Annotated[int | None, Query(ge=0, le=1 << 62, description="Only what precedes this one.")] = None,
) -> Filter:
    return Filter(tuple(each.replace("\0", "") for each in kind or ()), since, until, before)


Only = Annotated[Filter, Depends(_filter)]


@router.get("/events", response_model=list[EventRecord])
async def list_events(
    call: Read,
    only: Only,
    sandbox: str | None = None,
    after: Cursor = 0,
    limit: PageSize = 1000,
    last: Annotated[bool, Query(description="The last `limit` events, not the first.")] = False,
) -> Response:
    """List the project's events, or one sandbox's, oldest first."""
    sandbox_id = None if sandbox is None else (await call.sandbox(sandbox)).id
    found = await call.host.events.page(call.project_id, sandbox_id, after, limit, only, last=last)
    return Response(
        json.dumps([vars(event) for event in await events_for(call, found)]), media_type="application/json"
    )


@router.get("/events/export", **_LINES)
async def export_events(call: Read, only: Only, sandbox: str | None = None, after: Cursor = 0) -> Response:
    """Stream every event so far, as JSON lines."""
    return await _lines(call, sandbox, after, only, follow=False)


@router.get("/events/follow", **_LINES)
async def follow_events(call: Read, only: Only, sandbox: str | None = None, after: Cursor = 0) -> Response:
    """Stream events as they happen, as JSON lines. A sandbox's stream ends when it is terminated."""
    return await _lines(call, sandbox, after, only, follow=True)


async def _lines(call: Call, sandbox: str | None, after: int, only: Filter, *, follow: bool) -> Response:
    sandbox_id = None if sandbox is None else (await call.sandbox(sandbox)).id
    pages = call.host.events.pages(call.project_id, sandbox_id, after, only, follow=follow)

    async def lines() -> AsyncGenerator[bytes, None]:
        yield b""
        async with contextlib.aclosing(pages):
            async for page in pages:
                shown = await events_for(call, page)
                yield "".join(f"{json.dumps(vars(event))}\n" for event in shown).encode()

    return Streamed(lines(), JSON_LINES)
