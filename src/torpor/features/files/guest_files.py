"""File operations in a guest. The guest agent does the work, and its replies are validated here."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from torpor.bounds import AtMost
from torpor.channel import Stream
from torpor.core.host import Host
from torpor.core.lifecycle import calls
from torpor.errors import InvalidError, TorporError
from torpor.features.recovery import journaled
from torpor.records.sandboxes import SandboxRecord

T = TypeVar("T", bound=BaseModel)

MAX_PATH = 4095
MAX_DEPTH = 1000
_MAX_LINE = 256 << 10

Type = Literal["file", "folder", "symlink", "fifo", "socket", "device"]
PathText = Annotated[str, AtMost(MAX_PATH, "bad_path", kind=InvalidError)]  # as a request gives it


class Entry(BaseModel):
    """A name that is not UTF-8 holds lone surrogates, as in Python. Only `json.dumps` can write those."""

    name: str
    path: str
    type: Type
    size: int
    mode: int
    uid: int
    gid: int
    owner: str
    group: str
    mtime_ns: int
    link: str | None = None  # a symbolic link's text
    target: str | None = None  # where it leads in the end
    target_type: Type | None = None
    xattrs: dict[str, str] = {}


class FileEvent(BaseModel):
    type: Literal["create", "write", "chmod", "rename", "remove", "overflow"]
    name: str  # relative to the folder that is watched
    path: str
    is_folder: bool
    uploaded: bool = Field(default=False, exclude=True)  # by `write`, and not by a process


@dataclass(frozen=True)
class FileChange:
    """A call that changes files, as plain data.

    With its body, it is all that is needed to repeat the call.
    """

    method: Literal["write", "unpack", "mkdir", "move", "remove"]
    params: dict[str, Any]


def protocol_error(sandbox_id: str) -> TorporError:
    return TorporError("its agent sent nonsense about a file", code="protocol_error", sandbox_id=sandbox_id)


def _checked(kind: type[T], sandbox_id: str, reply: object) -> T:
    try:
        return kind.model_validate(reply)
    except ValidationError as error:
        raise protocol_error(sandbox_id) from error


def check_path(path: str) -> str:
    if not path or re.search("[\0\ud800-\udc7f\udd00-\udfff]", path):
        raise InvalidError(f"{path[:200]!r} is not a path: it is empty, or holds NUL", code="bad_path")
    if len(path.encode(errors="surrogateescape")) > MAX_PATH:
        raise InvalidError(f"{path[:200]!r}... is longer than {MAX_PATH} bytes", code="bad_path")
    return path


async def json_lines(sandbox_id: str, stream: Stream) -> AsyncGenerator[Any, None]:
    rest = b""
    async for data in stream:
        *lines, rest = (rest + data).split(b"\n")
        try:
            values = [json.loads(line) for line in lines]
        except (ValueError, RecursionError) as error:
            raise protocol_error(sandbox_id) from error
        if len(rest) > _MAX_LINE:
            raise protocol_error(sandbox_id)
        for value in values:
            yield value
    await stream.result()


async def _open(host: Host, sandbox_id: str, method: str, path: str, **params: Any) -> Stream:
    params["path"] = check_path(path)
    return (await calls.channel(host, sandbox_id, "files")).open(f"files.{method}", params)


async def _first(sandbox_id: str, stream: Stream) -> Entry:
    return _checked(Entry, sandbox_id, await stream.receive_message(limit=_MAX_LINE))


async def stat(host: Host, sandbox_id: str, path: str, *, user: str | None = None) -> Entry:
    """Describe a path. A symbolic link is not followed."""
    with await _open(host, sandbox_id, "stat", path, user=user) as stream:
        return _checked(Entry, sandbox_id, await stream.result())


async def listed(
    host: Host, sandbox_id: str, path: str, *, depth: int = 1, user: str | None = None
) -> AsyncGenerator[Entry, None]:
    with await _open(host, sandbox_id, "list", path, depth=depth, user=user) as stream:
        async for reply in json_lines(sandbox_id, stream):
            yield _checked(Entry, sandbox_id, reply)


async def contents(sandbox_id: str, opened: Stream) -> AsyncGenerator[Entry | bytes, None]:
    """Yield the description and then the bytes that a `files.read` or a `files.pack` sends."""
    with opened as stream:
        stream.widen()
        yield await _first(sandbox_id, stream)
        while data := await stream.receive():
            yield data
        await stream.result()


async def read(
    host: Host,
    sandbox_id: str,
    path: str,
    *,
    offset: int = 0,
    length: int | None = None,
    user: str | None = None,
) -> AsyncGenerator[Entry | bytes, None]:
    """Yield the file's description, and then its bytes."""
    stream = await _open(host, sandbox_id, "read", path, offset=offset, length=length, user=user)
    async with contextlib.aclosing(contents(sandbox_id, stream)) as items:
        async for item in items:
            yield item


