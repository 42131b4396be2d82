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
from collections.abc import Container, Generator, Sequence

from ..streams import CallError
from . import tar
from .pack import UNFINISHED, Packer
from .tar import Member, Parts
from .unpack import Unpacker
from .walk import closing, finish, names, remove, try_lstat, walk

VERSION = 1
MOUNTED_AT = "/.torpor/root"  # the folder of the image that shows a saved layer, if the guest has one

_WHITEOUT, _OPAQUE, _KIND = b".wh.", b".wh..wh..opq", b"TORPOR.kind"
_PAGE = bytes(4096)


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


def hidden_by(member: Member) -> tuple[Parts, bool] | None:
    """The path that a member removes, and whether it only empties it. None for a member that adds one."""
    parts, kind = member.parts, member.records.get(_KIND)
    if not parts or not parts[-1].startswith(_WHITEOUT) or kind == b"literal":
        return None
    if parts[-1] == _OPAQUE and kind != b"whiteout":
        return parts[:-1], True
    if (name := parts[-1].removeprefix(_WHITEOUT)) in (b"", b".", b".."):
        raise tar.malformed("a whiteout names no file")
    return (*parts[:-1], name), False


def export(
    upper: bytes, lowers: Sequence[bytes], omitted: Container[Parts] = ()
) -> Generator[bytes, None, None]:
    """The tar of `upper`. The `lowers` are what it lies over: the image, and any saved layer."""
    yield header()
    packer = Packer(exact=True)
    # For each folder on the way down, the lowers that show through it. gVisor marks every removed
    # path and most new folders, whether or not a lower has them; only marks that hide something count.
    merged = [list(lowers)]
    for node in walk(upper, enter=lambda node: is_kept(node.parts)):
        if not is_kept(node.parts) or node.parts in omitted:
            continue
        del merged[len(node.parts) + 1 :]
        below = {top: found for top in merged[-1] if (found := try_lstat(b"/".join((top, *node.parts))))}
        if is_whiteout(node.status):
            if below:
                yield whiteout(node.parts)
            yield b""
            continue
        yield from packer.add(node, records_of(node.parts))
        if node.is_folder:
            merged.append([top for top, found in below.items() if stat.S_ISDIR(found.st_mode)])
            if merged[-1] and node.parts:
                with contextlib.suppress(FileNotFoundError), closing(node.open()) as folder:
                    if is_opaque(folder):
                        merged[-1] = []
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
        if any(member.parts[: len(mount)] == mount for mount in self._mounts):
            return False
        if (hidden := hidden_by(member)) is None:
            return True
        parts, only_inside = hidden
        for each in [(*parts, name) for name in names(self.folder(parts))] if only_inside else [parts]:
            self._remove(each)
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
