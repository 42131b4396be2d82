"""Reads a volume into a backup, while a guest may be changing it. It follows no link, and it blocks."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from torpor import durable
from torpor.checkpoints.archive.chunk_store import ChunkStore
from torpor.checkpoints.chunks import chunker
from torpor.checkpoints.chunks.recipes import PIECE, ZEROS
from torpor.features.backup.volume_index import OWNER_ATTRIBUTE, Node
from torpor.runtime import owners

MAX_DEPTH = 500  # each level holds a descriptor

_MAX_HOLE = 1 << 31
_CLOCK_TICK_SECONDS = 0.02  # file times are as coarse as the kernel's tick
_GONE = (errno.ENOENT, errno.ESTALE)


class VolumeReader:
    def __init__(self, chunk_store: ChunkStore, folder: Path, former: Iterable[Node] = ()) -> None:
        """Prepare to read `folder`, skipping files that match the `former` nodes and are still stored."""
        self._chunks, self._folder = chunk_store, folder
        self._known = {node.inode: node for node in former if node.ctime_ns and self._is_stored(node)}
        self._settled_before = 0
        self.nodes: list[Node] = []
        self.unread: list[str] = []

    def _is_stored(self, node: Node) -> bool:
        return all(
            name == ZEROS or self._chunks.sound_pack(name) for name, _ in PIECE.iter_unpack(node.pieces)
        )

    def read(self) -> bool:
        """Store what has changed. True if the volume is just as the last call found it."""
        before, self.nodes, self.unread = self.nodes, [], []
        self._settled_before = time.time_ns()
        time.sleep(_CLOCK_TICK_SECONDS)
        durable.sync_disk(self._folder)  # after which a write through a mapping changes the file's times too
        self._chunks.write(self._walk())
        return [node._replace(ctime_ns=0) for node in before] == [n._replace(ctime_ns=0) for n in self.nodes]

    def _walk(self) -> Iterator[tuple[bytes, bytes]]:
        levels = [(os.open(self._folder.parent, os.O_PATH), "", iter([self._folder.name]))]
        try:
            while levels:
                if (name := next(levels[-1][2], None)) is None:
                    os.close(levels.pop()[0])
                    continue
                descriptor = -1
                try:
                    descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=levels[-1][0])
                    node = _describe(descriptor, len(levels) - 1, name)
                    if stat.S_ISREG(node.mode):
                        yield from self._read_file(descriptor, node)
                        continue
                    self.nodes.append(node)
                    if stat.S_ISDIR(node.mode):
                        if len(levels) > MAX_DEPTH:
                            raise OSError(errno.ELOOP, f"it is more than {MAX_DEPTH} folders deep")
                        levels.append((descriptor, name, iter(sorted(os.listdir(_link(descriptor))))))
                        descriptor = -1
                except OSError as error:
                    if error.errno not in _GONE:
                        path = "/".join([*(level[1] for level in levels[2:]), name])
                        self.unread.append(f"{path[:200]} ({error.strerror})")
                finally:
                    if descriptor >= 0:
                        os.close(descriptor)
        finally:
            for descriptor, _, _ in levels:
                os.close(descriptor)

    def _read_file(self, descriptor: int, node: Node) -> Iterator[tuple[bytes, bytes]]:
        known = self._known.get(node.inode)
        if known and (known.ctime_ns, known.size) == (node.ctime_ns, node.size):
            self.nodes.append(node._replace(pieces=known.pieces))
            return
        pieces = bytearray()
        with open(_link(descriptor), "rb", buffering=0) as file:
            for piece in _cut(file.fileno(), node.size):
                if isinstance(piece, int):
                    pieces += PIECE.pack(ZEROS, piece)
                else:
                    pieces += PIECE.pack(name := self._chunks.codec.name(piece), len(piece))
                    yield name, piece
        settled = node.ctime_ns < self._settled_before
        self.nodes.append(node._replace(pieces=bytes(pieces), ctime_ns=node.ctime_ns if settled else 0))
        self._known[node.inode] = self.nodes[-1]


def _link(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def _describe(descriptor: int, depth: int, name: str) -> Node:
    status, attributes = os.fstat(descriptor), {}
    owner = (0, 0) if os.geteuid() else (status.st_uid, status.st_gid)
    if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
        owner = owners.stored(_link(descriptor)) if os.geteuid() else owner
        for attribute in os.listxattr(_link(descriptor)):
            if attribute.startswith("user.") and attribute != OWNER_ATTRIBUTE:
                attributes[attribute] = os.getxattr(_link(descriptor), attribute).hex()
    return Node(
        *(depth, name, status.st_mode, *owner, status.st_mtime_ns),
        size=status.st_size if stat.S_ISREG(status.st_mode) else 0,
        inode=status.st_ino,
        ctime_ns=status.st_ctime_ns if stat.S_ISREG(status.st_mode) else 0,
        target=os.readlink("", dir_fd=descriptor) if stat.S_ISLNK(status.st_mode) else "",
        attributes=attributes,
        pieces=b"",
    )


def _cut(descriptor: int, size: int) -> Iterator[bytes | int]:
    """Chunks and the lengths of holes, to `size` bytes in all. A hole is not read, however large it is."""
    done = 0
    while done < size:
        data = durable.next_data(descriptor, done)
        if (hole := min(size if data is None else data, size) - done) > 0:
            yield min(hole, _MAX_HOLE)
            done += min(hole, _MAX_HOLE)
            continue
        end = min(max(os.lseek(descriptor, done, os.SEEK_HOLE), done + 1), size)
        spans = ((start, min(chunker.BLOCK, end - start)) for start in range(done, end, chunker.BLOCK))
        for batch in chunker.cut(os.pread(descriptor, n, start).ljust(n, b"\0") for start, n in spans):
            yield from batch
        done = end
