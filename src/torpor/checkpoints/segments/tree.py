"""The records that describe a writable layer, and the tree of files that they add up to."""

from __future__ import annotations

import base64
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field, field_validator

from torpor.guest.autosave.wire import DIGEST_BYTES, HOLE, block_count
from torpor.guest.trees.tar import KINDS, Parts

_U32 = Annotated[int, Field(ge=0, lt=1 << 32)]
_U63 = Annotated[int, Field(ge=0, lt=1 << 63)]
_Bytes = Annotated[str, Field(pattern=r"^[\x00-\xff]*$")]  # as Latin-1


class Record(BaseModel):
    """What is at one path. With neither `inode` nor `whiteout`, the path has been removed."""

    path: _Bytes
    whiteout: bool = False  # the image's file of that name has been removed
    inode: _U63 | None = None  # paths with the same number are hard links, and its latest record holds
    patch: bool = False  # a folder keeps what it held, and a file the blocks that are not listed
    mode: Annotated[int, Field(ge=0, lt=1 << 16)] = stat.S_IFREG
    uid: _U32 = 0
    gid: _U32 = 0
    mtime: Annotated[int, Field(gt=-(1 << 96), lt=1 << 96)] = 0  # nanoseconds
    xattrs: dict[_Bytes, _Bytes] = Field(default_factory=dict)
    opaque: bool = False  # the image's folder does not show through
    link: _Bytes = ""
    device: _U63 = 0
    size: _U63 = 0
    blocks: tuple[tuple[_U63, str], ...] = ()  # runs: the first block's number, and their digests in base64

    @field_validator("path")
    @classmethod
    def _stays_inside(cls, path: str) -> str:
        if path and ("\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/"))):
            raise ValueError("is not a plain relative path")
        return path

    @field_validator("mode")
    @classmethod
    def _of_a_known_type(cls, mode: int) -> int:
        if stat.S_IFMT(mode) not in KINDS:
            raise ValueError("is of no known type of file")
        return mode

    @property
    def parts(self) -> Parts:
        return tuple(self.path.encode("latin-1").split(b"/")) if self.path else ()

    def digests(self) -> Iterator[tuple[int, bytes]]:
        """The number and digest of each block that is listed."""
        for first, text in self.blocks:
            run = base64.b64decode(text, validate=True)
            for index, start in enumerate(range(0, len(run), DIGEST_BYTES), first):
                yield index, run[start : start + DIGEST_BYTES]

    def line(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode() + b"\n"


@dataclass(slots=True)
class _Node:
    inode: int | None  # None for a whiteout
    children: dict[bytes, _Node] | None = None


@dataclass(slots=True)
class _Inode:
    line: bytes  # its latest record, as text, which takes far less memory
    size: int
    blocks: dict[int, bytes]  # digests by number, without the holes


class Tree:
    """The files that the records so far add up to.

    It is a state that the guest had only at the end of a segment.
    """

    def __init__(self) -> None:
        self._top: dict[bytes, _Node] = {}  # the root, under an empty name
        self._inodes: dict[int, _Inode] = {}

    def apply(self, line: bytes) -> None:
        record = Record.model_validate_json(line)
        if record.inode is not None:
            self._describe(record.inode, record, line)
        *above, name = b"", *record.parts
        siblings = self._top
        for part in above:
            if (node := siblings.get(part)) is None or node.children is None:
                return  # the folder had been replaced by then, and a later record lists it afresh
            siblings = node.children
        former = siblings.pop(name, None)
        if record.inode is not None and stat.S_ISDIR(record.mode):
            siblings[name] = _Node(record.inode, (former.children if record.patch and former else None) or {})
        elif record.inode is not None or record.whiteout:
            siblings[name] = _Node(record.inode)

    def _describe(self, number: int, record: Record, line: bytes) -> None:
        former, count = self._inodes.get(number) if record.patch else None, block_count(record.size)
        blocks = former.blocks if former else {}
        if former and record.size < former.size:
            blocks = {index: digest for index, digest in blocks.items() if index < count}
        for index, digest in record.digests():
            if digest == HOLE:
                blocks.pop(index, None)
            elif index < count:
                blocks[index] = digest
        self._inodes[number] = _Inode(line, record.size, blocks)

    def walk(self) -> Iterator[tuple[Record, dict[int, bytes]]]:
        """A record for each path, a folder before what it holds, and the digests of its blocks by number."""
        stack = list(self._top.items())
        while stack:
            path, node = stack.pop()
            if node.inode is None:
                yield Record(path=path.decode("latin-1"), whiteout=True), {}
                continue
            inode = self._inodes[node.inode]
            own = {"path": path.decode("latin-1"), "patch": False, "blocks": ()}
            yield Record.model_validate_json(inode.line).model_copy(update=own), inode.blocks
            children = node.children or {}
            stack += (
                (path + b"/" + name if path else name, children[name]) for name in sorted(children)[::-1]
            )


def runs(blocks: dict[int, bytes]) -> list[tuple[int, list[bytes]]]:
    """The first number and the digests of each run of blocks with no hole in it."""
    found: list[tuple[int, list[bytes]]] = []
    for index in sorted(blocks):
        if index - 1 not in blocks:
            found.append((index, []))
        found[-1][1].append(blocks[index])
    return found