async def pack(
    host: Host, sandbox_id: str, path: str, *, user: str | None = None
) -> AsyncGenerator[Entry | bytes, None]:
    """Yield the folder's description, and then its contents as a tar that is not to be trusted."""
    stream = await _open(host, sandbox_id, "pack", path, user=user)
    async with contextlib.aclosing(contents(sandbox_id, stream)) as items:
        async for item in items:
            yield item


async def watch(
    host: Host, sandbox_id: str, path: str, *, recursive: bool = False, user: str | None = None
) -> AsyncGenerator[Entry | FileEvent, None]:
    """Yield the folder's description once the watch is in place, and then events until the folder goes."""
    with await _open(host, sandbox_id, "watch", path, recursive=recursive, user=user) as stream:
        yield await _first(sandbox_id, stream)
        async for reply in json_lines(sandbox_id, stream):
            yield _checked(FileEvent, sandbox_id, reply)


async def apply(
    host: Host, record: SandboxRecord, change: FileChange, body: AsyncIterable[bytes] | None = None
) -> Entry | None:
    """Make a change to files, journal it and add its event. If `body` raises, the guest is left as it was."""
    paths = {
        key: check_path(change.params[key]) for key in ("path", "source", "target") if key in change.params
    }
    size = 0

    async def counted(pieces: AsyncIterable[bytes]) -> AsyncGenerator[bytes, None]:
        nonlocal size
        async for data in pieces:
            size += len(data)
            yield data

    sent = None if body is None else counted(body)
    reply = await journaled.mutate(
        host, record.id, f"files.{change.method}", change.params, sent, why="files"
    )
    shown = {key: path.encode(errors="backslashreplace").decode() for key, path in paths.items()}
    facts: dict[str, Any] = {"change": change.method, "bytes": size}
    host.events.note(record.project_id, record.id, "file_changed", facts | shown)
    return None if change.method == "remove" else _checked(Entry, record.id, reply)


async def _made(
    host: Host, record: SandboxRecord, change: FileChange, body: AsyncIterable[bytes] | None = None
) -> Entry:
    entry = await apply(host, record, change, body)
    assert entry is not None
    return entry


async def write(
    host: Host,
    record: SandboxRecord,
    path: str,
    body: AsyncIterable[bytes],
    *,
    mode: int | None = None,
    mtime_ns: int | None = None,
    xattrs: dict[str, str] | None = None,
    user: str | None = None,
) -> Entry:
    params = {"path": path, "mode": mode, "mtime_ns": mtime_ns, "xattrs": xattrs, "user": user}
    return await _made(host, record, FileChange("write", params), body)


async def unpack(
    host: Host,
    record: SandboxRecord,
    path: str,
    tar: AsyncIterable[bytes],
    *,
    user: str | None = None,
    keep_owners: bool = False,
) -> Entry:
    params: dict[str, Any] = {"path": path, "user": user}
    if keep_owners:
        await (await calls.channel(host, record.id, "files")).call("knows.keep_owners")
        params["keep_owners"] = True
    return await _made(host, record, FileChange("unpack", params), tar)


async def mkdir(
    host: Host,
    record: SandboxRecord,
    path: str,
    *,
    mode: int | None = None,
    exist_ok: bool = True,
    user: str | None = None,
) -> Entry:
    params = {"path": path, "mode": mode, "exist_ok": exist_ok, "user": user}
    return await _made(host, record, FileChange("mkdir", params))


async def move(
    host: Host, record: SandboxRecord, source: str, target: str, *, user: str | None = None
) -> Entry:
    return await _made(host, record, FileChange("move", {"source": source, "target": target, "user": user}))


async def remove(
    host: Host,
    record: SandboxRecord,
    path: str,
    *,
    recursive: bool = True,
    missing_ok: bool = False,
    user: str | None = None,
) -> None:
    params = {"path": path, "recursive": recursive, "missing_ok": missing_ok, "user": user}
    await apply(host, record, FileChange("remove", params))
