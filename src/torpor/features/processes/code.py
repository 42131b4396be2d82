"""Runs code in the stateful interpreter.

The guest agent owns contexts and cells; its replies are validated here.
"""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from torpor.bounds import AtMost, RequestModel
from torpor.core.host import Host
from torpor.core.lifecycle import calls
from torpor.errors import InvalidError, LimitError, TorporError
from torpor.features.activity import CommandActivity
from torpor.features.processes.commands import id_for
from torpor.features.recovery import journaled
from torpor.guest.digest import Digest
from torpor.guest.frames import dump
from torpor.records.sandboxes import SandboxRecord
from torpor.records.spec import Env, Name, Seconds

T = TypeVar("T")

MAX_CODE = 1 << 20
_SPELLINGS = {
    **dict.fromkeys(("python", "python3", "py"), "python"),
    **dict.fromkeys(("javascript", "js", "node"), "javascript"),
    **dict.fromkeys(("bash", "sh", "shell"), "bash"),
}


def _check_code(code: str) -> str:
    if len(code.encode(errors="surrogatepass")) > MAX_CODE:
        raise LimitError("the code is over 1 MiB; put its data in a file", code="input_too_large")
    return code.removeprefix("\ufeff").replace("\r\n", "\n")


def _check_language(language: str) -> str:
    if language.lower() not in _SPELLINGS:
        message = f"run_code runs python, javascript and bash, not {language[:40]!r}; use exec for the rest"
        raise InvalidError(message, code="unsupported_language")
    return _SPELLINGS[language.lower()]


Language = Annotated[str, AtMost(1024), AfterValidator(_check_language)]
Code = Annotated[str, AtMost(MAX_CODE, "input_too_large", "put its data in a file")]


class Cell(RequestModel):
    code: Annotated[Code, AfterValidator(_check_code)]
    context: Name | None = None
    language: Language | None = Field(
        default=None, description="`python`, `javascript` or `bash`. By default the context's, or `python`."
    )
    env: Env = Field(default={}, description="For this cell only.")
    timeout: Seconds | None = None


class ContextInfo(BaseModel):
    id: str
    language: str
    cwd: str
    pid: int | None


class Accepted(BaseModel):
    type: Literal["accepted"]
    generation: str
    joined: bool


class Gap(BaseModel):
    """Events are no longer kept. The next one has the number `offset`."""

    type: Literal["gap"]
    offset: int


class Printed(BaseModel):
    type: Literal["stdout", "stderr"]
    text: str
    timestamp: float = Field(allow_inf_nan=False)


class Shown(BaseModel):
    """One value in all its forms. `png`, `jpeg` and `pdf` are base64."""

    model_config = ConfigDict(populate_by_name=True)

    type: Literal["result"]
    is_main_result: bool
    text: str | None = None
    html: str | None = None
    markdown: str | None = None
    latex: str | None = None
    svg: str | None = None
    png: str | None = None
    jpeg: str | None = None
    pdf: str | None = None
    javascript: str | None = None
    data: Any = Field(default=None, alias="json")
    extra: dict[str, Any] = {}
    truncated: bool = False


class Raised(BaseModel):
    type: Literal["error"]
    name: str
    value: str
    traceback: str


class Ended(BaseModel):
    type: Literal["end"] = "end"
    execution_count: int
    timed_out: bool


Event = Accepted | Gap | Printed | Shown | Raised | Ended

_EVENT: TypeAdapter[Accepted | Gap | Printed | Shown | Raised]
_EVENT = TypeAdapter(Annotated[Accepted | Gap | Printed | Shown | Raised, Field(discriminator="type")])
_ENDED, _CONTEXT, _CONTEXTS = TypeAdapter(Ended), TypeAdapter(ContextInfo), TypeAdapter(list[ContextInfo])


def _checked(sandbox_id: str, kind: TypeAdapter[T], reply: object) -> T:
    try:
        # Through UTF-8, because a Python string may hold half of a surrogate pair and a reply may not.
        text = json.dumps(reply, ensure_ascii=False).encode(errors="replace")
        return kind.validate_python(json.loads(text))
    except (ValidationError, ValueError, RecursionError) as error:
        message = "its agent sent nonsense about the interpreter"
        raise TorporError(message, code="protocol_error", sandbox_id=sandbox_id) from error


