"""The pack format: a framed table of chunks, then the chunks.

The table is inside the pack, so that a chunk and the knowledge of it appear and vanish in one step.
"""

from __future__ import annotations

import secrets
import struct
import time
from typing import NamedTuple

from blake3 import blake3

from torpor.checkpoints.chunks import codec
from torpor.checkpoints.chunks.codec import Codec

VERSION = 1
NAME_PATTERN = r"[0-9a-f]{36}"
MAX_TABLE_BYTES = 4 << 20
FULL_BYTES, FULL_CHUNKS = 16 << 20, 16384  # a pack ends when it has been given either

_ROW = struct.Struct("<32sI")
_DIGEST_BYTES = 32


class Table(NamedTuple):
    rows: list[tuple[bytes, int, int]]
    """Each chunk's name, offset and stored length."""
    start: int
    size: int
    digest: bytes
    """Of the bytes from `start` on."""


def new_name() -> str:
    return f"{int(time.time() * 1000):012x}{secrets.token_hex(12)}"


def written_at(name: str) -> float:
    return int(name[:12], 16) / 1000


def overhead(chunks: int) -> int:
    """About how many bytes a pack holds besides its chunks."""
    return 128 + chunks * _ROW.size


def build(name: str, chunks: dict[bytes, bytes], coder: Codec) -> bytes:
    """A pack's bytes. It empties `chunks` as it goes, so that a pack is not held both plain and encoded."""
    rows, parts, hasher = [], [], blake3()
    for chunk_name in list(chunks):
        stored = coder.encode(chunk_name, chunks.pop(chunk_name))
        rows.append(_ROW.pack(chunk_name, len(stored)))
        parts.append(stored)
        hasher.update(stored)
    table = coder.seal(hasher.digest() + b"".join(rows), name.encode())
    return b"".join([codec.frame("pack", VERSION, table), *parts])


def table_length(data: bytes) -> int:
    return min(codec.framed_length("pack", data) or 0, MAX_TABLE_BYTES)


def read_table(name: str, data: bytes, coder: Codec, what: str) -> Table:
    """Parse a pack's table. `data` begins at the pack's first byte, and holds at least the whole table."""
    start = offset = table_length(data)
    table = coder.unseal(codec.unframe("pack", VERSION, data[:start], what), name.encode())
    if table is None or len(table) % _ROW.size != _DIGEST_BYTES:
        raise codec.damaged(what, "its table cannot be read with this key")
    rows = []
    for chunk_name, length in _ROW.iter_unpack(table[_DIGEST_BYTES:]):
        rows.append((chunk_name, offset, length))
        offset += length
    return Table(rows, start, offset, table[:_DIGEST_BYTES])
