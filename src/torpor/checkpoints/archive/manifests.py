"""What a checkpoint is made of.

A tree lists a file or folder and the pieces of each file in it. It is stored as chunks itself, and its root
is their names, so an image that a thousand checkpoints need is described once. A manifest names the roots.
"""

from __future__ import annotations

import itertools
import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torpor.checkpoints.archive import listing
from torpor.checkpoints.archive.chunk_store import ChunkStore
from torpor.checkpoints.chunks import codec
from torpor.checkpoints.chunks.chunker import MAX_CHUNK
from torpor.checkpoints.chunks.recipes import PIECE, ZEROS

VERSION = 2


def names_in(root: bytes) -> list[bytes]:
    return [root[start : start + 32] for start in range(0, len(root), 32)]


@dataclass(frozen=True)
class Tree:
    entries: list[listing.Entry]
    pieces: bytes
    """A `PIECE` for each chunk or run of zeros, file after file."""

    def parts(self) -> list[bytes]:
        data = json.dumps(self.entries, separators=(",", ":")).encode() + b"\n" + self.pieces
        return [data[start : start + MAX_CHUNK] for start in range(0, len(data), MAX_CHUNK)]

    def chunks(self) -> Iterator[bytes]:
        return (name for name, _ in PIECE.iter_unpack(self.pieces) if name != ZEROS)

    def files(self) -> Iterator[tuple[listing.Entry, bytes]]:
        """Each entry, and its own pieces."""
        end = 0
        for entry in self.entries:
            start, left = end, entry.size
            while left > 0:
                left, end = left - PIECE.unpack_from(self.pieces, end)[1], end + PIECE.size
            yield entry, self.pieces[start:end]

    def without(self, kind: str) -> Tree:
        kept = [(entry, pieces) for entry, pieces in self.files() if entry.kind != kind]
        return Tree([entry for entry, _ in kept], b"".join(pieces for _, pieces in kept))

    def layout(self) -> Iterator[tuple[bytes, str, int, int]]:
        """Each chunk's name, file, offset and length."""
        for entry, pieces in self.files():
            offset = 0
            for name, length in PIECE.iter_unpack(pieces):
                if name != ZEROS:
                    yield name, entry.path, offset, length
                offset += length


def read_tree(chunk_store: ChunkStore, root: bytes) -> Tree | set[bytes]:
    """The tree, or the names of its own chunks that are lost."""
    parts: dict[bytes, bytes] = {}
    if lost := chunk_store.read(names_in(root), parts.update):
        return lost
    rows, _, pieces = b"".join(parts[name] for name in names_in(root)).partition(b"\n")
    try:
        tree = Tree(listing.parse(json.loads(rows)), pieces)
        ends = itertools.accumulate(length for _, length in PIECE.iter_unpack(pieces))
        file_ends = itertools.accumulate(entry.size for entry in tree.entries if entry.size)
        whole = all(end in ends for end in file_ends) and next(ends, None) is None  # no piece is in two files
    except (ValueError, struct.error, RecursionError):
        whole = False
    return tree if whole else set(names_in(root))


@dataclass(frozen=True)
class Manifest:
    name: str
    roots: dict[str, bytes]
    """By label."""
    packs: list[str]
    """Where its chunks were when it was written. This serves only to name a pack that goes missing."""
    about: dict[str, Any]


def write(chunk_store: ChunkStore, manifest: Manifest) -> None:
    key = chunk_store.key("manifests", manifest.name)
    roots = {label: root.hex() for label, root in manifest.roots.items()}
    body = json.dumps({**vars(manifest), "roots": roots}).encode()
    data = codec.frame("manifest", VERSION, chunk_store.codec.seal(body, key.encode()))
    chunk_store.bucket.put(key, data)
    chunk_store.written_bytes += len(data)


def read(chunk_store: ChunkStore, name: str) -> Manifest | None:
    key = chunk_store.key("manifests", name)
    if (data := chunk_store.bucket.get(key)) is None:
        return None
    body = chunk_store.codec.unseal(codec.unframe("manifest", VERSION, data, key), key.encode())
    try:
        fields = json.loads(body or b"")
        roots = {label: bytes.fromhex(root) for label, root in fields["roots"].items()}
        manifest = Manifest(fields["name"], roots, [*map(str, fields["packs"])], {**fields["about"]})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise codec.damaged(key, "it cannot be read with this key") from None
    if manifest.name != name:
        raise codec.damaged(key, "it holds another checkpoint's manifest")
    return manifest
