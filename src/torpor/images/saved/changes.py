"""The tar of a guest's changes, as a list of where each member is. The guest may have written anything."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from torpor.guest.trees import layer, tar
from torpor.guest.trees.tar import Parts
from torpor.guest.trees.unpack import MAX_RECORDS

CHUNK = 64 << 10
WHITEOUT, OPAQUE = b"whiteout", b"opaque"  # kinds, beside those of `tar`

MAX_MEMORY = 768 << 20  # enough for about half a million files

_MAX_MAP_BYTES = 64 << 10


class Change(NamedTuple):
    parts: Parts  # for a whiteout, the path that it removes; for an opaque mark, its folder
    kind: bytes
    mode: int
    uid: int
    gid: int
    mtime_ns: int
    link: bytes
    has_xattrs: bool
    size: int  # the file's length, with its holes
    is_sparse: bool
    start: int  # in the tar: its first header, its data, and the next member
    data: int
    end: int


def read(file: BinaryIO) -> list[Change] | None:
    """The members, or None if they would take too much memory. Raises `CallError` if the tar is malformed."""
    found, room = dict[tuple[Parts, bytes], Change](), MAX_MEMORY
    for change in _members(file):
        if (room := room - _memory_of(change.parts) - len(change.link)) < 0:
            return None
        if found.setdefault((change.parts, change.kind), change) is not change:
            raise tar.malformed("it has a member twice")
    return list(found.values())


def _memory_of(parts: Parts) -> int:
    """About what the daemon needs for one member, with its node in the tree."""
    return 800 + sum(56 + len(part) for part in parts)


def _members(file: BinaryIO) -> Iterator[Change]:
    records: dict[bytes, bytes] = {}
    start = position = 0
    while any(block := _exactly(file, position, tar.BLOCK)):
        member, data = tar.decode(block, records), position + tar.BLOCK
        position = data + member.size + -member.size % tar.BLOCK
        if member.kind == tar.EXTENDED and position - start <= MAX_RECORDS:
            records |= tar.decode_records(_exactly(file, data, member.size))
            continue
        if member.kind in (tar.EXTENDED, tar.LONG_NAME, tar.LONG_LINK):
            raise tar.malformed("a header is too long, or of a kind that no guest agent writes")
        if member.kind != tar.GLOBAL:
            yield _describe(member, start, data, position)
        records, start = {}, position


def _describe(member: tar.Member, start: int, data: int, end: int) -> Change:
    parts, kind = member.parts, member.kind
    if hidden := layer.hidden_by(member):
        parts, kind = hidden[0], OPAQUE if hidden[1] else WHITEOUT
    size = member.size if member.sparse_size is None else member.sparse_size
    facts = member.mode, member.uid, member.gid, member.mtime_ns, member.link, bool(member.xattrs)
    return Change(parts, kind, *facts, size, member.sparse_size is not None, start, data, end)


def _exactly(file: BinaryIO, offset: int, length: int) -> bytes:
    if offset >> 62 or len(data := os.pread(file.fileno(), length, offset)) != length:
        raise tar.malformed("it is cut short")
    return data


def chunks(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    return (_exactly(file, at, min(CHUNK, end - at)) for at in range(start, end, CHUNK))


def as_tar(file: BinaryIO, changes: Iterable[Change]) -> Iterator[bytes]:
    """These members as they are, cut so that one which comes again gives the same chunks."""
    for change in changes:
        if change.end - change.start > CHUNK:
            yield from chunks(file, change.start, change.data)
            yield from chunks(file, change.data, change.end)
        else:
            yield _exactly(file, change.start, change.end - change.start)


def extents(file: BinaryIO, change: Change) -> list[tuple[int, int, int]] | None:
    """Each range of a file that holds data: its offset, its length and its place in the tar.

    None for a sparse file whose map is long or makes no sense.
    """
    if not change.is_sparse:
        return [(0, change.size, change.data)]
    head = _exactly(file, change.data, min(_MAX_MAP_BYTES, change.end - change.data))
    count, _, rest = head.partition(b"\n")
    *lines, rest = rest.split(b"\n", 2 * tar.decimal(count))
    if len(lines) != 2 * int(count):
        return None
    numbers, found, end = [tar.decimal(line) for line in lines], [], 0
    place = change.data + (used := len(head) - len(rest)) + -used % tar.BLOCK
    for offset, length in zip(numbers[::2], numbers[1::2], strict=True):
        if offset < end:
            return None
        found.append((offset, length, place))
        end, place = offset + length, place + length
    return found if end <= change.size and place <= change.end else None
