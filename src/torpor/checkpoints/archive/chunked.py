"""Moves a chunked file between this host's disk and the archive.

Only the chunks that the other side lacks are sent, and they stay compressed as they are. An encrypted archive
has its own names for them, which takes a reading of every chunk.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Sequence
from pathlib import Path

from torpor import faults
from torpor.checkpoints.archive.chunk_store import ChunkStore
from torpor.checkpoints.chunks import recipes
from torpor.checkpoints.chunks.codec import PLAIN
from torpor.checkpoints.chunks.reading import ChunkedFile, read_at
from torpor.checkpoints.chunks.recipes import PIECE, ZEROS
from torpor.checkpoints.chunks.writing import Packs


def lacking(
    chunk_store: ChunkStore, path: Path, digest: str, advance: Callable[[int], None]
) -> Generator[tuple[bytes, bytes], None, bytes]:
    """Yield the named chunks of a file that the archive may lack. Returns its pieces under those names."""
    file, codec, pieces = ChunkedFile(path, digest), chunk_store.codec, bytearray()
    for offset, name, length in recipes.placed(file.pieces):
        if name != ZEROS and (codec.is_keyed or not chunk_store.sound_pack(name)):
            chunk, stored = file.read(offset, name, length)
            yield (name := codec.name(chunk) if codec.is_keyed else name), stored
        pieces += PIECE.pack(name, length)
        advance(length)
    return bytes(pieces)


def download(
    chunk_store: ChunkStore, path: Path, pieces: bytes, formers: Sequence[Path], report: Callable[[int], None]
) -> set[bytes]:
    """Write a file's recipe and packs, sharing those of the `formers`. Returns the chunks that are lost."""
    codec, lengths = chunk_store.codec, dict(PIECE.iter_unpack(pieces))
    with contextlib.closing(Packs(path, formers)) as packs:
        local = {ZEROS: ZEROS}  # this host's name for each chunk that it has, by the archive's
        for name, place in packs.old.items():
            chunk = PLAIN.decode(name, read_at(*place)) if codec.is_keyed else None
            local[codec.name(chunk) if chunk else name] = name
        arrived = [sum(length for name, length in lengths.items() if name in local and name != ZEROS)]

        def take(name: bytes, chunk: bytes, stored: bytes) -> None:
            local[name] = PLAIN.name(chunk) if codec.is_keyed else name
            packs.put(local[name], stored)
            arrived.append(len(chunk))

        def note_arrivals() -> None:
            while len(arrived) > 1:
                arrived[0] += arrived.pop()
            report(arrived[0])
            faults.point("fetch.chunks_written")

        if lost := chunk_store.read(lengths.keys() - local.keys(), on_span=note_arrivals, take_stored=take):
            return lost
        packs.finish([(local[name], length) for name, length in PIECE.iter_unpack(pieces)])
    return set()
