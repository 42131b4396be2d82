"""The channel's framing. A paused guest holds an old guest agent, so this is a stored format.

    kind (1) | stream (4) | received (4) | length (4) | payload | 0xA5

`received` counts the sender's received frames, modulo 2**32, so that the peer can forget them.

A guest may be saved halfway through reading a frame and restored with a new peer. So the host
begins every handshake with enough zeros to finish any frame. A frame finished that way lacks its
last byte and is dropped, and zeros between frames mean nothing.
"""

from __future__ import annotations

import enum
import json
import math
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

VERSION = 1
MAX_PAYLOAD = 256 * 1024

_HEADER = struct.Struct("<BIII")
_TRAILER = b"\xa5"
_NOT_ZERO = re.compile(rb"[^\0]")
FILLER = bytes(_HEADER.size + MAX_PAYLOAD + len(_TRAILER))


class FrameKind(enum.IntEnum):
    HELLO = 1  # the handshake, in both directions
    OPEN = 2  # JSON: method and params
    DATA = 3
    END = 4  # no more data in this direction
    CREDIT = 5  # the receiver takes this many more bytes
    CLOSE = 6  # JSON: result or error; ends the stream in both directions
    ACK = 7  # nothing but `received`


class Frame(NamedTuple):
    kind: FrameKind
    stream: int
    received: int
    payload: bytes


class ProtocolError(Exception):
    """The peer sent something that no guest agent or daemon would."""


def encode(kind: FrameKind, stream: int, received: int, payload: bytes | memoryview = b"") -> bytes:
    return b"".join((_HEADER.pack(kind, stream, received & 0xFFFFFFFF, len(payload)), payload, _TRAILER))


def dump(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


def load(payload: bytes) -> dict[str, Any]:
    try:
        value = json.loads(payload, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        raise ProtocolError("a message is not JSON") from error
    if not isinstance(value, dict):
        raise ProtocolError("a message is not an object")
    return value


class Decoder:
    """Cuts a byte stream into frames. Between calls it holds less than one frame."""

    def __init__(self) -> None:
        self._pending = b""

    def feed(self, data: bytes) -> Iterator[Frame]:
        data = self._pending + data if self._pending else data
        start = 0
        try:
            while start < len(data):
                if not data[start]:
                    found = (
                        _NOT_ZERO.search(data, start) if data.count(0, start) < len(data) - start else None
                    )
                    start = found.start() if found else len(data)
                    continue
                if len(data) - start < _HEADER.size:
                    break
                kind, stream, received, length = _HEADER.unpack_from(data, start)
                if kind > FrameKind.ACK or length > MAX_PAYLOAD:
                    start = len(data)
                    raise ProtocolError(f"a frame of kind {kind} and {length} bytes")
                end = start + _HEADER.size + length
                if end >= len(data):
                    break
                payload, start = data[start + _HEADER.size : end], end + 1
                if data[end] == _TRAILER[0]:
                    yield Frame(FrameKind(kind), stream, received, payload)
                elif data[end]:
                    start = len(data)
                    raise ProtocolError("a frame has a wrong last byte")
        finally:
            self._pending = data[start:]