async def _require_known(host: Host, sandbox_id: str, language: str | None) -> None:
    """Refuse a language that an older guest agent would take for Python."""
    if language not in (None, "python"):
        await (await journaled.caught_up(host, sandbox_id, "run_code")).call("knows.languages")


async def run(
    host: Host,
    record: SandboxRecord,
    cell: Cell,
    key: str | None = None,
    *,
    create: bool = False,
    offset: int = 0,
    generation: str | None = None,
) -> AsyncGenerator[Event, None]:
    """Run a cell, and yield `Accepted`, its events from `offset` on, and `Ended`.

    Closing this leaves the cell running. With `create`, a context that does not exist is made. With
    `generation`, the caller is going on with the same key where a connection broke, and wakes nothing.
    """
    if generation is None:
        await _require_known(host, record.id, cell.language)
    params = {"id": id_for("c", key), "create": create, "offset": offset, "generation": generation}
    origin = None if record.source_id else record.id
    request = dump(cell.model_dump(include=set(Cell.model_fields)) | {"origin": origin})
    message, accepted = len(request).to_bytes(4, "little") + request, False
    digest = Digest() if record.spec.recover and not offset else None  # what the caller has had, if all of it
    with host.use(CommandActivity).waiting(record.id), host.slots.pinned(record.id) as slot:
        async with journaled.joinable(host, record.id, "code.run", params, message, why="run_code") as result:
            while True:  # again after a recovery, from the event that it had come to
                channel = await journaled.caught_up(host, record.id, "run_code", wake=generation is None)
                observer = journaled.JournalObserver(host, slot)
                try:
                    with channel.open(
                        "code.run", params | {"offset": offset, "generation": generation}
                    ) as stream:
                        stream.widen()
                        await stream.send(message)
                        while reply := await stream.receive_message():
                            event = _checked(record.id, _EVENT, reply)
                            if not isinstance(event, Accepted):
                                offset = event.offset if isinstance(event, Gap) else offset + 1
                                if digest is not None and not isinstance(event, Gap):
                                    digest.add_event(reply)
                                else:
                                    digest = None
                                yield event
                            elif not accepted:
                                accepted, generation = True, event.generation
                                _note(host, record, cell, event)
                                yield event
                        result.update(await stream.result())
                        ended = _checked(record.id, _ENDED, result)
                    await observer.finishing()
                    break
                except TorporError as error:
                    if not observer.interrupted(error):
                        raise
        if digest is not None and result.get("printed", str(digest)) != str(digest):
            data = {"call": "code.run", "command": _text_of(cell), "output_differs": True}
            host.events.note(record.project_id, record.id, "diverged", data)
        yield ended


def _note(host: Host, record: SandboxRecord, cell: Cell, accepted: Accepted) -> None:
    if not accepted.joined:
        data = {"code": _text_of(cell), "context": cell.context}
        host.events.note(record.project_id, record.id, "run_code", data)


def _text_of(cell: Cell) -> str:
    return cell.code[:4096].encode(errors="replace").decode()


async def _call(host: Host, sandbox_id: str, method: str, context: str, **params: object) -> ContextInfo:
    reply = await journaled.mutate(
        host, sandbox_id, method, {"context": context[:256], **params}, why="run_code"
    )
    return _checked(sandbox_id, _CONTEXT, reply)


async def create_context(
    host: Host,
    sandbox_id: str,
    name: str | None,
    cwd: str | None,
    language: str | None,
    key: str | None = None,
) -> ContextInfo:
    """Make a context, or return the one that already has the name."""
    await _require_known(host, sandbox_id, language)
    return await _call(host, sandbox_id, "code.create", name or id_for("x", key), cwd=cwd, language=language)


async def contexts(host: Host, sandbox_id: str) -> list[ContextInfo]:
    reply = await (await calls.channel(host, sandbox_id)).call("code.list")
    return _checked(sandbox_id, _CONTEXTS, reply.get("contexts"))


async def interrupt(host: Host, sandbox_id: str, context: str) -> ContextInfo:
    return await _call(host, sandbox_id, "code.interrupt", context)


async def restart(host: Host, sandbox_id: str, context: str) -> ContextInfo:
    return await _call(host, sandbox_id, "code.restart", context)


async def delete_context(host: Host, sandbox_id: str, context: str) -> ContextInfo:
    return await _call(host, sandbox_id, "code.delete", context)
