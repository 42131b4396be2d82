"""Tar archives as layers of a tree. Every archive is untrusted, be it a user's, a registry's or a guest's."""

from __future__ import annotations

import bz2
import gzip
import hashlib
import io
import lzma
import os
import stat
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zstandard

from torpor.errors import InvalidError, LimitError
from torpor.images.tree import MAX_PATH, Extent, Node, Parts, Tree, show, split
from torpor.units import MIB, format_size

MAX_ENTRIES = 2_000_000

_WHITEOUT = b".wh."
_LITERAL = ("TORPOR.kind", "literal")  # the guest's mark on a real file whose name begins like a whiteout
_OPAQUE = b".wh..wh..opq"
_XATTR = "SCHILY.xattr."
_KINDS = {
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
    tarfile.REGTYPE: stat.S_IFREG,
}
_TYPES = {kind: letter for letter, kind in _KINDS.items()}


def too_large(limit: int) -> LimitError:
    return LimitError(
        f"the image unpacks to more than {format_size(limit)}; shrink it or raise TORPOR_IMAGE_MAX_SIZE",
        code="image_too_large",
    )


def damaged(reason: object) -> InvalidError:
    return InvalidError(
        f"the archive is cut off or damaged ({reason}); make or fetch it again", code="archive_damaged"
    )


@dataclass
class Budget:
    """What one job may unpack, and the folder that it may fill."""

    scratch: Path
    limit: int
    spooled: int = 0
    contents: int = 0
    entries: int = 0

    def count(self, size: int) -> None:
        self.contents += size
        self.entries += 1
        if self.contents > self.limit:
            raise too_large(self.limit)
        if self.entries > MAX_ENTRIES:
            raise LimitError(f"the image has more than {MAX_ENTRIES:,} files", code="image_too_large")

    def spool(self, read: Callable[[int], bytes]) -> Extent:
        descriptor, name = tempfile.mkstemp(dir=self.scratch)
        with open(descriptor, "wb") as file:
            while chunk := read(MIB):
                self.spooled += len(chunk)
                # Twice, because an archive of layers may be compressed as a whole as well.
                if file.tell() + len(chunk) > self.limit or self.spooled > 2 * self.limit:
                    raise too_large(self.limit)
                file.write(chunk)
            return Extent(Path(name), 0, file.tell())


class _ExtentFile(io.RawIOBase):
    """An extent as a file. It refuses large reads, as `tarfile` loads a header of any stated size."""

    def __init__(self, extent: Extent) -> None:
        self._extent, self._position = extent, 0
        self._file = extent.path.open("rb", buffering=0)

    def read(self, size: int = -1, /) -> bytes:
        if not 0 <= size <= MIB:
            raise damaged("a header has an impossible size")
        size = max(0, min(size, self._extent.size - self._position))
        data = os.pread(self._file.fileno(), size, self._extent.offset + self._position) if size else b""
        self._position += len(data)
        return data

    def seek(self, position: int, whence: int = 0, /) -> int:
        self._position = position + (0, self._position, self._extent.size)[whence]
        return self._position

    def close(self) -> None:
        self._file.close()
        super().close()


def whole(path: Path) -> Extent:
    return Extent(path, 0, path.stat().st_size)


def sha256(chunks: Iterable[bytes]) -> str:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return f"sha256:{hasher.hexdigest()}"


def _decompressor(head: bytes) -> Callable[[Any], Any] | None:
    if head.startswith(b"\x1f\x8b"):
        return gzip.open
    if head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        return bz2.open
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.open
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        return lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    return None


_BROKEN_STREAM = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zstandard.ZstdError)


def _opened(file: _ExtentFile) -> Any:
    decompress = _decompressor(file.read(10))
    file.seek(0)
    return decompress(file) if decompress else file


def decompressed(extent: Extent, budget: Budget) -> Extent:
    with _ExtentFile(extent) as file:
        if (stream := _opened(file)) is file:
            return extent
        try:
            return budget.spool(stream.read)
        except _BROKEN_STREAM as error:
            raise damaged(error) from error
        except OSError as error:
            if error.errno is None:  # how bz2 reports bad data
                raise damaged(error) from error
            raise


def is_tar(extent: Extent) -> bool:
    """Whether the contents begin like a tar archive, compressed or not."""
    with _ExtentFile(extent) as file:
        try:
            tarfile.TarInfo.frombuf(_opened(file).read(tarfile.BLOCKSIZE), "utf-8", "surrogateescape")
        except (tarfile.HeaderError, OSError, *_BROKEN_STREAM):
            return False
    return True


def _node(member: tarfile.TarInfo, data: Extent | bytes) -> Node:
    kind = stat.S_IFREG if member.isreg() else _KINDS.get(member.type)
    if kind is None or not (0 <= member.uid < 2**32 and 0 <= member.gid < 2**32):
        raise damaged(f"{show(split(member.name))} has an unknown type or an impossible owner")
    if member.issym() and not (0 < len(data := os.fsencode(member.linkname)) <= MAX_PATH):
        raise damaged(f"the link {show(split(member.name))} has an impossible target")
    major, minor = member.devmajor & 0xFFF, member.devminor & 0xFFFFF
    return Node(
        kind | (0o777 if member.issym() else member.mode & 0o7777),
        member.uid,
        member.gid,
        min(max(int(member.mtime), 0), 2**33),
        data,
        minor & 0xFF | major << 8 | (minor & ~0xFF) << 12 if member.isdev() else 0,
        {
            key.removeprefix(_XATTR): os.fsencode(value)
            for key, value in member.pax_headers.items()
            if key.startswith(_XATTR)
        },
    )


