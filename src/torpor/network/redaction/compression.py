"""The content codings that can be searched: gzip and deflate."""

from __future__ import annotations

import zlib
from collections.abc import AsyncIterator, Iterator

from torpor.network.messages import Headers, header, tokens, without
from torpor.network.pipes import CHUNK
from torpor.network.redaction.patterns import unreadable

_WINDOWS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}  # zlib's `wbits`, which also name the wrapper
# All but the first are common mistakes, which clients ignore.
_NO_CODING = (b"identity", b"none", b"utf-8", b"utf8", b"binary", b"7bit", b"8bit", b"aws-chunked")


def accepting_readable(headers: Headers) -> Headers:
    """A request's headers, asking for no other coding. A range of a compressed body cannot be read."""
    asked = tokens(headers, b"accept-encoding")
    usable = () if header(headers, b"range") else _WINDOWS
    kept = [each for each in asked if each.partition(b";")[0].strip() in (*usable, b"identity")]
    if kept == asked:
        return headers
    return [*without(headers, b"accept-encoding"), (b"Accept-Encoding", b", ".join(kept) or b"identity")]


def coding_of(headers: Headers) -> bytes | None:
    match [each for each in tokens(headers, b"content-encoding") if each not in _NO_CODING]:
        case []:
            return None
        case [coding] if coding in _WINDOWS:
            return coding
    raise unreadable("its Content-Encoding is neither gzip nor deflate")


class Decompressor:
    """Decompresses a stream. It holds one piece of output at a time, however far the input expands."""

    def __init__(self) -> None:
        self._member: zlib._Decompress | None = None  # gzip may have several, one after another
        self._is_first = True

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield what the data expands to. Empty data marks the end of the input."""
        if not data and self._member is not None:
            raise unreadable("its compressed body is cut off")
        more = False
        while data or more:
            if self._member is None:
                if not (data := data if self._is_first else data.lstrip(b"\0")):  # a file may be padded
                    return
                self._is_first = False
                # Some servers send `deflate` without its wrapper. Bare data never begins like a wrapper.
                self._member = zlib.decompressobj(47 if data[0] == 0x1F or data[0] & 15 == 8 else -15)
            try:
                piece = self._member.decompress(data, CHUNK)
            except zlib.error:
                raise unreadable("its compressed body is damaged") from None
            data, more = self._member.unconsumed_tail, len(piece) == CHUNK
            if self._member.eof:
                data, more, self._member = self._member.unused_data, False, None
            yield piece


async def compressed(body: AsyncIterator[bytes], coding: bytes) -> AsyncIterator[bytes]:
    """Compress a stream, flushing each piece so that it can be decompressed as soon as it arrives."""
    compressor = zlib.compressobj(1, wbits=_WINDOWS[coding])
    async for data in body:
        yield compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)
    yield compressor.flush()
