"""Makes a volume's folder from a backup. Everything here blocks."""

from __future__ import annotations

import os
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from torpor.checkpoints.archive.chunk_store import ChunkStore
from torpor.checkpoints.archive.fetch import WINDOW_CHUNKS, write_at
from torpor.checkpoints.chunks import codec
from torpor.checkpoints.chunks.parallel import batches
from torpor.checkpoints.chunks.recipes import PIECE, ZEROS
from torpor.features.backup.volume_index import Node
from torpor.runtime import owners


def write(chunk_store: ChunkStore, nodes: list[Node], folder: Path) -> None:
    """Write a volume's entries, without flushing.

    Contents go to one flat folder first, since a guest's paths may be of any length.
    """
    (flat := folder.with_name(".contents")).mkdir()
    contents = {node.inode: node for node in nodes if stat.S_ISREG(node.mode)}
    _fill(chunk_store, list(contents.values()), flat)
    _place(nodes, flat, folder)
    for node in contents.values():
        _set_attributes(str(flat / str(node.inode)), node)
    shutil.rmtree(flat)


def _fill(chunk_store: ChunkStore, nodes: list[Node], flat: Path) -> None:
    def layout() -> Iterator[tuple[bytes, str, int]]:
        for node in nodes:
            with open(path := str(flat / str(node.inode)), "xb") as file:
                file.truncate(node.size)
            offset = 0
            for name, length in PIECE.iter_unpack(node.pieces):
                if name != ZEROS:
                    yield name, path, offset
                offset += length

    def take(chunks: dict[bytes, bytes]) -> None:
        for name, chunk in chunks.items():
            for path, offset in wanted[name]:
                write_at(path, offset, chunk)

    wanted: dict[bytes, list[tuple[str, int]]] = defaultdict(list)
    for window in batches(layout(), WINDOW_CHUNKS):
        wanted.clear()
        for name, path, offset in window:
            wanted[name].append((path, offset))
        if lost := chunk_store.read(wanted, take):
            raise codec.damaged("a volume in the backup", chunk_store.explain_loss(lost))


def _place(nodes: list[Node], flat: Path, folder: Path) -> None:
    levels: list[tuple[int, Node]] = []

    def leave(depth: int) -> None:
        while len(levels) > depth:
            descriptor, node = levels.pop()
            try:
                _set_attributes(f"/proc/self/fd/{descriptor}/.", node)
            finally:
                os.close(descriptor)

    try:
        for node in nodes:
            leave(node.depth)
            if "/" in node.name or len(levels) != node.depth:
                raise codec.damaged("a volume in the backup", f"the entry {node.name[:80]!r} is not allowed")
            path = f"/proc/self/fd/{levels[-1][0]}/{node.name}" if levels else str(folder)
            if stat.S_ISDIR(node.mode):
                os.mkdir(path, 0o700)
                levels.append((os.open(path, os.O_PATH), node))
            elif stat.S_ISREG(node.mode):
                os.link(flat / str(node.inode), path)
            elif stat.S_ISLNK(node.mode):
                os.symlink(node.target, path)
                _set_attributes(path, node)
            elif stat.S_ISFIFO(node.mode) or stat.S_ISSOCK(node.mode):
                os.mknod(path, node.mode)
                _set_attributes(path, node)
    finally:
        leave(0)


def _set_attributes(path: str, node: Node) -> None:
    for name, value in node.attributes.items():
        os.setxattr(path, name, bytes.fromhex(value))
    if not os.geteuid():
        os.chown(path, node.uid, node.gid, follow_symlinks=False)
    elif stat.S_ISREG(node.mode) or stat.S_ISDIR(node.mode):
        owners.store(path, node.uid, node.gid)
    os.utime(path, ns=(node.mtime_ns, node.mtime_ns), follow_symlinks=False)
    if not stat.S_ISLNK(node.mode):
        os.chmod(path, stat.S_IMODE(node.mode))
