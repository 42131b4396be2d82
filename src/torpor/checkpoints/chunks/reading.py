"""Reads a chunked file on this host's disk. Every chunk is checked against its name before it is used."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

from torpor.checkpoints.chunks import packs, recipes
from torpor.checkpoints.chunks.codec import PLAIN, Compressed
from torpor.checkpoints.chunks.recipes import PIECE, ZEROS, Piece
from torpor.errors import DamagedError

Place = tuple[Path, int, int]
"""A chunk's pack, and its offset and stored length there."""
LostChunks = dict[tuple[str, int], set[bytes]]
"""The damaged chunks of each pack that has been read, by the pack's name and inode."""


class FileDamagedError(Exception):
    """A stored file that is not what was written."""

    def __init__(self, path: Path, why: str) -> None:
        super().__init__(f"{path} {why}")
        self.path = path


def read_at(path: Path | str, offset: int, length: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, length, offset)
    finally:
        os.close(descriptor)


def table_of(pack: Path) -> packs.Table | None:
    """A pack's table, or None if that cannot be read."""
    try:
        with pack.open("rb") as file:
            head = file.read(4096)
            head += file.read(max(0, packs.table_length(head) - len(head)))
        return packs.read_table(pack.name, head, PLAIN, pack.name)
    except (OSError, DamagedError):
        return None


def is_whole(pack: Path, table: packs.Table) -> bool:
    """Whether all of a pack's chunks are as they were written. It decompresses none."""
    hasher, buffer = blake3(), memoryview(bytearray(1 << 20))
    try:
        with pack.open("rb", buffering=0) as file:
            file.seek(table.start)
            while count := file.readinto(buffer):
                hasher.update(buffer[:count])
    except OSError:
        return False
    return hasher.digest() == table.digest


class ChunkedFile:
    """The file at `path`, whose recipe has this digest. Any number of threads may read it."""

    def __init__(self, path: Path, digest: str) -> None:
        self.path = path
        try:
            self.recipe = recipes.path_of(path).read_bytes()
        except OSError as error:
            raise FileDamagedError(recipes.path_of(path), f"cannot be read ({error.strerror})") from error
        if blake3(self.recipe).hexdigest() != digest:
            raise FileDamagedError(recipes.path_of(path), "has changed")
        self.pieces: list[Piece] = list(PIECE.iter_unpack(self.recipe))
        self.starts = [0, *itertools.accumulate(length for _, length in self.pieces)]
        self.size = self.starts[-1]
        self._last: tuple[bytes, bytes] = ZEROS, b""

    @functools.cached_property
    def _tables(self) -> dict[Path, packs.Table | None]:
        return {pack: table_of(pack) for pack in recipes.packs_of(self.path)}

    @functools.cached_property
    def _places(self) -> dict[bytes, Place]:
        tables = ((pack, table) for pack, table in self._tables.items() if table)
        return {name: (pack, offset, length) for pack, table in tables for name, offset, length in table.rows}

    def read(self, offset: int, name: bytes, length: int) -> tuple[bytes, bytes]:
        """A piece's chunk, and the same in its stored form if a pack has it whole."""
        if place := self._places.get(name):
            with contextlib.suppress(OSError):
                if (chunk := PLAIN.decode(name, stored := read_at(*place))) is not None:
                    return chunk, Compressed(stored)
        with contextlib.suppress(OSError):
            if blake3(chunk := read_at(self.path, offset, length)).digest() == name:
                return chunk, chunk
        raise self._lost(name)

    def index_at(self, offset: int) -> int:
        """The index of the piece that holds this byte."""
        return bisect.bisect_right(self.starts, offset) - 1

    def pread(self, length: int, offset: int) -> bytes:
        """Like `os.pread`."""
        parts, end, index = [], min(offset + length, self.size), self.index_at(offset)
        while offset < end:
            (name, size), start = self.pieces[index], self.starts[index]
            stop = min(end, start + size)
            if name == ZEROS:
                parts.append(bytes(stop - offset))
            else:
                if (last := self._last)[0] != name:
                    last = self._last = name, self.read(start, name, size)[0]
                parts.append(last[1][offset - start : stop - start])
            offset, index = stop, index + 1
        return b"".join(parts)

    def blocks(self, size: int) -> Iterator[bytes]:
        return (self.pread(size, offset) for offset in range(0, self.size, size))

    def check(self, seen: LostChunks | None = None) -> None:
        """Raise unless the packs hold every chunk whole. A pack that is in `seen` is not read again."""
        seen, lost = {} if seen is None else seen, set[bytes]()
        for pack, table in self._tables.items():
            if table is not None:
                if (key := (pack.name, pack.stat().st_ino)) not in seen:
                    seen[key] = set() if is_whole(pack, table) else _damaged_chunks(pack, table)
                lost.update(name for name in seen[key] if self._places[name][0] == pack)
        for name, _ in self.pieces:
            if name != ZEROS and (name in lost or name not in self._places):
                raise self._lost(name)

    def _lost(self, name: bytes) -> FileDamagedError:
        if name in self._places:
            return FileDamagedError(self._places[name][0], "has changed")
        if unreadable := [pack for pack, table in self._tables.items() if table is None]:
            return FileDamagedError(unreadable[0], "has changed")
        return FileDamagedError(self.path, "lacks one of its packs")


def _damaged_chunks(pack: Path, table: packs.Table) -> set[bytes]:
    def is_readable(name: bytes, offset: int, length: int) -> bool:
        with contextlib.suppress(OSError):
            return PLAIN.decode(name, read_at(pack, offset, length)) is not None
        return False

    return {row[0] for row in table.rows if not is_readable(*row)}
