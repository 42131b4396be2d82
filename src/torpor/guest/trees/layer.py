"""The writable layer as an OCI layer tar. Stopped sandboxes are kept so: this is a stored format.

A global header gives `TORPOR.layer`, the version. A removed path is an empty file `.wh.NAME`, and a
folder that hides the image's has `.wh..wh..opq` as its first member. Those names are ambiguous, so
every member whose name begins with `.wh.` has a record `TORPOR.kind`: `whiteout`, `opaque`, or
`literal` for a real file of that name.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import stat
from collections.abc import Container, Generator, Iterator

from ..streams import CallError
from . import host_disk, tar
from .pack import CHUNK, UNFINISHED, Packer
from .tar import Member, Parts
from .unpack import Unpacker
from .walk import GONE, Node, closing, finish, names, open_folder, remove, try_lstat, walk

VERSION = 1

_WHITEOUT, _OPAQUE, _KIND = b".wh.", b".wh..wh..opq", b"TORPOR.kind"
_PAGE = bytes(4096)

# A path, what is there now, and what the image has there. None stands for nothing.
Difference = tuple[Parts, str | None, str | None]


def is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and not status.st_rdev


def is_opaque(folder: int) -> bool:
    try:
        return os.getxattr(folder, "trusted.overlay.opaque") == b"y"
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.EOPNOTSUPP):
            return False
        raise


def is_kept(parts: Parts) -> bool:
    return parts != (b".torpor",) and not (parts and UNFINISHED.fullmatch(parts[-1]))


def header() -> bytes:
    return tar.encode_records(tar.GLOBAL, {b"TORPOR.layer": b"%d" % VERSION})


def whiteout(parts: Parts) -> bytes:
    """The member that removes a path of the image."""
    return tar.encode(Member((*parts[:-1], _WHITEOUT + parts[-1]), records={_KIND: b"whiteout"}))


def opaque(parts: Parts) -> bytes:
    """The member that hides all that the image has in a folder."""
    return tar.encode(Member((*parts, _OPAQUE), records={_KIND: b"opaque"}))


def records_of(parts: Parts) -> dict[bytes, bytes]:
    """The records that keep a real file from being taken for one of those two."""
    return {_KIND: b"literal"} if parts and parts[-1].startswith(_WHITEOUT) else {}


def export(upper: bytes, image: bytes, omitted: Container[Parts] = ()) -> Generator[bytes, None, None]:
    yield header()
    packer = Packer(exact=True)
    # For each folder on the way down, whether the image shows through it. gVisor marks every removed
    # path and most new folders, whether or not the image has them; only marks that hide something count.
    merged = [True]
    for node in walk(upper, enter=lambda node: is_kept(node.parts)):
        if not is_kept(node.parts) or node.parts in omitted:
            continue
        del merged[len(node.parts) + 1 :]
        below = try_lstat(b"/".join((image, *node.parts))) if merged[-1] else None
        if is_whiteout(node.status):
            if below:
                yield whiteout(node.parts)
            yield b""
            continue
        yield from packer.add(node, records_of(node.parts))
        if node.is_folder:
            merged.append(below is not None and stat.S_ISDIR(below.st_mode))
            if merged[-1] and node.parts:
                with contextlib.suppress(FileNotFoundError), closing(node.open()) as folder:
                    if is_opaque(folder):
                        merged[-1] = False
                        yield opaque(node.parts)
    yield tar.END


class Importer(Unpacker):
    """Applies a layer to `root`, but to nothing at or below `mounts`: a volume is never rewound."""

    max_folder_bytes = math.inf

    def __init__(self, root: bytes, mounts: set[Parts]) -> None:
        super().__init__(root)
        self._mounts = mounts

    def begin(self, records: dict[bytes, bytes]) -> None:
        if (version := tar.decimal(records.get(b"TORPOR.layer", b"1"))) > VERSION:
            message = (
                f"the files are in layer format {version}, and this agent reads {VERSION}; upgrade Torpor"
            )
            raise CallError("format_too_new", message, "DamagedError")

    def admit(self, member: Member) -> bool:
        parts, kind = member.parts, member.records.get(_KIND)
        if any(parts[: len(mount)] == mount for mount in self._mounts):
            return False
        if not parts or not parts[-1].startswith(_WHITEOUT) or kind == b"literal":
            return True
        if parts[-1] == _OPAQUE and kind != b"whiteout":
            hidden = names(self.folder(parts[:-1]))
        elif (name := parts[-1].removeprefix(_WHITEOUT)) in (b"", b".", b".."):
            raise tar.malformed("a whiteout names no file")
        else:
            hidden = [name]
        for name in hidden:
            self._remove((*parts[:-1], name))
        return False

    def _remove(self, parts: Parts) -> None:
        if not any(mount[: len(parts)] == parts for mount in self._mounts):
            finish(remove(parts[-1], self.folder(parts[:-1])))
        elif parts not in self._mounts:
            for name in names(self.folder(parts)):
                self._remove((*parts, name))

    def owner_of(self, member: Member) -> tuple[int, int]:
        return member.uid, member.gid

    def apply_metadata(self, descriptor: int, member: Member) -> None:
        super().apply_metadata(descriptor, member)
        for key, value in member.xattrs.items():
            os.setxattr(descriptor, key, value)

    def write(self, descriptor: int, data: memoryview, offset: int) -> None:
        # Any page of zeros may have been a hole. Filling it could overflow a disk that held these files.
        content, start = bytes(data), 0
        if _PAGE in content or not any(content[:8]) or not any(content[-8:]):
            for at in range(-(offset % len(_PAGE)), len(content), len(_PAGE)):
                low, high = max(at, 0), min(at + len(_PAGE), len(content))
                if content.startswith(_PAGE[: high - low], low):
                    super().write(descriptor, data[start:low], offset + start)
                    start = high
        super().write(descriptor, data[start:], offset + start)


def differences(upper: bytes, image: bytes, under: Parts = ()) -> Generator[Difference | None, None, None]:
    """Every path at or below `under` that is not as in the image, sorted by parts. None marks a step."""
    stack: list[tuple[Parts, int | None, int | None, Iterator[bytes], contextlib.ExitStack]] = []

    def enter(parts: Parts, new: Node | None, old: Node | None, merged: bool) -> None:
        stack.append((parts, None, None, iter(()), opened := contextlib.ExitStack()))
        here, there = (
            opened.enter_context(closing(open_folder(node.name, node.parent)))
            if node and node.is_folder
            else None
            for node in (new, old)
        )
        found = set() if here is None else set(names(here))
        if there is not None and (here is None or not merged or is_opaque(here)):
            found |= set(names(there))
            covered.add(parts)
        stack[-1] = (parts, here, there, iter(sorted(found)), opened)

    covered: set[Parts] = set()  # the image's folders that do not show through
    try:
        enter((), Node((), -1, upper, os.lstat(upper)), Node((), -1, image, os.lstat(image)), True)
        while stack:
            above, here, there, rest, opened = stack[-1]
            if not (name := next(rest, b"")):
                stack.pop()
                opened.close()
                continue
            parts = (*above, name)
            if not is_kept(parts) or parts[: len(under)] != under[: len(parts)]:
                continue
            new, old = _node(parts, here), _node(parts, there)
            try:
                now, then = (yield from _fingerprint(new)), (yield from _fingerprint(old))
                yield (parts, now, then) if now != then and len(parts) >= len(under) else None
                if (new and new.is_folder) or (old and old.is_folder):
                    enter(parts, new, old, above not in covered)
            except OSError as error:
                if error.errno not in (*GONE, errno.EINVAL):
                    raise
    finally:
        for *_, opened in stack:
            opened.close()


def _node(parts: Parts, parent: int | None) -> Node | None:
    if parent is None or not (status := try_lstat(parts[-1], parent)):
        return None
    return (
        None
        if is_whiteout(status) or stat.S_ISSOCK(status.st_mode)
        else Node(parts, parent, parts[-1], status)
    )


def _fingerprint(node: Node | None) -> Generator[None, None, str | None]:
    """Mode (in octal, with the type), owner and content, separated by spaces."""
    import hashlib  # here, because every guest would pay for it in memory and boot time

    if node is None:
        return None
    status, digest = node.status, hashlib.blake2b(digest_size=16)
    if stat.S_ISLNK(status.st_mode):
        digest.update(os.readlink(node.name, dir_fd=node.parent))
    elif stat.S_ISREG(status.st_mode):
        with closing(node.open()) as descriptor:
            for offset in range(0, status.st_size, CHUNK):
                digest.update(host_disk.pread(descriptor, CHUNK, offset))
                yield
    return f"{status.st_mode:o} {status.st_uid}:{status.st_gid} {digest.hexdigest()}"
