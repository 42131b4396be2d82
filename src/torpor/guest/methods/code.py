"""The calls behind `run_code`."""

from __future__ import annotations

import hashlib
import json
import os
import struct
from typing import Any

from .. import spawning, users
from ..agent import Caller, agent
from ..contexts import KEPT_BYTES, Cell, Context
from ..interpreter import DEFAULT_CONTEXTS
from ..languages import LANGUAGES
from ..streams import CallError, Stream
from .sudo import check_sudoer

MAX_CONTEXTS = 32
_REMEMBERED = 4096  # cells, so that a late retry does not run one twice
_DEFAULT_FOR = {name: language for language, name in DEFAULT_CONTEXTS.items()}
_LENGTH = struct.Struct("<I")

_contexts: dict[str, Context] = {}
_cells: dict[str, Cell] = {}
_unread: dict[str, Cell] = {}  # those that still hold events, oldest first


def _require_language(name: str, has: str, wanted: str | None) -> None:
    if wanted not in (None, has):
        message = f"context {name!r} runs {has}, not {wanted}; choose another context"
        raise CallError("wrong_language", message, "ConflictError")


def _create(name: str, language: str | None = None, cwd: str | None = None) -> Context:
    user = users.resolve(None)
    folder = spawning.folder_for(user, cwd)
    if name in _contexts:
        _require_language(name, _contexts[name].language, language)
        if cwd is not None and _contexts[name].cwd != folder:
            message = f"context {name!r} exists with another working directory; choose another name"
            raise CallError("context_name_taken", message, "ConflictError")
        return _contexts[name]
    if len(_contexts) >= MAX_CONTEXTS and name not in _DEFAULT_FOR:
        raise CallError("too_many_contexts", f"there are {MAX_CONTEXTS} contexts; delete some", "LimitError")
    _require_language(name, chosen := _DEFAULT_FOR.get(name, language or "python"), language)
    LANGUAGES[chosen].command(spawning.sandbox_path())  # refuses a language that is not installed
    try:
        with spawning.acting_as(user):
            spawning.enter(folder)
    finally:
        os.chdir("/")
    return _contexts.setdefault(name, Context(name, chosen, folder))


def _find(name: str, language: str | None = None) -> Context:
    if name not in _contexts and name not in _DEFAULT_FOR:
        raise CallError(
            "context_not_found", f"there is no context {name!r}; create it first", "NotFoundError"
        )
    context = _contexts.get(name) or _create(name, language)
    _require_language(name, context.language, language)
    return context


def _submit(cell_id: str, request: dict[str, Any], create: bool) -> Cell:
    same = {name: value for name, value in request.items() if name != "origin"}
    fingerprint = hashlib.sha256(json.dumps(same).encode()).hexdigest()
    if (cell := _cells.get(cell_id)) is not None:
        if cell.fingerprint != fingerprint:
            message = "this idempotency key was used for other code; use a new key"
            raise CallError("idempotency_key_reused", message, "ConflictError")
        return cell
    name = request.get("context") or DEFAULT_CONTEXTS[request.get("language") or "python"]
    context = (_create if create else _find)(name, request.get("language"))
    _trim()
    cell = _cells[cell_id] = _unread[cell_id] = Cell(request, fingerprint)
    agent.background(context.run(cell))
    return cell


def _trim() -> None:
    """Drop the oldest finished cells' events, so that together they keep at most `KEPT_BYTES`."""
    finished = [(key, cell) for key, cell in _unread.items() if cell.ending]
    total = sum(cell.size for _, cell in finished)
    for index, (key, cell) in enumerate(finished):
        if total <= KEPT_BYTES and len(finished) - index <= 256:
            break
        total -= cell.size
        _unread.pop(key).trim(0)
    if len(_cells) > _REMEMBERED:
        _cells.pop(next((key for key in _cells if key not in _unread), ""), None)


@agent.method("code.run")
async def run(stream: Stream) -> dict[str, Any]:
    """Run the cell that comes as a message, or join it. Sends its events from `offset` on."""
    params, generation = stream.params, str(agent.config.get("generation"))
    joined = params["id"] in _cells
    if params.get("generation") is not None and not (joined and params["generation"] == generation):
        message = "a rollback, promote or restart replaced the interpreter while the cell ran"
        raise CallError("process_lost", message, "ConflictError")
    cell = _submit(params["id"], await stream.receive_message() or {}, bool(params.get("create")))
    await stream.send_message({"type": "accepted", "generation": generation, "joined": joined})
    index = params.get("offset", 0)
    while True:
        if index < cell.first:
            await stream.send_message({"type": "gap", "offset": (index := cell.first)})
        elif events := cell.since(index):
            await stream.send(b"".join(_LENGTH.pack(len(event)) + event for event in events))
            index += len(events)
        elif cell.ending is not None:
            return cell.ending
        else:
            await cell.changed.wait()


@agent.local_method("code.run")
async def run_from_inside(params: dict[str, Any], caller: Caller) -> dict[str, Any]:
    check_sudoer(caller.descriptors[0])  # the interpreter's user can become root
    request = {name: params.get(name) for name in ("code", "context", "language")}
    cell = _submit(os.urandom(8).hex(), request, create=True)
    while cell.ending is None:
        await cell.changed.wait()
    return {"events": [json.loads(event) for event in cell.events]}


@agent.method("code.create")
async def create(stream: Stream) -> dict[str, Any]:
    params = stream.params
    return _create(params["context"], params.get("language"), params.get("cwd")).describe()


@agent.method("code.list")
async def list_all(stream: Stream) -> dict[str, Any]:
    _find(DEFAULT_CONTEXTS["python"])
    return {"contexts": [context.describe() for context in _contexts.values()]}


@agent.method("code.interrupt")
async def interrupt(stream: Stream) -> dict[str, Any]:
    context = _find(stream.params["context"])
    if context.interpreter and context.interpreter.cell:
        await context.interpreter.stop_cell()
    return context.describe()


@agent.method("code.restart")
async def restart(stream: Stream) -> dict[str, Any]:
    await (context := _find(stream.params["context"])).restart()
    return context.describe()


@agent.method("code.delete")
async def delete(stream: Stream) -> dict[str, Any]:
    context = _contexts.pop(_find(stream.params["context"]).name)
    context.removed = True
    await context.restart()
    return context.describe()
