"""The frames of a save. A resting sandbox holds an old guest agent, so this is a stored format.

A frame is a kind, a 32-bit little-endian length and a body. A `BLOCK` is a digest and the bytes that have it.
A `RECORD` is a JSON object about one path: see `torpor.checkpoints.segments.tree.Record`. A `REPLY` is a JSON
object that answers the daemon. Names are bytes, written as Latin-1.
"""

from __future__ import annotations

import json
import struct
from typing import Any

BLOCK_BYTES = 64 << 10
DIGEST_BYTES = 16
HOLE = bytes(DIGEST_BYTES)  # in place of the digest of a block of zeros
BLOCK, RECORD, REPLY = range(3)
HEADER = struct.Struct("<BI")

_encode = json.JSONEncoder(separators=(",", ":")).encode


def block(digest: bytes, data: bytes) -> bytes:
    return b"".join((HEADER.pack(BLOCK, len(digest) + len(data)), digest, data))


def message(kind: int, value: dict[str, Any]) -> bytes:
    body = _encode(value).encode()
    return HEADER.pack(kind, len(body)) + body


def block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)
