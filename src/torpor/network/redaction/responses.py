"""Redacts a response from a secret's host, before the guest, the caller or the journal sees it."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from torpor.network.messages import Headers, Response, header, once, without
from torpor.network.pipes import CHUNK
from torpor.network.redaction import compression, upgrades
from torpor.network.redaction.patterns import Pattern, unreadable
from torpor.network.redaction.redactor import Receive, Redactor, redacted

WHOLE_BYTES = 1 << 20  # a body of a stated length up to this is read before its head is passed on
WHOLE_SECONDS = 0.5  # unless it takes longer, and so may be a stream

_OF_THE_BYTES = (b"content-length", b"content-md5", b"digest", b"content-digest", b"repr-digest")
_FILE_TYPE = re.compile(rb"application/[\w.+-]*(gzip|tar|octet-stream)\b", re.IGNORECASE)
_LATER_RANGE = re.compile(rb"bytes 0*[1-9]", re.IGNORECASE)


def asking_for_readable(headers: Headers) -> Headers:
    """A request's headers, without the offers that would let the reply come in a form that is refused."""
    return upgrades.offering_readable(compression.accepting_readable(headers))


async def redact(
    response: Response, method: str, in_all: Sequence[Pattern], in_errors: Sequence[Pattern]
) -> Response:
    """The response without its secrets. `response.body` must lose nothing when a wait for it is cancelled."""
    if not (patterns := [*in_all, *(in_errors if response.status >= 400 else ())]):
        return response
    headers, reason = _fields(response.headers, in_all), Redactor(patterns).finish(response.reason)
    clean = replace(response, headers=headers, reason=reason, trailers=[])
    if response.upgraded is not None:
        return replace(clean, upgraded=upgrades.RedactedPipe(response.upgraded, response.headers, patterns))
    if method == "HEAD" or response.status in (204, 304):
        return clean
    if header(headers, b"transfer-encoding"):  # it overrides a length
        clean = replace(clean, headers=without(headers, b"content-length"))
    stated = header(clean.headers, b"content-length")
    length = int(stated.partition(b",")[0]) if stated else None
    # Nobody can expand a range that lacks the beginning.
    is_later = response.status == 206 and _LATER_RANGE.match(header(headers, b"content-range") or b"")
    if length != 0 and (coding := compression.coding_of(response.headers)) and not is_later:
        clean = await _compressed(clean, length, coding, patterns)
    else:
        clean = await _plain(clean, length, patterns)

    async def with_trailers() -> AsyncIterator[bytes]:
        async for data in clean.body:
            yield data
        clean.trailers.extend(_fields(response.trailers, patterns))

    return replace(clean, body=with_trailers())


def _fields(fields: Headers, patterns: Sequence[Pattern]) -> Headers:
    hide = Redactor(patterns).finish if patterns else bytes
    return [(name, hide(value)) for name, value in fields if hide(name) == name]


def _receiver(body: AsyncIterator[bytes], ahead: bytes = b"") -> Receive:
    async def receive() -> bytes:
        nonlocal ahead
        data, ahead = ahead, b""
        return data or await anext(body, b"")

    return receive


async def _plain(response: Response, length: int | None, patterns: Sequence[Pattern]) -> Response:
    """Redact an uncompressed body.

    A stated length is kept, since programs rely on it. Once that header is passed on, placeholders are fitted
    to keep it true.
    """
    arrived, is_part = bytearray(), response.status == 206
    if length is not None and length <= WHOLE_BYTES and not is_part:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(WHOLE_SECONDS):
                async for data in response.body:
                    arrived += data
            content = (whole := Redactor(patterns)).finish(bytes(arrived))
            sized = [*without(response.headers, *_OF_THE_BYTES), (b"Content-Length", b"%d" % len(content))]
            return replace(response, headers=sized if whole.found else response.headers, body=once(content))
    redactor = Redactor(patterns, same_length=length is not None or is_part)
    return replace(response, body=redacted(_receiver(response.body, bytes(arrived)), redactor))


async def _compressed(
    response: Response, length: int | None, coding: bytes, patterns: Sequence[Pattern]
) -> Response:
    """Redact a compressed body.

    One that may be a stored file with a checksum keeps its bytes if it is clean.
    """
    is_part = response.status == 206
    body, search = response.body, _Search(patterns, is_part=is_part)
    if is_part or (length or 0) > WHOLE_BYTES:
        return replace(response, body=_while_clean(body, search))
    if length is not None or _FILE_TYPE.match(header(response.headers, b"content-type") or b""):
        arrived = bytearray()
        while data := await anext(body, b""):
            arrived += data
            if len(arrived) > WHOLE_BYTES:
                return replace(response, body=_while_clean(body, search, bytes(arrived)))
        body = once(content := bytes(arrived))
        if not (await search.finds(content) or await search.finds(b"")):
            return replace(response, body=body)
    text = redacted(_receiver(body), Redactor(patterns), compression.Decompressor().feed)
    headers = without(response.headers, *_OF_THE_BYTES)
    return replace(response, headers=headers, body=compression.compressed(text, coding))


class _Search:
    """Looks for a value in compressed bytes, and in what they expand to."""

    def __init__(self, patterns: Sequence[Pattern], *, is_part: bool) -> None:
        self._decompressor, self._is_part = compression.Decompressor(), is_part
        self._outside, self._inside = Redactor(patterns), Redactor(patterns)

    async def finds(self, data: bytes) -> bool:
        """Whether a value has been seen, counting this data. Empty data marks the end of the input."""
        self._outside.feed(data)  # gzip has room for a name and a comment
        for piece in self._decompressor.feed(data) if data or not self._is_part else ():
            self._inside.feed(piece)
            if self._inside.found:
                break
            await asyncio.sleep(0)
        if not data:
            self._outside.finish()
            self._inside.finish()
        return self._outside.found or self._inside.found


async def _while_clean(
    body: AsyncIterator[bytes], search: _Search, ahead: bytes = b""
) -> AsyncIterator[bytes]:
    """Pass a compressed body on unchanged, and fail if it holds a value.

    The output lags the search by more than the longest value, so that no part of one gets through.
    """
    held, receive = b"", _receiver(body, ahead)
    while True:
        if await search.finds(data := await receive()):
            raise unreadable(f"the value is in a compressed range, or file of over {WHOLE_BYTES >> 20} MiB")
        if not data:
            break
        held += data
        if len(held) > CHUNK:
            yield held[:-CHUNK]
            held = held[-CHUNK:]
    yield held
