"""Reads and writes uncompressed EROFS (https://docs.kernel.org/filesystems/erofs.html).

`mkfs.erofs` 1.5 takes only a folder on disk, which an ordinary user cannot fill with other owners'
files. The writer keeps to what gVisor reads: no inline data and no extended attributes. The same tree
always gives the same bytes.
"""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from torpor.errors import DamagedError
from torpor.images.tree import Extent, Node, Parts, Tree

BLOCK = 4096
SLOT = 32  # an inode takes one or two, and is known by the number of its first

_MAGIC = 0xE0F5E1E2
_SUPER_AT = 1024
# magic, checksum, features, block bits, slots, root, inodes, time, nanoseconds, blocks, first inode block
_SUPER = struct.Struct("<IIIBBHQQIII")
_COMPACT = struct.Struct("<HHHHI4xIIHH4x")  # format, xattrs, mode, links, size, block, number, uid, gid
# format, xattrs, mode, size, block or device, number, uid, gid, time, nanoseconds, links
_EXTENDED = struct.Struct("<HHH2xQIIIIQII16x")
_ENTRY = struct.Struct("<QHBx")  # inode, name's offset, type
_PLAIN, _INLINE = 0, 2
_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFLNK)
_TYPES = {kind: number for number, kind in enumerate(_KINDS, 1)}
_GVISOR_LAST_NAME = 255
_MAX_HELD_BYTES = 1 << 30


def _is_device(mode: int) -> bool:
    return stat.S_ISCHR(mode) or stat.S_ISBLK(mode)


def _folder_blocks(entries: dict[bytes, Node], slots: dict[Node, int]) -> Iterator[tuple[bytes, bytes]]:
    """Each block of a folder's listing, unpadded, with the last name in it."""
    groups: list[list[bytes]] = [[]]
    used = 0
    for name in sorted(entries):
        if (used := used + _ENTRY.size + len(name)) > BLOCK:
            groups.append([])
            used = _ENTRY.size + len(name)
        groups[-1].append(name)
    for names in groups:
        head, offset = bytearray(), _ENTRY.size * len(names)
        for name in names:
            head += _ENTRY.pack(slots[entries[name]], offset, _TYPES[stat.S_IFMT(entries[name].mode)])
            offset += len(name)
        yield bytes(head) + b"".join(names), names[-1]


def contents(node: Node, parent: Node, slots: dict[Node, int]) -> bytes:
    """A folder's listing, or what any other node holds."""
    if not node.is_folder:
        return node.read()
    return _listing(_folder_blocks({b".": node, b"..": parent, **node.children}, slots))


def _listing(blocks: Iterable[tuple[bytes, bytes]]) -> bytes:
    *full, last = (data for data, _ in blocks)
    return b"".join(data.ljust(BLOCK, b"\0") for data in full) + last


def inode(node: Node, size: int, block: int, number: int, links: int) -> bytes:
    """An inode of two slots, whose data begins at this block."""
    place, owner = node.device if _is_device(node.mode) else block if size else 0, (node.uid, node.gid)
    return _EXTENDED.pack(1, 0, node.mode, size, place, number, *owner, node.mtime, node.nanoseconds, links)


def compact_inode(mode: int, size: int, block: int) -> bytes:
    """An inode of one slot, which root owns. Its last four bytes mean nothing."""
    return _COMPACT.pack(0, 0, mode, 2, size, block, 0, 0, 0)


