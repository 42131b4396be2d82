"""The export format: one file that needs no archive, and is written and read in one pass.

    a frame with the header, in JSON: the caller's metadata, and the entries of each tree
    for each block of each file: its stored length in four bytes, then a zstd frame
    the blake3 digest of all that came before

A reader trusts nothing in it.
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import zstandard
from blake3 import blake3

from torpor.checkpoints.archive import listing
from torpor.checkpoints.chunks import codec
from torpor.checkpoints.chunks.parallel import each
from torpor.checkpoints.chunks.reading import read_at
from torpor.errors import DamagedError, InvalidError

VERSION = 1
MAX_HEADER_BYTES = 16 << 20

_BLOCK = 2 << 20
_MAX_STORED = _BLOCK + (64 << 10)
_THREADS = 3


def _blocks(entries: list[listing.Entry]) -> Iterator[tuple[str, int, int]]:
    for entry in entries:
        for offset in range(0, entry.size, _BLOCK):
            yield entry.path, offset, min(_BLOCK, entry.size - offset)


class Source(NamedTuple):
    """A tree to export, and a way to read it by an entry's path, an offset and a length."""

    entries: list[listing.Entry]
    read: Callable[[str, int, int], bytes]

    @classmethod
    def at(cls, top: Path) -> Source:
        return cls(listing.scan(top), lambda path, offset, length: read_at(top / path, offset, length))


def write(about: Mapping[str, Any], sources: Mapping[str, Source]) -> Generator[bytes, None, None]:
    """Yield the bytes of an export. Each step blocks."""

    def pack(block: tuple[Source, tuple[str, int, int]]) -> bytes:
        stored = zstandard.compress(block[0].read(*block[1]), 1)
        return len(stored).to_bytes(4, "little") + stored

    trees = {label: source.entries for label, source in sources.items()}
    header = codec.frame("export", VERSION, json.dumps({"about": about, "trees": trees}).encode())
    hasher = blake3(header)
    yield header
    blocks = ((source, block) for source in sources.values() for block in _blocks(source.entries))
    for data in each(pack, blocks, _THREADS):
        hasher.update(data)
        yield data
    yield hasher.digest()


def damaged(problem: str) -> DamagedError:
    return DamagedError(f"the export is damaged: {problem}; nothing was imported", code="export_damaged")


class Reader:
    """Reads an export from a stream. Call `read_header`, decide whether to go on, then call `unpack`."""

    def __init__(self, stream: AsyncIterator[bytes]) -> None:
        self._stream = stream
        self._buffer = bytearray()
        self._hasher = blake3()
        self.trees: dict[str, list[listing.Entry]] = {}

    async def _fill(self, count: int) -> bool:
        while len(self._buffer) < count:
            if (data := await anext(self._stream, None)) is None:
                return False
            self._buffer += data
        return True

    async def _take(self, count: int) -> bytes:
        if not await self._fill(count):
            raise DamagedError(
                "the export is cut off; copy or export it again. Nothing was imported", code="export_cut_off"
            )
        data = bytes(memoryview(self._buffer)[:count])
        del self._buffer[:count]
        self._hasher.update(data)
        return data

    async def read_header(self) -> Any:
        """Read the header, and return what the writer passed as `about`, unchecked."""
        await self._fill(codec.FRAME_BYTES)
        start = bytes(self._buffer[: codec.FRAME_BYTES])
        length = codec.framed_length("export", start.ljust(codec.FRAME_BYTES, b"\0"))
        if length is None:
            raise InvalidError("this file was not written by `torpor export`", code="not_an_export")
        if length > MAX_HEADER_BYTES:
            raise damaged("its header is too long")
        return await asyncio.to_thread(self._parse, await self._take(length))

    def _parse(self, framed: bytes) -> Any:
        try:
            header = json.loads(codec.unframe("export", VERSION, framed, "the export"))
            self.trees = {label: listing.parse(rows) for label, rows in header["trees"].items()}
            json.dumps(header["about"], allow_nan=False, ensure_ascii=False).encode()  # fit to store and show
            return header["about"]
        except DamagedError as error:
            raise (
                error if error.code == "format_too_new" else damaged("its header's checksum is wrong")
            ) from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise damaged(f"its header is malformed ({error})") from None

    def size(self, label: str) -> int:
        return sum(entry.size for entry in self.trees[label])

    async def unpack(self, targets: Mapping[str, Path]) -> None:
        """Write the trees with these labels, and skip the rest. They can be trusted only if this returns."""
        for label, entries in self.trees.items():
            top = targets.get(label)
            if top is not None:
                await asyncio.to_thread(listing.lay_out, top, entries)
            for path, offset, length in _blocks(entries):
                stored_length = int.from_bytes(await self._take(4), "little")
                if not 0 < stored_length <= _MAX_STORED:
                    raise damaged("a block's length is wrong")
                stored = await self._take(stored_length)
                if top is not None:
                    await asyncio.to_thread(_unpack_block, stored, top / path, offset, length)
            if top is not None:
                await asyncio.to_thread(listing.flush, top, entries)
        expected = self._hasher.digest()
        if await self._take(len(expected)) != expected:
            raise damaged("its checksum is wrong")
        if await self._fill(1):
            raise damaged("there is more after its end")


def _unpack_block(stored: bytes, path: Path, offset: int, length: int) -> None:
    try:
        if zstandard.frame_content_size(stored) != length:
            raise damaged("a block's length is wrong")
        data = zstandard.decompress(stored)
    except zstandard.ZstdError:
        raise damaged("a block cannot be decompressed") from None
    if data != bytes(length):
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(data)
