"""Running code in a stateful interpreter, and managing its contexts."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import Response
from pydantic import Field

from torpor.errors import TorporError
from torpor.features.processes import code
from torpor.features.processes.code import Cell, ContextInfo, Event, Language
from torpor.features.processes.commands import Text
from torpor.records.spec import Name
from torpor.routes.access import Run
from torpor.routes.common import Body, Cursor, Streamed, make_router

router = make_router("code")

_LINES = "application/x-ndjson"
_EVENTS: dict[int | str, dict[str, Any]] = {
    200: {
        "content": {_LINES: {"schema": {"type": "string"}}},
        "description": "One JSON object a line, by `type`: `accepted`; then `stdout`, `stderr`, `result` and "
        "`error`, which `offset` counts, and `gap`; last `end`, or `failure` if the call itself fails.",
    }
}


class Submission(Cell):
    create: bool = Field(default=False, description="Make the context if it does not exist.")


class NewContext(Body):
    name: Name | None = None
    cwd: Text | None = Field(default=None, max_length=4096)
    language: Language | None = Field(
        default=None, description="`python` (the default), `javascript` or `bash`."
    )


async def _lines(events: AsyncGenerator[Event, None]) -> AsyncGenerator[bytes, None]:
    began = False
    try:
        async with contextlib.aclosing(events):
            async for event in events:
                yield json.dumps(event.model_dump(by_alias=True, exclude_none=True)).encode() + b"\n"
                began = True
    except TorporError as error:
        if not began:
            raise
        yield json.dumps({"type": "failure", "error": error.to_json()}).encode() + b"\n"


@router.post("/sandboxes/{sandbox}/code", response_class=Response, responses=_EVENTS)
async def run_code(
    call: Run, sandbox: str, body: Submission, offset: Cursor = 0, generation: str | None = None
) -> Response:
    """Run a cell. After a broken connection, repeat the call with its key, `offset` and `generation`."""
    found = await call.sandbox(sandbox)
    events = code.run(
        call.host, found, body, call.key, create=body.create, offset=offset, generation=generation
    )
    return Streamed(_lines(events), _LINES)


@router.post("/sandboxes/{sandbox}/contexts")
async def create_context(call: Run, sandbox: str, body: NewContext) -> ContextInfo:
    """Make a separate interpreter, with variables of its own."""
    found = await call.sandbox(sandbox)
    return await call.once(
        ContextInfo,
        lambda _: code.create_context(call.host, found.id, body.name, body.cwd, body.language, call.key),
    )


@router.get("/sandboxes/{sandbox}/contexts")
async def list_contexts(call: Run, sandbox: str) -> list[ContextInfo]:
    """List the sandbox's interpreters."""
    return await code.contexts(call.host, (await call.sandbox(sandbox)).id)


@router.post("/sandboxes/{sandbox}/contexts/{context}/interrupt")
async def interrupt_context(call: Run, sandbox: str, context: str) -> ContextInfo:
    """Interrupt the cell that is running in a context."""
    found = await call.sandbox(sandbox)
    return await call.once(ContextInfo, lambda _: code.interrupt(call.host, found.id, context))


@router.post("/sandboxes/{sandbox}/contexts/{context}/restart")
async def restart_context(call: Run, sandbox: str, context: str) -> ContextInfo:
    """Restart a context's interpreter, which loses its variables."""
    found = await call.sandbox(sandbox)
    return await call.once(ContextInfo, lambda _: code.restart(call.host, found.id, context))


@router.delete("/sandboxes/{sandbox}/contexts/{context}")
async def delete_context(call: Run, sandbox: str, context: str) -> ContextInfo:
    """End an interpreter and remove its context."""
    found = await call.sandbox(sandbox)
    return await call.once(ContextInfo, lambda _: code.delete_context(call.host, found.id, context))
