"""Adds a guest's changes to the tree of its layer.

The layer takes only what behaves there just as it did in the writable layer. All else stays in a tar, which
the next guest unpacks: hard links, which a write would part; extended attributes and long names, which gVisor
cannot read from EROFS; large holes, which a write would fill; and what is past the layer's share of the disk.
"""

from __future__ import annotations

import re
import stat
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from torpor.guest.trees import layer, tar
from torpor.guest.trees.tar import Parts
from torpor.images import erofs
from torpor.images.erofs import BLOCK
from torpor.images.saved import changes
from torpor.images.saved.changes import OPAQUE, WHITEOUT, Change
from torpor.images.tree import Node
from torpor.units import MIB

_MAX_NODES = 1_000_000
_NODE_BYTES = 256  # an inode, and its entry in a folder
_MAX_NAME = 120  # see `erofs.write`
_C_LIBRARY = re.compile(rb"libc\.so\.6|ld-musl-.*\.so\.1")  # see `guest.libc_layer`
_KINDS = {tar.FILE: stat.S_IFREG, tar.FOLDER: stat.S_IFDIR, tar.SYMLINK: stat.S_IFLNK}
_FILE_COST = 64 << 10  # a file takes about as long to unpack and save as this many bytes do
_LEAST_COST = 32 * MIB


def is_worthwhile(found: Sequence[Change], image_bytes: int) -> bool:
    """Whether a first layer saves more than it costs, which is a copy of the image."""
    cost = sum(_FILE_COST + change.end - change.data for change in found)
    return cost >= max(_LEAST_COST, image_bytes // 8)


def is_whiteout(node: Node) -> bool:
    return stat.S_ISCHR(node.mode)


def rounded(size: int) -> int:
    return size + -size % BLOCK


class Folding:
    """Changes the tree at `root`, which lies over `image`.

    Afterwards `new` has the tar's member for each file that the layer has gained, and `rest` gives the
    others. Unless it `fits`, the folders and links alone are too many, and the tree is of no use.
    """

    def __init__(
        self, root: Node, image: erofs.Reader, file: BinaryIO, found: Sequence[Change], disk_mb: int
    ) -> None:
        self.root, self.new = root, dict[Node, Change]()
        self._image, self._file, self._found, self._disk_bytes = image, file, found, disk_mb * MIB
        self._folders: dict[Parts, tuple[Node, dict[bytes, int]]] = {(): (root, image.children(image.root))}
        self._linked = {tar.split(change.link) for change in found if change.kind == tar.HARD_LINK}
        self._left: set[Change] = set()
        self._hidden: dict[Parts, None] = {}  # paths of the image whose names are too long for a whiteout
        for change in found:
            self._apply(change)
        self.fits = self._keep_to_limit()

    def rest(self) -> Iterator[bytes]:
        """The tar of what the layer did not take, with the folders above it, whose times it would change."""
        folders = {change.parts for change in self._found if change.kind == tar.FOLDER}
        above: set[Parts] = set()
        for parts in (*(change.parts for change in self._left), *self._hidden):
            while parts and (parts := parts[:-1]) in folders and parts not in above:
                above.add(parts)
        yield layer.header()
        yield from map(layer.whiteout, self._hidden)
        wanted = (c for c in self._found if c in self._left or (c.kind == tar.FOLDER and c.parts in above))
        yield from changes.as_tar(self._file, wanted)
        yield tar.END

    def _apply(self, change: Change) -> None:
        parts = change.parts
        if change.kind == OPAQUE and parts in self._folders:
            self._hide_below(parts)
        elif not parts or len(parts[-1]) > _MAX_NAME or parts[:-1] not in self._folders:
            self._left.add(change)
        elif change.kind == tar.FOLDER:
            self._add_folder(change)
        elif change.kind != WHITEOUT and self._is_plain(change):
            self._folders[parts[:-1]][0].children[parts[-1]] = node = _node(change)
            if change.kind == tar.FILE:
                self.new[node] = change
        else:
            self._leave(change)

    def _is_plain(self, change: Change) -> bool:
        if change.kind not in (tar.FILE, tar.SYMLINK) or change.has_xattrs or change.mtime_ns < 0:
            return False
        if change.parts in self._linked or _C_LIBRARY.fullmatch(change.parts[-1]):
            return False
        holes = change.size - (change.end - change.data)
        return holes <= self._disk_bytes // 16 and changes.extents(self._file, change) is not None

    def _add_folder(self, change: Change) -> None:
        (parent, below), name = self._folders[change.parts[:-1]], change.parts[-1]
        former, node = parent.children.get(name), _node(change)
        parent.children[name] = node
        self._folders[change.parts] = node, self._image.children(below[name]) if name in below else {}
        if former and former.is_folder:
            node.children = former.children
        elif former:
            self._hide_below(change.parts)
        if change.has_xattrs or change.mtime_ns < 0:
            self._left.add(change)

    def _hide_below(self, parts: Parts) -> None:
        """Empty a folder. EROFS cannot mark it opaque, so each of the image's entries gets a whiteout."""
        node, below = self._folders[parts]
        node.children = {name: Node(stat.S_IFCHR) for name in below if len(name) <= _MAX_NAME}
        self._hidden |= {(*parts, name): None for name in below if len(name) > _MAX_NAME}

    def _leave(self, change: Change) -> None:
        """Clear a path, and leave to the tar whatever is to be there."""
        (parent, below), name = self._folders[change.parts[:-1]], change.parts[-1]
        parent.children.pop(name, None)
        if name in below:
            parent.children[name] = Node(stat.S_IFCHR)
        if change.kind != WHITEOUT:
            self._left.add(change)

    def _keep_to_limit(self) -> bool:
        """Leave the largest new files to the tar, since the layer does not count against the guest's disk."""
        nodes = {node for _, node in self.root.walk()}
        self.new = {node: change for node, change in self.new.items() if node in nodes}
        used = sum(_NODE_BYTES + (BLOCK if node.is_folder else rounded(len(node.data))) for node in nodes)
        if (room := self._disk_bytes // 2 - used) < 0 or len(nodes) > _MAX_NODES:
            return False
        for node, change in sorted(self.new.items(), key=lambda item: item[1].size):
            if (room := room - rounded(change.size)) < 0:
                del self.new[node]
                self._leave(change)
        return True


def _node(change: Change) -> Node:
    seconds, nanoseconds = divmod(max(0, change.mtime_ns), 10**9)
    link = change.link if change.kind == tar.SYMLINK else b""
    node = Node(_KINDS[change.kind] | change.mode, change.uid, change.gid, seconds, link)
    node.nanoseconds = nanoseconds
    return node
