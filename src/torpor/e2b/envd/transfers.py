"""`/files`: downloads and uploads, streamed."""

from __future__ import annotations

import asyncio
import contextlib
import zlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.responses import JSONResponse, Response

from torpor.e2b import errors
from torpor.e2b.envd import filesystem
from torpor.e2b.envd.context import RequestContext, valid_unicode
from torpor.errors import InvalidError, LimitError
from torpor.features.files import guest_files
from torpor.routes.common import Streamed
from torpor.routes.streaming import streamed_body

# A guest wrote the file, and this is the console's origin.
DOWNLOAD = {
    "content-disposition": "attachment",
    "content-security-policy": "sandbox",
    "x-content-type-options": "nosniff",
}
_METADATA_HEADER = b"x-metadata-"
_PIECE, _MAX_PART_HEAD = 1 << 20, 16 << 10
_ESCAPES = {"%22": '"', "%0D": "\r", "%0A": "\n"}  # all that a form escapes in a file's name


async def download(context: RequestContext) -> Response:
    path = context.path(context.request.query_params.get("path", ""))

    async def pieces() -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(
            guest_files.read(context.host, context.record.id, path, user=context.user)
        ) as items:
            async for item in items:
                if isinstance(item, bytes):
                    yield item

    return Streamed(pieces(), headers=DOWNLOAD)


async def _gunzipped(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
    try:
        async for data in body:
            while data:
                if inflater.eof:
                    inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
                yield inflater.decompress(data, _PIECE)
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                await asyncio.sleep(0)  # one read can unpack to a thousand times its size
        yield inflater.flush()
    except zlib.error as error:
        raise InvalidError(f"the body is not gzip: {error}") from None
    if not inflater.eof:
        raise InvalidError("the gzip body is cut short; nothing was changed")


class _Form:
    """The parts of a multipart body, in turn. Each must be read before the next."""

    def __init__(self, body: AsyncIterator[bytes], boundary: bytes) -> None:
        self._body, self._ended = body, False
        # A part's name and file name, then its bytes, then None.
        self._items: deque[dict[bytes, bytes] | bytes | None] = deque()
        self._head = bytearray()
        callbacks: Any = {
            "on_header_field": self._on_head,
            "on_header_value": self._on_head,
            "on_header_end": lambda: self._head.extend(b"\n"),
            "on_headers_finished": self._on_part,
            "on_part_data": lambda data, start, end: self._items.append(bytes(data[start:end])),
            "on_part_end": lambda: self._items.append(None),
            "on_end": lambda: setattr(self, "_ended", True),
        }
        self._parser = MultipartParser(boundary, callbacks)

    def _on_head(self, data: bytes, start: int, end: int) -> None:
        self._head += data[start:end]
        if len(self._head) > _MAX_PART_HEAD:
            raise LimitError("a part's headers are over 16 KiB", code="body_too_large")

    def _on_part(self) -> None:
        name = b"content-disposition"
        lines = (
            bytes(line[len(name) :]) for line in self._head.split(b"\n") if line.lower().startswith(name)
        )
        self._items.append(parse_options_header(next(lines, b""))[1])
        self._head.clear()

    async def _next(self) -> dict[bytes, bytes] | bytes | None:
        while not self._items and not self._ended:
            if (data := await anext(self._body, None)) is None:
                raise InvalidError("the form is cut short; its last file was not written")
            try:
                self._parser.write(data)
            except FormParserError as error:
                raise InvalidError(f"the body is not a multipart form: {error}") from None
        return self._items.popleft() if self._items else None

    async def next_part(self) -> dict[bytes, bytes] | None:
        while self._items or not self._ended:
            if isinstance(item := await self._next(), dict):
                return item
        return None

    async def content(self) -> AsyncIterator[bytes]:
        while isinstance(item := await self._next(), bytes):
            yield item


def _name(part: dict[bytes, bytes]) -> str:
    name = part.get(b"filename", b"").decode(errors="surrogateescape")
    for escape, character in _ESCAPES.items():
        name = name.replace(escape, character)
    return name


async def upload(context: RequestContext) -> Response:
    request, body = context.request, streamed_body(context.request)
    if (encoding := request.headers.get("content-encoding", "identity").lower()) == "gzip":
        body = _gunzipped(body)
    elif encoding != "identity":
        raise errors.unsupported(f"the content encoding {encoding[:20]!r}", "use gzip or none")
    xattrs = {
        filesystem.METADATA + name.removeprefix(_METADATA_HEADER).decode("latin-1"): value.decode(
            errors="replace"
        )
        for name, value in request.headers.raw
        if name.startswith(_METADATA_HEADER)
    }

    async def write(path: str, content: AsyncIterator[bytes]) -> dict[str, Any]:
        path = context.path(guest_files.check_path(path))
        entry = await guest_files.write(
            context.host, context.record, path, content, xattrs=xattrs, user=context.user
        )
        shown: dict[str, Any] = {
            "name": valid_unicode(entry.name),
            "type": "file",
            "path": valid_unicode(entry.path),
        }
        return shown | ({"metadata": stored} if (stored := filesystem.metadata(entry)) else {})

    path = request.query_params.get("path", "")
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    if kind.lower() != b"multipart/form-data":
        return JSONResponse([await write(path, body)])
    if not 0 < len(boundary := options.get(b"boundary", b"")) <= 200:
        raise InvalidError("the form's content type has no usable boundary")
    form, written = _Form(body, boundary), list[dict[str, Any]]()
    while (part := await form.next_part()) is not None:
        if part.get(b"name") == b"file":
            if path and written:
                raise InvalidError("with several files, leave out ?path= and give each its path as its name")
            if len(written) >= filesystem.MAX_ENTRIES:
                message = f"a form can have {filesystem.MAX_ENTRIES:,} files, and those have been written"
                raise LimitError(message, code="body_too_large")
            written.append(await write(path or _name(part), form.content()))
    return JSONResponse(written)
