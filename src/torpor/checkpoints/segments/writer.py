"""Making the next chain: links to the former one's segments, and one more."""

from __future__ import annotations

import base64
import contextlib
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import zstandard

from torpor import durable
from torpor.checkpoints.manifest import File
from torpor.checkpoints.segments import chain
from torpor.checkpoints.segments.chain import DATA, RECORDS, ROW, SUFFIXES, TABLE, Chain
from torpor.checkpoints.segments.tree import Record, runs
from torpor.errors import DamagedError, LimitError
from torpor.guest.autosave.wire import HOLE
from torpor.units import MIB

_MAX_SEGMENTS, _MERGED = 24, 8  # past _MAX_SEGMENTS, _MERGED neighbours become one
_GARBAGE = 4 * MIB  # dead bytes that a chain may hold, on top of as many as are live
_CHECK_EVERY = 4 * MIB


class _Segment:
    """The three files of a segment that is being written."""

    def __init__(self, path: Path) -> None:
        with contextlib.ExitStack() as stack:
            self._data, self._table, self._records = (
                stack.enter_context(path.with_suffix(suffix).open("xb")) for suffix in SUFFIXES
            )
            self._files = stack.pop_all()

    def close(self) -> None:
        self._files.close()

    def add_block(self, digest: bytes, compressed: bytes) -> None:
        self._data.write(compressed)
        self._table.write(ROW.pack(digest, len(compressed)))

    def add_line(self, line: bytes) -> None:
        self._records.write(line)


class Writer:
    """Writes a chain into an empty folder.

    It trusts nothing that it is given: bad input raises `ValueError`.
    """

    def __init__(self, folder: Path, disk_mb: int, former: Mapping[Path, File]) -> None:
        """`former` has the files of the chain to build on."""
        self.folder, self.records = folder, 0
        self.inherited: dict[str, File] = {}  # the files that are on stable storage already
        for path, file in former.items():
            if path.suffix in SUFFIXES:
                os.link(path, folder / path.name)
                self.inherited[path.name] = file
        (folder / chain.VERSION_FILE).write_text(f"{chain.VERSION}\n")
        segments = chain.segments(folder)
        self.digests = {digest for segment in segments for digest, _ in chain.rows(segment)}
        self._number = int(segments[-1].name) if segments else 0
        self._disk_bytes = disk_mb * MIB
        # The most that a finished chain may hold. While it is written, it may hold twice as much.
        self._max_data = 2 * self._disk_bytes + 2 * _GARBAGE
        self._max_records = min(32 * MIB + self._disk_bytes // 16, 256 * MIB)
        self._data_bytes, self._record_bytes = self._sizes()
        self._unchecked = _CHECK_EVERY
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._new = _Segment(self._next_path())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # its last bytes may not fit
            self._new.close()

    def add_block(self, digest: bytes, data: bytes) -> None:
        if digest not in self.digests:
            self._add_compressed(digest, self._compressor.compress(data))

    def add_record(self, text: bytes) -> None:
        record = Record.model_validate_json(text)
        if any(digest != HOLE and digest not in self.digests for _, digest in record.digests()):
            raise ValueError("a record names a block that was never sent")
        self._add_record(record)

    def finish(self, used: int) -> None:
        """End the segment, and keep the chain short and lean. `used` is how full the guest's disk is."""
        self._new.close()
        segments = chain.segments(self.folder)
        listed = max(segment.with_suffix(RECORDS).stat().st_size for segment in segments)
        dead_data = self._data_bytes > 2 * min(used, self._disk_bytes) + _GARBAGE
        if dead_data or self._record_bytes > min(2 * listed + _GARBAGE, self._max_records):
            self._compact(segments, SUFFIXES if dead_data else (RECORDS,))
        if len(segments := chain.segments(self.folder)) > _MAX_SEGMENTS:
            sizes = [sum(each.with_suffix(suffix).stat().st_size for suffix in SUFFIXES) for each in segments]
            first = min(range(len(sizes) - _MERGED + 1), key=lambda at: sum(sizes[at : at + _MERGED]))
            self._merge(segments[first : first + _MERGED])
        self._refuse_past(1)

    def _next_path(self) -> Path:
        self._number += 1
        return self.folder / f"{self._number:012}"

    def _sizes(self) -> tuple[int, int]:
        data, table, records = (
            sum(path.stat().st_size for path in self.folder.glob(f"*{suffix}"))
            for suffix in (DATA, TABLE, RECORDS)
        )
        return data + table, records

    def _add_compressed(self, digest: bytes, compressed: bytes) -> None:
        self._data_bytes += len(compressed) + ROW.size
        self._admit(len(compressed))
        self._new.add_block(digest, compressed)
        self.digests.add(digest)

    def _add_record(self, record: Record) -> None:
        self._record_bytes += len(line := record.line())
        self._admit(len(line))
        self._new.add_line(line)
        self.records += 1

    def _admit(self, size: int) -> None:
        self._refuse_past(2)
        self._unchecked += size
        if self._unchecked >= _CHECK_EVERY:
            self._unchecked = 0
            durable.require_room(self.folder, size, durable.BACKGROUND_MARGIN_BYTES)

    def _refuse_past(self, times: int) -> None:
        if self._data_bytes > times * self._max_data or self._record_bytes > times * self._max_records:
            message = "it has more files, or rewrites them faster, than a save may hold for its disk_mb"
            raise LimitError(message, code="save_failed")

    def _retire(self, segments: list[Path], suffixes: Sequence[str] = SUFFIXES) -> list[Path]:
        """Check the files of segments that are about to be copied, so that damage gets no fresh digest.

        Returns them.
        """
        paths = [segment.with_suffix(suffix) for segment in segments for suffix in suffixes]
        for path in paths:
            if (file := self.inherited.pop(path.name, None)) and durable.digest(path) != file.digest:
                raise DamagedError(f"the saved segment {path.name} has changed", code="checkpoint_damaged")
        return paths

    def _merge(self, segments: list[Path]) -> None:
        self._admit(sum(path.stat().st_size for path in self._retire(segments)))
        for suffix in SUFFIXES:
            with (merged := self.folder / "merged").open("xb") as target:
                for segment in segments:
                    with segment.with_suffix(suffix).open("rb") as source:
                        shutil.copyfileobj(source, target)
                    segment.with_suffix(suffix).unlink()
            merged.rename(segments[-1].with_suffix(suffix))

    def _compact(self, segments: list[Path], suffixes: Sequence[str]) -> None:
        """Rewrite what is live as one new segment. `suffixes` names all three files, or only the records."""
        old, self._record_bytes = self._retire(segments, suffixes), 0
        if DATA in suffixes:
            self.digests, self._data_bytes = set(), 0
        with contextlib.closing(Chain(self.folder)) as whole:
            self._new = _Segment(self._next_path())
            for record, blocks in whole.tree.walk():
                for digest in blocks.values():
                    if digest not in self.digests:
                        self._add_compressed(digest, whole.compressed(digest))
                record.blocks = tuple(
                    (at, base64.b64encode(b"".join(run)).decode()) for at, run in runs(blocks)
                )
                self._add_record(record)
            self._new.close()
        for path in old:
            path.unlink()
            if DATA not in suffixes:
                path.touch()
