"""A volume in a backup: an index of its entries, with the names of each file's chunks.

The archive's own listing has no owners, times or hard links, and bounds depth and count. So a volume is
stored as a tree of two files: that index, and `data`, which only keeps the chunks from being collected.
"""

from __future__ import annotations

import base64
import json
from typing import NamedTuple

from torpor.checkpoints.archive import manifests
from torpor.checkpoints.archive.chunk_store import ChunkStore
from torpor.checkpoints.archive.listing import Entry
from torpor.checkpoints.archive.manifests import Tree
from torpor.checkpoints.chunks import codec
from torpor.checkpoints.chunks.chunker import MAX_CHUNK
from torpor.checkpoints.chunks.recipes import PIECE, ZEROS

OWNER_ATTRIBUTE = "user.torpor.owner"


class Node(NamedTuple):
    """One entry of a volume. Entries are listed depth first, each folder before what it holds."""

    depth: int
    name: str
    mode: int  # with the kind of file
    uid: int
    gid: int
    mtime_ns: int
    size: int
    inode: int  # equal for hard links
    ctime_ns: int  # by which the next backup sees that it has not changed; 0 if that is not sure
    target: str
    attributes: dict[str, str]  # extended, in hex
    pieces: bytes  # a `PIECE` for each chunk or hole


def store(chunk_store: ChunkStore, nodes: list[Node]) -> bytes:
    """Store the index, and return its root. The files' chunks are stored already."""
    rows = [(*node[:-1], base64.b64encode(node.pieces).decode()) for node in nodes]
    index = json.dumps(rows, separators=(",", ":")).encode()
    parts = [index[start : start + MAX_CHUNK] for start in range(0, len(index), MAX_CHUNK)]
    pieces, size = bytearray().join(PIECE.pack(chunk_store.codec.name(part), len(part)) for part in parts), 0
    for node in nodes:
        for name, length in PIECE.iter_unpack(node.pieces):
            if name != ZEROS:
                pieces += PIECE.pack(name, length)
                size += length
    entries = [Entry("", "folder"), Entry("index", "file", len(index)), Entry("data", "file", size)]
    own = Tree(entries, bytes(pieces)).parts()
    chunk_store.write((chunk_store.codec.name(part), part) for part in (*parts, *own))
    return b"".join(map(chunk_store.codec.name, own))


def load(chunk_store: ChunkStore, root: bytes) -> list[Node]:
    tree, parts = manifests.read_tree(chunk_store, root), dict[bytes, bytes]()
    if not isinstance(tree, Tree):
        raise codec.damaged("a volume in the backup", chunk_store.explain_loss(tree))
    names = [name for name, path, _, _ in tree.layout() if path == "index"]
    if lost := chunk_store.read(names, parts.update):
        raise codec.damaged("a volume in the backup", chunk_store.explain_loss(lost))
    rows = json.loads(b"".join(parts[name] for name in names))
    return [Node._make((*row[:-1], base64.b64decode(row[-1]))) for row in rows]