def _inside(name: str) -> Parts:
    parts = split(os.path.normpath(name.lstrip("/") or "."))
    if parts[:1] == (b"..",):
        raise InvalidError(f"the archive's entry {name[:200]!r} leads out of its root", code="archive_unsafe")
    return parts


def _entries(extent: Extent, budget: Budget, verified: bool) -> Iterator[tuple[Parts, Node | Parts, bool]]:
    """Each path in an archive, its node or the path that it is a hard link to, and whether it is a whiteout.

    Only an archive that was `verified` by a digest may lack the end mark, as some tools' layers do.
    """
    if verified and not extent.size:
        return
    with _ExtentFile(extent) as file:
        try:
            archive = tarfile.TarFile(fileobj=file)
            position = 0
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if member.size < 0 or archive.offset <= position:
                    raise damaged("a header has an impossible size")
                position = archive.offset
                data: Extent | bytes = b""
                if member.isreg() and not member.sparse and member.offset_data + member.size > extent.size:
                    raise damaged(f"it ends inside {show(split(member.name))}")
                budget.count(member.size if member.isreg() else 0)
                if member.sparse is not None and (holey := archive.extractfile(member)):
                    data = budget.spool(lambda size: holey.read(size // 2))
                elif member.isreg() and member.size:
                    data = Extent(extent.path, extent.offset + member.offset_data, member.size)
                parts = _inside(member.name)
                hides = (
                    bool(parts)
                    and parts[-1].startswith(_WHITEOUT)
                    and _LITERAL not in member.pax_headers.items()
                )
                yield parts, _inside(member.linkname) if member.islnk() else _node(member, data), hides
                if verified and position >= extent.size:
                    return
        except (tarfile.TarError, ValueError, OverflowError, RecursionError, IndexError) as error:
            raise damaged(error) from error
        # `tarfile` takes a bad or missing header for the end.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise damaged("its end mark is missing")


def apply(
    tree: Tree, extent: Extent, budget: Budget, *, whiteouts: bool = True, verified: bool = False
) -> None:
    """Lay an uncompressed archive over the tree."""
    additions = []
    # Whiteouts hide only what lower layers hold, wherever in this archive they come.
    listed = list(_entries(extent, budget, verified))
    folders = {parts for parts, node, _ in listed if isinstance(node, Node) and node.is_folder}
    for parts, node, hides in listed:
        if not (whiteouts and hides):
            additions.append((parts, node))
        elif parent := _lower_folder(tree, parts[:-1], folders):
            if parts[-1] == _OPAQUE:
                parent.children.clear()
            else:
                parent.children.pop(parts[-1].removeprefix(_WHITEOUT), None)
    for parts, node in additions:
        if not isinstance(node, Node):
            linked = tree.find(node, follow=False)
            if linked is None or linked.is_folder:
                raise InvalidError(
                    f"{show(parts)} is a hard link to {show(node)}, which is not a file in the archive",
                    code="archive_invalid",
                )
            node = linked
        tree.put(tree.resolve(parts, follow=False), node)


def _lower_folder(tree: Tree, parts: Parts, folders: set[Parts]) -> Node | None:
    """The folder that a whiteout acts in.

    None if the path has a link that this layer replaces with a folder.
    """
    for depth in range(1, len(parts) + 1):
        if parts[:depth] in folders and not (
            (node := tree.find(parts[:depth], follow=False)) and node.is_folder
        ):
            return None
    return tree.find(parts)


def write(items: Iterable[tuple[Parts, Node]], target: Path) -> None:
    """Write a layer. A node that comes twice becomes a hard link."""
    written: dict[Node, str] = {}
    with target.open("wb") as file:
        for parts, node in items:
            member = tarfile.TarInfo(os.fsdecode(b"/".join(parts)))
            member.mode, member.mtime = stat.S_IMODE(node.mode), node.mtime
            member.uid, member.gid = node.uid, node.gid
            member.pax_headers = {_XATTR + key: os.fsdecode(value) for key, value in node.xattrs.items()}
            if parts[-1].startswith(_WHITEOUT):
                member.pax_headers = dict([*member.pax_headers.items(), _LITERAL])
            member.type = tarfile.LNKTYPE if node in written else _TYPES[stat.S_IFMT(node.mode)]
            member.linkname = os.fsdecode(node.read()) if member.issym() else written.get(node, "")
            member.size = len(node.data) if member.isreg() else 0
            member.devmajor = node.device >> 8 & 0xFFF
            member.devminor = node.device & 0xFF | node.device >> 12 & 0xFFF00
            written.setdefault(node, member.name)
            file.write(member.tobuf(tarfile.PAX_FORMAT))
            if member.size:
                file.writelines(node.chunks())
                file.write(bytes(-member.size % tarfile.BLOCKSIZE))
        file.write(bytes(2 * tarfile.BLOCKSIZE))
