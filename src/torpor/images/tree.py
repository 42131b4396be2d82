"""A file system held in memory, whose file contents stay where they were found.

Archives are applied to this tree and never to the host's disk. So no name in them can reach a host
file, and owners, modes and devices need no privilege.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torpor.errors import DamagedError, InvalidError

Parts = tuple[bytes, ...]

_MAX_LINKS = 40
_MAX_NAME = 255
MAX_PATH = 4095
_READ_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Extent:
    """A file's contents, as a range of another file."""

    path: Path
    offset: int
    size: int

    def __len__(self) -> int:
        return self.size

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb", buffering=0) as file:
            position, end = self.offset, self.offset + self.size
            while position < end:
                chunk = os.pread(file.fileno(), min(_READ_BYTES, end - position), position)
                if not chunk:
                    raise DamagedError(f"{self.path} is cut off", code="image_damaged")
                position += len(chunk)
                yield chunk


@dataclass(slots=True, eq=False)
class Node:
    """One inode. A hard link is the same node under a second name."""

    mode: int
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    data: Extent | bytes = b""  # a file's contents or a link's target
    device: int = 0
    xattrs: dict[str, bytes] = field(default_factory=dict)
    children: dict[bytes, Node] = field(default_factory=dict)
    nanoseconds: int = 0  # of `mtime`

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def chunks(self) -> Iterator[bytes]:
        return self.data.chunks() if isinstance(self.data, Extent) else iter([self.data])

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def walk(self, parts: Parts = ()) -> Iterator[tuple[Parts, Node]]:
        """This node and all below it, parents first and in the order of their names."""
        stack = [(parts, self)]
        while stack:
            parts, node = stack.pop()
            yield parts, node
            stack += [((*parts, name), node.children[name]) for name in sorted(node.children, reverse=True)]


def folder(uid: int = 0, gid: int = 0, permissions: int = 0o755) -> Node:
    return Node(stat.S_IFDIR | permissions, uid, gid)


def split(path: str | bytes) -> Parts:
    return tuple(part for part in os.fsencode(path).split(b"/") if part not in (b"", b"."))


def show(parts: Parts) -> str:
    """A path for a message. Its bytes came from an archive, so it is cut short and escaped."""
    return repr("/" + b"/".join(parts)[:200].decode(errors="replace"))


class Tree:
    def __init__(self, root: Node | None = None) -> None:
        self.root = root or folder()

    def resolve(self, parts: Parts, *, follow: bool = True) -> Parts:
        """The path without links, as a process confined to this tree would see it. It need not exist."""
        names: list[bytes] = []
        nodes: list[Node | None] = [self.root]
        pending = list(reversed(parts))
        links = 0
        while pending:
            name = pending.pop()
            if name == b"..":
                if names:
                    del names[-1], nodes[-1]
                continue
            node = nodes[-1].children.get(name) if nodes[-1] else None
            if node and stat.S_ISLNK(node.mode) and (follow or pending):
                if (links := links + 1) > _MAX_LINKS:
                    raise InvalidError(f"the links in {show(parts)} form a loop", code="archive_invalid")
                target = node.read()
                if target.startswith(b"/"):
                    del names[:], nodes[1:]
                pending += reversed(split(target))
            else:
                names.append(name)
                nodes.append(node)
        if any(len(name) > _MAX_NAME or b"\0" in name for name in names) or len(b"/".join(names)) > MAX_PATH:
            raise InvalidError(f"{show(parts)} is not a path that Linux allows", code="archive_invalid")
        return tuple(names)

    def find(self, parts: Parts, *, follow: bool = True) -> Node | None:
        node = self.root
        for name in self.resolve(parts, follow=follow):
            if name not in node.children:
                return None
            node = node.children[name]
        return node

    def make_folders(self, resolved: Parts) -> Node:
        node = self.root
        for depth, name in enumerate(resolved, 1):
            node = node.children.get(name) or node.children.setdefault(name, folder())
            if not node.is_folder:
                raise InvalidError(f"{show(resolved[:depth])} is not a folder", code="archive_invalid")
        return node

    def put(self, resolved: Parts, node: Node) -> None:
        """Replace what is at the path, except that a folder over a folder keeps what was in it."""
        if not resolved:
            if not node.is_folder:
                raise InvalidError("the archive's root is not a folder", code="archive_invalid")
            node.children, self.root = self.root.children, node
            return
        siblings = self.make_folders(resolved[:-1]).children
        if node.is_folder and (former := siblings.get(resolved[-1])):
            node.children = former.children
        siblings[resolved[-1]] = node
