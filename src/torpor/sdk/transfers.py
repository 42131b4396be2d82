"""Streaming uploads and downloads, and reading the local files that they carry."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator
from typing import IO, Any

from torpor import errors
from torpor.errors import InvalidError, SetupError, UnavailableError
from torpor.sdk.client import ATTEMPTS, Client, header_key
from torpor.sdk.transport import Reply

CHUNK = 1 << 20

Progress = Callable[[int, int | None], object]  # bytes so far, and in all if that is known
Pieces = Iterable[bytes] | AsyncIterable[bytes]


@contextlib.contextmanager
def local_errors(path: bytes, missing: str = "file") -> Iterator[None]:
    from torpor.guest.streams import CallError
    from torpor.guest.trees.errors import explained

    try:
        with explained(path, missing, "on this machine "):
            yield
    except CallError as error:
        raise errors.from_json({"kind": error.kind, "code": error.code, "message": error.message}) from error


def local_path(path: str | os.PathLike[str]) -> bytes:
    if not isinstance(path, str | bytes | os.PathLike) or not (raw := os.fsencode(path)) or b"\0" in raw:
        raise InvalidError(f"{path!r:.200} is not a path", code="bad_path")
    return os.path.join(os.getcwdb(), os.path.expanduser(raw))


def require_posix(action: str, instead: str) -> None:
    """Refuse a copy on Windows, which lacks the system calls that keep it whole and inside its folder."""
    if sys.platform == "win32":
        message = f"Torpor cannot {action} on Windows; {instead}, or run this in WSL 2"
        raise SetupError(message, code="linux_needed")


def from_start(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(CHUNK), b"")


def file_pieces(path: bytes) -> Iterator[bytes]:
    with local_errors(path), open(path, "rb", buffering=0) as file:
        while data := file.read(CHUNK):
            yield data


def folder_pieces(path: bytes) -> Iterator[bytes]:
    from torpor.guest.trees.pack import gather, pack

    with local_errors(path, "folder"):
        yield from filter(None, gather(pack(os.path.realpath(path))))


def _keep_buffers() -> None:
    """Raise glibc's mmap threshold by freeing one large block.

    Until then, it returns each piece's memory to the kernel and faults in the next.
    """
    bytes(8 * CHUNK)


async def _each(client: Client, pieces: Pieces) -> AsyncGenerator[Any, None]:
    if isinstance(pieces, AsyncIterable):
        async for piece in pieces:
            yield piece
    else:
        rest = iter(pieces)
        while step := await client.offload(lambda: list(itertools.islice(rest, 1))):
            yield step[0]


async def send(
    client: Client,
    method: str,
    path: str,
    source: bytes | Callable[[], Pieces],
    *,
    params: dict[str, Any] | None = None,
    key: str | None = None,
    repeatable: bool = True,
    progress: Callable[[int], object] | None = None,
) -> Any:
    """Upload, and return the JSON reply. After a broken connection, `source` is called again."""
    began = False

    async def body(pieces: Pieces) -> AsyncGenerator[bytes, None]:
        nonlocal began
        began, done = True, 0
        _keep_buffers()
        async for piece in _each(client, pieces):
            if not isinstance(piece, str | bytes | bytearray | memoryview):
                raise InvalidError(f"the data must be text or bytes, not {type(piece).__name__}")
            if data := piece.encode() if isinstance(piece, str) else bytes(piece):
                yield data
                if progress:
                    progress(done := done + len(data))

    # Sending the same bytes again does no harm, so a call without a key needs no receipt.
    key = None if key is None else header_key(key)
    for attempt in range(ATTEMPTS):
        content = source if isinstance(source, bytes) else body(source())
        try:
            async with client.stream(method, path, params=params, content=content, key=key) as reply:
                return json.loads(await reply.read())
        except UnavailableError as error:
            if began and not repeatable:
                raise
            await client.before_retry(error, attempt)
        finally:
            if not isinstance(content, bytes):
                await content.aclose()


async def _parsed(reply: Reply) -> AsyncGenerator[dict[str, Any], None]:
    rest = b""
    while piece := await reply.piece():
        *whole, rest = (rest + piece).split(b"\n")
        for value in map(json.loads, whole):
            if "error" in value:
                raise errors.from_json(value["error"])
            yield value


async def lines(
    client: Client, method: str, path: str, body: Any = None, **options: Any
) -> AsyncGenerator[dict[str, Any], None]:
    """Yield the values of a reply in JSON lines. The call is retried only if it broke before the first."""
    began = False
    for attempt in range(ATTEMPTS):
        try:
            async with (
                client.stream(method, path, body, **options) as reply,
                contextlib.aclosing(_parsed(reply)) as values,
            ):
                async for value in values:
                    began = True
                    yield value
            return
        except UnavailableError as error:
            if began:
                raise
            await client.before_retry(error, attempt)


async def receive(
    client: Client, reply: Reply, take: Callable[[bytes], object], progress: Callable[[int], object] | None
) -> None:
    _keep_buffers()
    held: list[bytes] = []
    size = done = 0
    while True:
        if piece := await reply.piece():
            held.append(piece)
            size += len(piece)
        # A thread's turn costs more than a small write.
        if client.blocking or size >= CHUNK or not piece:
            await client.offload(lambda: take(b"".join(held)))
            done, size = done + size, 0
            held.clear()
            if progress:
                progress(done)
        if not piece:
            return
