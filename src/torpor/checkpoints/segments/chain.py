"""Reading a folder of segments."""

from __future__ import annotations

import contextlib
import os
import stat
import struct
from collections.abc import Generator, Iterator
from pathlib import Path

import zstandard

from torpor.checkpoints.segments.tree import Record, Tree, runs
from torpor.errors import DamagedError
from torpor.guest.autosave.wire import BLOCK_BYTES, DIGEST_BYTES
from torpor.guest.trees import layer, tar

VERSION = 1
VERSION_FILE = "segments.version"  # which also marks a checkpoint's folder as a chain
DATA, TABLE, RECORDS = SUFFIXES = ".data", ".table", ".records"  # the three files of a segment
ROW = struct.Struct(f"<{DIGEST_BYTES}sI")  # of the table: a block's digest, and its length in the data


def is_chain(folder: Path) -> bool:
    return (folder / VERSION_FILE).exists()


def segments(folder: Path) -> list[Path]:
    """The folder's segments, oldest first, as paths without a suffix."""
    if int((folder / VERSION_FILE).read_bytes()) > VERSION:
        raise DamagedError("a newer Torpor wrote these segments; upgrade Torpor", code="format_too_new")
    return sorted(path.with_suffix("") for path in folder.glob(f"*{TABLE}"))


def rows(segment: Path) -> Iterator[tuple[bytes, int]]:
    return ROW.iter_unpack(segment.with_suffix(TABLE).read_bytes())


class Chain:
    """The files that a folder's segments add up to. Close it after use."""

    def __init__(self, folder: Path) -> None:
        self.tree = Tree()
        self._places: dict[bytes, tuple[int, int, int]] = {}  # descriptor, offset and length, by digest
        self._decompressor = zstandard.ZstdDecompressor()
        with contextlib.ExitStack() as stack:
            for segment in segments(folder):
                data, offset = stack.enter_context(segment.with_suffix(DATA).open("rb")).fileno(), 0
                for digest, length in rows(segment):
                    self._places[digest] = data, offset, length
                    offset += length
                with segment.with_suffix(RECORDS).open("rb") as lines:
                    for line in lines:
                        self.tree.apply(line)
            self._files = stack.pop_all()

    def close(self) -> None:
        self._files.close()

    def compressed(self, digest: bytes) -> bytes:
        data, offset, length = self._places[digest]
        return os.pread(data, min(length, 2 * BLOCK_BYTES), offset)

    def layer(self) -> Iterator[bytes]:
        """The files as a layer's tar."""
        yield layer.header()
        linked: dict[int | None, bytes] = {}
        for record, blocks in self.tree.walk():
            if record.whiteout:
                yield layer.whiteout(record.parts)
                continue
            member, path = _member(record), record.path.encode("latin-1")
            if member.kind != tar.FOLDER and (first := linked.setdefault(record.inode, path)) != path:
                member.kind, member.link, member.xattrs = tar.HARD_LINK, first, {}
            if member.kind == tar.FILE:
                yield from self._file(member, record.size, blocks)
            else:
                yield tar.encode(member) + (layer.opaque(member.parts) if record.opaque else b"")
        yield tar.END

    def _file(self, member: tar.Member, size: int, blocks: dict[int, bytes]) -> Iterator[bytes]:
        extents = [(at * BLOCK_BYTES, min(size, (at + len(run)) * BLOCK_BYTES)) for at, run in runs(blocks)]
        yield tar.encode_file(member, size, extents)
        for index in sorted(blocks):
            data = self._decompressor.stream_reader(self.compressed(blocks[index])).read(BLOCK_BYTES + 1)
            if len(data) != (length := min(BLOCK_BYTES, size - index * BLOCK_BYTES)):
                raise ValueError(f"a block has {len(data)} bytes, not {length}")
            yield data
        yield tar.padding(member.size)


def _member(record: Record) -> tar.Member:
    return tar.Member(
        record.parts,
        tar.KINDS[stat.S_IFMT(record.mode)],
        stat.S_IMODE(record.mode),
        record.uid,
        record.gid,
        record.mtime,
        link=record.link.encode("latin-1"),
        device=(os.major(record.device), os.minor(record.device)),
        xattrs={key.encode("latin-1"): value.encode("latin-1") for key, value in record.xattrs.items()},
        records=layer.records_of(record.parts),
    )


def as_layer(folder: Path) -> Generator[bytes, None, None]:
    """A chain as a layer's tar. It may come from an import, which anyone can have written."""
    try:
        with contextlib.closing(Chain(folder)) as chain:
            yield from chain.layer()
    except (ValueError, LookupError, FileNotFoundError, struct.error, zstandard.ZstdError) as error:
        message = f"the files in {folder} cannot be read ({str(error)[:200]}); roll back to a checkpoint"
        raise DamagedError(message, code="checkpoint_damaged") from error
