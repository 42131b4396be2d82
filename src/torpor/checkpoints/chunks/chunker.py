"""Content-defined chunking of a file, on page boundaries.

Pages shift between two checkpoints of one guest, so fixed cuts would share nothing. A cut falls after each
page whose checksum has its low bits clear, wherever that page has moved to.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from zlib import crc32

PAGE = 4096
MIN_CHUNK = 2 * PAGE
MAX_CHUNK = 64 * PAGE
BLOCK = 1024 * PAGE

_CUT_MASK = 7
_ZERO_PAGE = bytes(PAGE)
_ZERO_SUM = crc32(_ZERO_PAGE)


def end_of_zeros(data: bytes | bytearray, start: int) -> int:
    """Where the run of zero pages that begins at `start` ends. It is `start` if none begins there."""
    while data.startswith(_ZERO_PAGE, start):
        start += PAGE
    return start


def end_of_chunk(data: bytes | bytearray, start: int) -> int:
    """Where the chunk that begins at `start` ends. `data` holds `MAX_CHUNK` more, unless the file ends."""
    view, last = memoryview(data), min(start + MAX_CHUNK, len(data))
    for end in range(start + MIN_CHUNK, last + 1, PAGE):
        checksum = crc32(view[end - PAGE : end])
        if checksum == _ZERO_SUM and data.startswith(_ZERO_PAGE, end - PAGE):
            return end - PAGE
        if not checksum & _CUT_MASK:
            return end
    return last


def cut(blocks: Iterable[bytes]) -> Iterator[list[bytes | int]]:
    """The pieces of a file, some at a time: a chunk's bytes, or the length of a run of zero pages.

    The chunks do not depend on how the file is divided into blocks.
    """
    data = b""
    for block in itertools.chain(blocks, [None]):
        data, start = data + (block or b""), 0
        pieces: list[bytes | int] = []
        while start < len(data) - (0 if block is None else MAX_CHUNK):
            if (end := end_of_zeros(data, start)) > start:
                pieces.append(end - start)
            else:
                pieces.append(data[start : (end := end_of_chunk(data, start))])
            start = end
        data = data[start:]
        yield pieces
