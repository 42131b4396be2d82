"""The HTTP API of E2B's code interpreter: cells and contexts."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import JSONResponse, Response

from torpor.bounds import Word
from torpor.core.host import Host
from torpor.e2b import errors, views
from torpor.e2b.bodies import Body
from torpor.e2b.envd.context import RequestContext
from torpor.errors import InvalidError, TorporError
from torpor.features.processes import code
from torpor.features.processes.code import (
    Accepted,
    Cell,
    Code,
    ContextInfo,
    Ended,
    Gap,
    Language,
    Printed,
    Raised,
    Shown,
)
from torpor.features.processes.commands import Text
from torpor.guest.interpreter import DEFAULT_CONTEXTS
from torpor.records.spec import Env
from torpor.routes.common import Streamed, read_json


class Execute(Body):
    code: Code
    context_id: Word | None = None
    language: Word | None = None
    env_vars: Env = {}


class NewContext(Body):
    language: Language | None = None
    cwd: Text | None = None


def _view(context: ContextInfo) -> dict[str, str]:
    return {"id": context.id, "language": context.language, "cwd": context.cwd}


def _line(event: code.Event) -> dict[str, Any] | None:
    match event:
        case Printed():
            return {"type": event.type, "text": event.text, "timestamp": int(event.timestamp * 1e9)}
        case Shown():
            return event.model_dump(by_alias=True, exclude_none=True, exclude={"truncated"})
        case Raised():
            return event.model_dump()
        case Ended():
            return {"type": "number_of_executions", "execution_count": event.execution_count}
        case Gap():
            return {"type": "stderr", "text": "[torpor: some output was not kept]\n", "timestamp": 0}
    return None


async def _interrupt(host: Host, sandbox_id: str, context: str) -> None:
    with contextlib.suppress(TorporError):
        await code.interrupt(host, sandbox_id, context)


async def _lines(context: RequestContext, cell: Cell) -> AsyncGenerator[bytes, None]:
    """Stream a cell's events as JSON lines. As in E2B, a client that disconnects interrupts its cell."""
    running = False
    try:
        async with contextlib.aclosing(
            context.following(code.run(context.host, context.record, cell))
        ) as events:
            async for event in events:
                running = not isinstance(event, Ended)
                if isinstance(event, Accepted):
                    yield b""  # sends the status
                elif event is not None:
                    yield json.dumps(_line(event)).encode() + b"\n"
    except TorporError as error:
        if not running:
            raise
        running = False
        lost = {"type": "error", "name": "SandboxError", "value": str(error), "traceback": ""}
        yield json.dumps(lost).encode() + b"\n"
    finally:
        if running:
            name = cell.context or DEFAULT_CONTEXTS[cell.language or "python"]
            context.host.tasks.spawn(_interrupt(context.host, context.record.id, name))


async def execute(context: RequestContext) -> Response:
    body = Execute.model_validate_json(await read_json(context.request))
    if body.context_id and body.language:
        raise InvalidError("give a context or a language, not both")
    env = views.variables(context.record) | body.env_vars
    cell = Cell(code=body.code, context=body.context_id, language=body.language or None, env=env)
    return Streamed(_lines(context, cell), "application/x-ndjson")


async def contexts(context: RequestContext) -> Response:
    host, sandbox_id = context.host, context.record.id
    match context.request.method, context.request.scope["path"].split("/")[2:]:
        case "GET", []:
            return JSONResponse([_view(each) for each in await code.contexts(host, sandbox_id)])
        case "POST", []:
            body = NewContext.model_validate_json(await read_json(context.request) or b"{}")
            return JSONResponse(
                _view(await code.create_context(host, sandbox_id, None, body.cwd, body.language))
            )
        case "DELETE", [name]:
            return JSONResponse(_view(await code.delete_context(host, sandbox_id, name)))
        case "POST", [name, "restart"]:
            return JSONResponse(_view(await code.restart(host, sandbox_id, name)))
    raise errors.unsupported("this route of the code interpreter", "see docs/e2b.md")