def write(tree: Tree, target: Path) -> list[Parts]:
    """Write the image. Returns the folders that gVisor will fail to list.

    gVisor counts a block's padding into its last name and refuses more than 255 bytes, which two
    neighbouring names of over 120 bytes can bring about.
    """
    paths: dict[Node, Parts] = {}
    parents = {tree.root: tree.root}
    links: Counter[Node] = Counter()
    for parts, node in tree.root.walk():
        paths.setdefault(node, parts)
        subfolders = [child for child in node.children.values() if child.is_folder]
        parents.update(dict.fromkeys(subfolders, node))
        links[node] += 2 + len(subfolders) if node.is_folder else 1
    slots = {node: (BLOCK + index * _EXTENDED.size) // SLOT for index, node in enumerate(paths)}
    block = 1 + -(-len(paths) * _EXTENDED.size // BLOCK)
    inodes = bytearray()
    unlistable = []
    with target.open("wb") as file:
        for number, (node, parts) in enumerate(paths.items(), 1):
            size, chunks = len(node.data), node.chunks()
            if node.is_folder:
                blocks = list(_folder_blocks({b".": node, b"..": parents[node], **node.children}, slots))
                if any(BLOCK - len(data) + len(last) > _GVISOR_LAST_NAME for data, last in blocks[:-1]):
                    unlistable.append(parts)
                listing = _listing(blocks)
                size, chunks = len(listing), iter([listing])
            inodes += inode(node, size, block, number, links[node])
            if size:
                file.seek(block * BLOCK)
                file.writelines(chunks)
                block += -(-size // BLOCK)
        file.truncate(block * BLOCK)
        file.seek(_SUPER_AT)
        file.write(_SUPER.pack(_MAGIC, 0, 0, 12, 0, slots[tree.root], len(paths), 0, 0, block, 0))
        file.seek(BLOCK)
        file.write(inodes)
    return unlistable


def _entries(listing: bytes) -> Iterator[tuple[bytes, int]]:
    for start in range(0, len(listing), BLOCK):
        block = listing[start : start + BLOCK]
        heads = list(_ENTRY.iter_unpack(block[: _ENTRY.unpack_from(block)[1]]))
        for (slot, begin, _), end in zip(heads, [head[1] for head in heads[1:]] + [BLOCK], strict=True):
            if (name := block[begin:end].partition(b"\0")[0]) not in (b".", b".."):
                yield name, slot


class Reader:
    """Reads the image at `path` through `pread`, which is like `os.pread`, or a layer that lies over it."""

    def __init__(self, path: Path, pread: Callable[[int, int], bytes]) -> None:
        self._path, self.pread = path, pread
        with self._damage_reported(), path.open("rb") as file:
            header = _SUPER.unpack(os.pread(file.fileno(), _SUPER.size, _SUPER_AT))
            magic, _, _, bits, _, self.root, _, self._built, _, _, first = header
            if magic != _MAGIC or 1 << bits != BLOCK:
                raise ValueError("it is not EROFS with 4 KiB blocks")
        self.first: int = first * BLOCK  # where the slots are counted from

    def find(self, parts: Parts) -> int:
        """The slot of a path that has no link in it."""
        slot: int = self.root
        with self._damage_reported():
            for name in parts:
                slot = self.children(slot)[name]
        return slot

    def children(self, slot: int) -> dict[bytes, int]:
        """The slots of what a folder holds, by name. Anything else holds nothing."""
        with self._damage_reported():
            return dict(_entries(node.read())) if (node := self._node(slot)).is_folder else {}

    def tree(self, root: int) -> Node:
        """The folder at this slot and all below it, with files' contents left where they are."""
        with self._damage_reported():
            nodes = {root: self._node(root)}
            pending = [nodes[root]]
            while pending:
                parent = pending.pop()
                listing, parent.data = parent.read(), b""
                for name, slot in _entries(listing):
                    if slot not in nodes:
                        nodes[slot] = self._node(slot)
                        if nodes[slot].is_folder:
                            pending.append(nodes[slot])
                    elif nodes[slot].is_folder:
                        raise ValueError("a folder has two parents")
                    parent.children[name] = nodes[slot]
        return nodes[root]

    def _node(self, slot: int) -> Node:
        raw = self.pread(_EXTENDED.size, at := self.first + slot * SLOT)
        if extended := raw[0] & 1:
            form, xattrs, mode, size, place, _, uid, gid, mtime, nanoseconds, _ = _EXTENDED.unpack(raw)
        else:
            form, xattrs, mode, _, size, place, _, uid, gid = _COMPACT.unpack_from(raw)
            mtime, nanoseconds = self._built, 0
        layout = form >> 1 & 7
        if xattrs or layout not in (_PLAIN, _INLINE):
            raise ValueError("it uses compression or extended attributes")
        node = Node(mode, uid, gid, mtime, nanoseconds=nanoseconds)
        tail = size % BLOCK if layout == _INLINE else 0
        if _is_device(mode):
            node.device = place
        elif stat.S_ISREG(mode) and not tail:
            node.data = Extent(self._path, place * BLOCK, size) if size else b""
        elif size > _MAX_HELD_BYTES:
            raise ValueError("a folder or a link is too large")
        elif size:
            node.data = self.pread(size - tail, place * BLOCK) if size > tail else b""
            node.data += self.pread(tail, at + (_EXTENDED.size if extended else _COMPACT.size))
        return node

    @contextlib.contextmanager
    def _damage_reported(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, struct.error) as error:
            raise DamagedError(
                f"cannot read the image {self._path}: {error}", code="image_damaged"
            ) from error


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Reader]:
    with path.open("rb") as file:
        yield Reader(path, functools.partial(os.pread, file.fileno()))


def read(path: Path) -> Tree:
    """The tree of an image that Torpor made, with contents left in the file."""
    with opened(path) as reader:
        return Tree(reader.tree(reader.root))
