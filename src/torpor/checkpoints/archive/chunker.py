"""Content-defined chunking of a file, on page boundaries.

Pages shift between two checkpoints of one guest, so fixed cuts would share nothing. A cut falls after each
page whose checksum has its low bits clear, wherever that page has moved to.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from zlib import crc32

PAGE = 4096
MIN_CHUNK = 2 * PAGE
MAX_CHUNK = 64 * PAGE
BLOCK = 1024 * PAGE

_CUT_MASK = 7
_ZERO_PAGE = bytes(PAGE)
_ZERO_SUM = crc32(_ZERO_PAGE)


def cut(blocks: Iterable[bytes]) -> Iterator[list[bytes | int]]:
    """For each block, the pieces that end in it: a chunk's bytes, or the length of a run of zero pages.

    The chunks do not depend on how the file is divided into blocks.
    """
    rest = b""
    for block in blocks:
        data = rest + block
        view = memoryview(data)
        pieces: list[bytes | int] = []
        start = 0
        for end in range(len(rest) // PAGE * PAGE + PAGE, len(data) + 1, PAGE):
            checksum = crc32(view[end - PAGE : end])
            if checksum == _ZERO_SUM and data.startswith(_ZERO_PAGE, end - PAGE):
                if start < end - PAGE:
                    pieces.append(data[start : end - PAGE])
                if pieces and isinstance(pieces[-1], int):
                    pieces[-1] += PAGE
                else:
                    pieces.append(PAGE)
                start = end
            elif (not checksum & _CUT_MASK and end - start >= MIN_CHUNK) or end - start >= MAX_CHUNK:
                pieces.append(data[start:end])
                start = end
        rest = data[start:]
        yield pieces
    if rest:
        yield [rest]
