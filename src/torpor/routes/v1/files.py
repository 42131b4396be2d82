"""A sandbox's files, and how they differ from a checkpoint's."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Annotated, Any
from urllib.parse import unquote

from blake3 import blake3
from fastapi import Depends, Query, Request, Response
from pydantic import BaseModel, Field

from torpor.errors import ConflictError
from torpor.features.files import diff, guest_files
from torpor.features.files.guest_files import Entry, PathText
from torpor.features.processes.commands import Text
from torpor.routes.access import Call, Run
from torpor.routes.common import Body, Streamed, make_router
from torpor.routes.streaming import BYTES, LINES, json_lines, streamed_body

router = make_router("files")

_FILES = "/sandboxes/{sandbox}/files"
_TAR = "application/x-tar"
_TAKES_BYTES = {"requestBody": {"content": BYTES}}
_GIVES_BYTES: dict[int | str, dict[str, Any]] = {
    200: {
        "content": BYTES,
        "description": "The header `Torpor-File` has the size, mode and mtime_ns as JSON.",
    }
}

User = Annotated[Text | None, Query(description="Owns what is made. Relative paths start in its folder.")]
Count = Annotated[int, Query(ge=0, le=1 << 61)]


async def _path(
    path: str = ".",
    quoted: Annotated[
        bool, Query(description="The path is percent-encoded twice, as it is not UTF-8.")
    ] = False,
) -> str:
    return unquote(path, errors="surrogateescape") if quoted else path


Path = Annotated[str, Depends(_path)]


class NewFolder(Body):
    path: PathText
    mode: int | None = Field(default=None, ge=0, le=0o7777)
    exist_ok: bool = True
    user: Text | None = None


class Move(Body):
    source: PathText
    target: PathText
    user: Text | None = None


def _dumped(entry: BaseModel | None) -> str:
    return json.dumps(entry and entry.model_dump())


def _reply(text: str) -> Response:
    return Response(text, media_type="application/json")


async def _once(call: Call, work: Callable[[], Awaitable[Entry | None]]) -> Response:
    async def dumped(_: object) -> str:
        return _dumped(await work())

    return _reply(await call.once(str, dumped))


async def _once_streamed(
    call: Call, request: Request, work: Callable[[AsyncIterator[bytes]], Awaitable[Entry]]
) -> Response:
    """Like `Call.once`, for a body that is too large to hold. Its digest is stored with the answer."""
    if call.key is None:
        return _reply(_dumped(await work(streamed_body(request))))
    digest = blake3()

    async def hashed() -> AsyncIterator[bytes]:
        async for data in streamed_body(request):
            digest.update(data)
            yield data

    async def first_time(_: object) -> list[str]:
        return [_dumped(await work(body)), digest.hexdigest()]

    body, target = hashed(), f"{request.url.path}?{request.url.query}"
    fingerprint = blake3(target.encode()).hexdigest()
    answer, sent = await call.host.receipts.once(
        call.project_id, call.key, fingerprint, list[str], first_time
    )
    async for _ in body:
        pass
    if sent != digest.hexdigest():
        message = "this idempotency key was used for other contents; use a new key"
        raise ConflictError(message, code="idempotency_key_reused")
    return _reply(answer)


def _contents(items: AsyncGenerator[Entry | bytes, None], media_type: str) -> Response:
    async def pieces() -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(items):
            async for item in items:
                if isinstance(item, Entry):
                    reply.headers["torpor-file"] = item.model_dump_json(include={"size", "mode", "mtime_ns"})
                else:
                    yield item

    reply = Streamed(pieces(), media_type, {"x-content-type-options": "nosniff"})
    return reply


@router.get(_FILES, response_class=Response, responses=_GIVES_BYTES)
async def read_file(
    call: Run, sandbox: str, path: Path, offset: Count = 0, length: Count | None = None, user: User = None
) -> Response:
    """Read a file's bytes, or `length` of them from `offset`."""
    found = await call.sandbox(sandbox)
    items = guest_files.read(call.host, found.id, path, offset=offset, length=length, user=user)
    return _contents(items, "application/octet-stream")


@router.put(_FILES, response_model=Entry, openapi_extra=_TAKES_BYTES)
async def write_file(
    call: Run,
    sandbox: str,
    path: Path,
    request: Request,
    mode: Annotated[int | None, Query(ge=0, le=0o7777, description="In decimal.")] = None,
    mtime_ns: Annotated[int | None, Query(ge=-(1 << 62), le=1 << 62)] = None,
    user: User = None,
) -> Response:
    """Write a file from the request's body. It is replaced only once the whole body has come."""
    found = await call.sandbox(sandbox)
    return await _once_streamed(
        call,
        request,
        lambda body: guest_files.write(call.host, found, path, body, mode=mode, mtime_ns=mtime_ns, user=user),
    )


