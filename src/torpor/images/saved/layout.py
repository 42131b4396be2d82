"""A layer's file: zeros where the image is, but for one block; then files' contents; then inodes and folders.

This is a stored format, since a checkpoint's memory has these offsets in it. A file that has not changed
keeps its place from one layer to the next, so the flat copy of one is cheaply made into that of the other.
"""

from __future__ import annotations

import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Protocol

from torpor.errors import DamagedError
from torpor.guest.trees import layer, tar
from torpor.images import erofs
from torpor.images.erofs import BLOCK
from torpor.images.saved import changes
from torpor.images.saved.changes import CHUNK, Change
from torpor.images.saved.folding import is_whiteout, rounded
from torpor.images.tree import Extent, Node, folder, split

_PLACE = split(layer.MOUNTED_AT)
_CRC32C = 0x82F63B78

Read = Callable[[int, int], bytes]
"""Like `os.pread`, without the descriptor."""


class Output(Protocol):
    size: int

    def add(self, chunk: bytes) -> None: ...

    def add_zeros(self, length: int) -> None: ...


class Layout:
    """The layers over one image."""

    def __init__(self, image: Path) -> None:
        self._image, self._size = image, rounded(image.stat().st_size)
        with erofs.opened(image) as reader:
            self._first, self._slot = reader.first, reader.find(_PLACE)
            self._at = self._first + self._slot * erofs.SLOT
            self._block = reader.pread(BLOCK, self._at - self._at % BLOCK)

    def read(self, pread: Read | None) -> Node:
        """The tree of a layer, or that of none. A file's `data` says where it is in the layer."""
        return folder() if pread is None else erofs.Reader(self._image, pread).tree(self._slot)

    def as_tar(self, pread: Read) -> Iterator[bytes]:
        """A layer for a guest that cannot mount it."""
        yield layer.header()
        for parts, node in self.read(pread).walk():
            kind = tar.KINDS.get(stat.S_IFMT(node.mode), tar.FILE)
            member = tar.Member(parts, kind, stat.S_IMODE(node.mode), node.uid, node.gid)
            member.mtime_ns, member.records = node.mtime * 10**9 + node.nanoseconds, layer.records_of(parts)
            if is_whiteout(node):
                yield layer.whiteout(parts)
            elif isinstance(node.data, Extent):
                member.size, end = node.data.size, node.data.offset + node.data.size
                yield tar.encode(member)
                yield from (pread(min(CHUNK, end - at), at) for at in range(node.data.offset, end, CHUNK))
                yield tar.padding(member.size)
            elif parts:
                member.link = node.data
                yield tar.encode(member)
        yield tar.END

    def write(
        self, root: Node, new: dict[Node, Change], file: BinaryIO, output: Output, keep: Callable[[int], None]
    ) -> None:
        """Write a layer. `new` files are in the tar `file`, and `keep` appends bytes of the former layer."""
        nodes = [node for _, node in root.walk()]
        places, end = self._place(nodes, new)
        root_inode, metadata = self._metadata(nodes, places, new, end)
        output.add_zeros(self._at - self._at % BLOCK)
        output.add(self._with_root(root_inode))
        for node, offset in sorted(places.items(), key=lambda item: item[1]):
            output.add_zeros(offset - output.size)
            if node in new:
                _add_file(file, new[node], output)
            else:
                keep(rounded(len(node.data)))
        output.add_zeros(end - output.size)
        pending = bytearray()
        for part in metadata:
            pending += part.ljust(rounded(len(part)), b"\0")
            while len(pending) >= CHUNK:
                output.add(bytes(pending[:CHUNK]))
                del pending[:CHUNK]
        if pending:
            output.add(bytes(pending))

    def _place(self, nodes: list[Node], new: dict[Node, Change]) -> tuple[dict[Node, int], int]:
        """Each file's offset, and the end of them all. New ones go into the gaps between those that stay."""
        places = {node: node.data.offset for node in nodes if isinstance(node.data, Extent)}
        gaps, end = [], self._size
        for node, offset in sorted(places.items(), key=lambda item: item[1]):
            if offset < end:
                raise DamagedError("two files of its layer overlap", code="checkpoint_damaged")
            gaps.append((end, offset))
            end = offset + rounded(len(node.data))
        gaps.reverse()
        for node, change in sorted(new.items(), key=lambda item: item[1].size > CHUNK):
            size = rounded(change.size)
            while gaps and gaps[-1][1] - gaps[-1][0] < size:
                gaps.pop()
            if size and gaps:
                places[node], gaps[-1] = gaps[-1][0], (gaps[-1][0] + size, gaps[-1][1])
            elif size:
                places[node], end = end, end + size
        return places, end

    def _metadata(
        self, nodes: list[Node], places: dict[Node, int], new: dict[Node, Change], start: int
    ) -> tuple[bytes, list[bytes]]:
        """The root's inode, and what goes at `start` in whole blocks: the inodes, each folder and link."""
        root, *others = nodes
        first = (start - self._first) // erofs.SLOT
        slots = {root: self._slot} | {node: first + 2 * index for index, node in enumerate(others)}
        parents = {root: root} | {child: node for node in nodes for child in node.children.values()}
        end, inodes, contents = start + rounded(2 * erofs.SLOT * len(others)), [], []
        for node in nodes:
            size, place = new[node].size if node in new else len(node.data), places.get(node, 0)
            if node not in places and (data := erofs.contents(node, parents[node], slots)):
                size, place, end = len(data), end, end + rounded(len(data))
                contents.append(data)
            links = 2 + sum(child.is_folder for child in node.children.values()) if node.is_folder else 1
            if node is root:  # which only root may enter, since it still shows what has been deleted
                inodes.append(erofs.compact_inode(stat.S_IFDIR | 0o700, size, place // BLOCK))
            else:
                inodes.append(erofs.inode(node, size, place // BLOCK, len(inodes), links))
        return inodes[0], [b"".join(inodes[1:]), *contents]

    def _with_root(self, inode: bytes) -> bytes:
        """The image's block with the layer's root in it.

        The superblock's CRC may cover that block. The inode's four spare bytes cancel the change to it.
        """
        start = self._at % BLOCK
        former, crc = self._block[start : start + len(inode)], 0
        for old, byte in zip(former[:-4], inode[:-4], strict=True):
            crc ^= old ^ byte
            for _ in range(8):
                crc = crc >> 1 ^ _CRC32C * (crc & 1)
        spare = (crc ^ int.from_bytes(former[-4:], "little")).to_bytes(4, "little")
        return self._block[:start] + inode[:-4] + spare + self._block[start + len(inode) :]


def _add_file(file: BinaryIO, change: Change, output: Output) -> None:
    start = output.size
    for offset, length, place in changes.extents(file, change) or ():
        output.add_zeros(max(0, start + offset - output.size))
        for chunk in changes.chunks(file, place, place + length):
            is_last = output.size + len(chunk) == start + change.size
            output.add(chunk + bytes(-change.size % BLOCK) if is_last else chunk)
    output.add_zeros(start + rounded(change.size) - output.size)
