"""A running checksum of what a command or a cell prints, to compare a replay with its first run."""

from __future__ import annotations

import json
import zlib
from typing import Any

_STREAMS = ("stdout", "stderr")


class Digest:
    """A size and CRC for each stream. They are separate, since two pipes are read in no fixed order."""

    def __init__(self) -> None:
        self.sizes, self._sums = [0, 0, 0], [0, 0, 0]  # stdout, stderr, and a cell's results and errors

    def add(self, stream: int, data: bytes) -> None:
        self.sizes[stream] += len(data)
        self._sums[stream] = zlib.crc32(data, self._sums[stream])

    def add_event(self, event: dict[str, Any]) -> None:
        """Add one of a cell's events."""
        if event["type"] in _STREAMS:
            self.add(_STREAMS.index(event["type"]), event["text"].encode(errors="surrogatepass"))
        else:
            self.add(2, json.dumps(event | {"timestamp": None}, sort_keys=True).encode())

    def __str__(self) -> str:
        """`SIZE:CRC` for each stream, with commas between."""
        return ",".join(f"{size}:{crc:08x}" for size, crc in zip(self.sizes, self._sums, strict=True))


def sizes_in(digest: str) -> list[int]:
    return [int(part.partition(":")[0]) for part in digest.split(",")]