@router.delete(_FILES, status_code=204)
async def remove_file(
    call: Run, sandbox: str, path: Path, recursive: bool = True, missing_ok: bool = False, user: User = None
) -> None:
    """Remove a file, a link or a folder."""
    found = await call.sandbox(sandbox)
    await _once(
        call,
        lambda: guest_files.remove(
            call.host, found, path, recursive=recursive, missing_ok=missing_ok, user=user
        ),
    )


@router.get(f"{_FILES}/stat", response_model=Entry)
async def stat_file(call: Run, sandbox: str, path: Path, user: User = None) -> Response:
    """Describe a path. A symbolic link is described, not followed."""
    return _reply(
        _dumped(await guest_files.stat(call.host, (await call.sandbox(sandbox)).id, path, user=user))
    )


@router.get(f"{_FILES}/list", response_class=Response, responses=LINES)
async def list_files(
    call: Run,
    sandbox: str,
    path: Path,
    depth: Annotated[int, Query(ge=1, le=guest_files.MAX_DEPTH)] = 1,
    user: User = None,
) -> Response:
    """List a folder as JSON lines, one for each entry, sorted by path."""
    return json_lines(
        guest_files.listed(call.host, (await call.sandbox(sandbox)).id, path, depth=depth, user=user)
    )


@router.get(f"{_FILES}/tar", response_class=Response, responses={200: {"content": {_TAR: {}}}})
async def download_folder(call: Run, sandbox: str, path: Path, user: User = None) -> Response:
    """Download a folder as a tar. The guest writes it, so unpack it as you would a stranger's."""
    found = await call.sandbox(sandbox)
    return _contents(guest_files.pack(call.host, found.id, path, user=user), _TAR)


@router.put(f"{_FILES}/tar", response_model=Entry, openapi_extra=_TAKES_BYTES)
async def upload_folder(
    call: Run,
    sandbox: str,
    path: Path,
    request: Request,
    user: User = None,
    keep_owners: Annotated[bool, Query(description="Give each file the ids that the tar names.")] = False,
) -> Response:
    """Upload an uncompressed tar, which is merged into the folder once all of it has come."""
    found = await call.sandbox(sandbox)
    return await _once_streamed(
        call,
        request,
        lambda body: guest_files.unpack(call.host, found, path, body, user=user, keep_owners=keep_owners),
    )


@router.post(f"{_FILES}/mkdir", response_model=Entry)
async def make_folder(call: Run, sandbox: str, body: NewFolder) -> Response:
    """Make a folder, and any missing folders above it."""
    found = await call.sandbox(sandbox)
    return await _once(call, lambda: guest_files.mkdir(call.host, found, **body.model_dump()))


@router.post(f"{_FILES}/move", response_model=Entry)
async def move_file(call: Run, sandbox: str, body: Move) -> Response:
    """Move or rename a file or a folder. A file that has the new name is replaced."""
    found = await call.sandbox(sandbox)
    return await _once(call, lambda: guest_files.move(call.host, found, **body.model_dump()))


@router.get(f"{_FILES}/watch", response_class=Response, responses=LINES)
async def watch_folder(
    call: Run,
    sandbox: str,
    path: Path,
    recursive: bool = False,
    timeout: Annotated[float | None, Query(ge=0, le=1e9, description="End after this long.")] = None,
    user: User = None,
) -> Response:
    """Stream changes in a folder as JSON lines.

    The first line describes the folder, and means that the watch is in place. Events follow.
    """
    found = await call.sandbox(sandbox)

    async def events() -> AsyncGenerator[BaseModel, None]:
        watch = guest_files.watch(call.host, found.id, path, recursive=recursive, user=user)
        async with contextlib.aclosing(watch):
            yield await anext(watch)
            end = None if timeout is None else asyncio.get_running_loop().time() + timeout
            with contextlib.suppress(TimeoutError, StopAsyncIteration):
                while True:
                    async with asyncio.timeout_at(end):
                        event = await anext(watch)
                    yield event

    return json_lines(events())


@router.get("/sandboxes/{sandbox}/diff", response_class=Response, responses=LINES)
async def diff_files(
    call: Run,
    sandbox: str,
    checkpoint: str,
    to: Annotated[str | None, Query(description="A second checkpoint. By default, the present.")] = None,
    under: str = "/",
) -> Response:
    """Compare with a checkpoint: a JSON line for each path `added`, `modified` or `removed`, sorted."""
    return json_lines(diff.diff(call.host, await call.sandbox(sandbox), checkpoint, to=to, under=under))
