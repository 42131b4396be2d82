"""Reads and writes the chunks of one project in an archive."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from torpor import faults
from torpor.checkpoints.archive.bucket import Bucket
from torpor.checkpoints.archive.index import ChunkLocation, Index
from torpor.checkpoints.chunks import packs
from torpor.checkpoints.chunks.codec import Codec, Compressed
from torpor.checkpoints.chunks.parallel import batches, each
from torpor.errors import DamagedError, InvalidError

SAFE_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}"

_TABLE_GUESS = 32 << 10
_SPAN_BYTES = 8 << 20
_BATCH_CHUNKS = 32  # few enough to be still in the processor's cache when they are taken
# Reading this much that is not wanted costs less than another request.
_GAP_BYTES = 512 << 10

_Span = list[tuple[ChunkLocation, bytes]]


def _safe(name: str) -> str:
    if not re.fullmatch(SAFE_NAME, name):
        raise InvalidError(f"{name[:40]!r} cannot name anything in the archive")
    return name


class ChunkStore:
    """One project's chunks, as of the last `refresh`.

    Call its methods from one thread; they start their own.
    """

    def __init__(
        self, bucket: Bucket, project: str, key: bytes | None, index_folder: Path, width: int
    ) -> None:
        self.bucket, self.project, self.width = bucket, _safe(project), width
        self.codec = Codec(key, project)
        self.index = Index(index_folder, project)
        self.packs: dict[str, int] = {}
        self.condemned: set[str] = set()
        self.unreadable: set[str] = set()
        """Packs whose tables are damaged and not in the index."""
        self.suspect: set[str] = set()
        """Packs in which this process met damage."""
        self.written: set[str] = set()
        self.written_bytes = 0

    def close(self) -> None:
        self.index.close()

    def key(self, kind: str, name: str | None = None) -> str:
        return f"projects/{self.project}/{kind}" + (f"/{_safe(name)}" if name is not None else "")

    def names(self, kind: str, pattern: str = SAFE_NAME) -> dict[str, int]:
        listed = self.bucket.sizes(self.key(kind))
        return {name: size for name, size in listed.items() if re.fullmatch(pattern, name)}

    def refresh(self) -> None:
        """Look at the bucket again. The order of these three reads matters."""
        # What was known before the listing and is not in it is gone for good.
        known = self.index.packs()
        # A mark is deleted after its pack, so a doomed pack is seen either marked or not at all.
        self.condemned = set(self.names("condemned", packs.NAME_PATTERN))
        self.packs = self.names("packs", packs.NAME_PATTERN)
        self.index.drop(known.keys() - self.packs.keys())
        self.unreadable = set()
        for name, table in each(self._read_table, self.packs.keys() - known.keys(), self.width):
            if table is None:
                self.unreadable.add(name)
            else:
                self.index.add(name, table)
                known[name] = table.size
        self.suspect |= {name for name, size in self.packs.items() if known.get(name, size) != size}

    def _read_table(self, name: str) -> tuple[str, packs.Table | None]:
        key = self.key("packs", name)
        data = self.bucket.get(key, 0, _TABLE_GUESS) or b""
        if (length := packs.table_length(data)) > len(data):
            data = self.bucket.get(key, 0, length) or b""
        try:
            return name, packs.read_table(name, data, self.codec, key)
        except DamagedError as error:
            if error.code == "format_too_new":
                raise
            return name, None

    def places(self, name: bytes) -> list[ChunkLocation]:
        """Every copy of a chunk, the most trusted first."""
        found = [place for place in self.index.places(name) if place.pack in self.packs]
        if len(found) > 1:
            found.sort(key=lambda place: (not self.is_sound(place.pack), place.pack))
        return found

    def is_sound(self, pack: str) -> bool:
        return pack not in self.condemned and pack not in self.suspect

    def sound_pack(self, name: bytes) -> str | None:
        """The pack that holds a chunk and is neither condemned nor damaged, if there is one."""
        places = self.places(name)
        return places[0].pack if places and self.is_sound(places[0].pack) else None

    def condemn(self, names: Iterable[str]) -> None:
        """Mark packs for deletion.

        A mark is never withdrawn, so any collection may finish what another began.
        """
        fresh = set(names) - self.condemned
        list(each(lambda name: self.bucket.put(self.key("condemned", name), b""), fresh, self.width))
        self.condemned |= fresh

    def write(self, chunks: Iterable[tuple[bytes, bytes]]) -> None:
        """Store those of these named chunks that are not yet in a sound pack."""
        in_flight: set[bytes] = set()

        def fill() -> Iterator[dict[bytes, bytes]]:
            pack: dict[bytes, bytes] = {}
            size = 0
            for name, chunk in chunks:
                if name in in_flight or self.sound_pack(name):
                    continue
                in_flight.add(name)
                pack[name] = chunk
                size += len(chunk)
                if size >= packs.FULL_BYTES or len(pack) >= packs.FULL_CHUNKS:
                    yield pack
                    pack, size = {}, 0
            if pack:
                yield pack

        for name, table in each(self._upload, fill(), self.width):
            self.index.add(name, table)
            self.packs[name] = table.size
            self.written.add(name)
            self.written_bytes += table.size
            in_flight.difference_update(row[0] for row in table.rows)
            faults.point("archive.pack_written")

    def _upload(self, chunks: dict[bytes, bytes]) -> tuple[str, packs.Table]:
        name = packs.new_name()
        data = packs.build(name, chunks, self.codec)
        self.bucket.put(self.key("packs", name), data)
        return name, packs.read_table(name, data, self.codec, name)

    def read(
        self,
        names: Iterable[bytes],
        take: Callable[[dict[bytes, bytes]], object] = lambda chunks: None,
        on_span: Callable[[], object] = lambda: None,
        take_stored: Callable[[bytes, bytes, Compressed], object] | None = None,
    ) -> set[bytes]:
        """Give `take` checked chunks by name, some at a time, on any thread. Returns those that are lost.

        `take_stored` gets each one's name, its bytes and its compressed form.
        """
        wanted = set(names)
        tried: set[tuple[bytes, str]] = set()
        looked_again = False
        while wanted:
            plan: dict[str, _Span] = defaultdict(list)
            for name in wanted:
                place = next((p for p in self.places(name) if (name, p.pack) not in tried), None)
                if place is not None:
                    plan[place.pack].append((place, name))
            if not plan:
                if looked_again:
                    break
                # A collection may have moved them.
                self.refresh()
            looked_again = not plan
            for span, good in each(
                lambda span: self._read_span(span, take, take_stored), _spans(plan), self.width
            ):
                wanted -= good or set()
                tried.update((name, place.pack) for place, name in span if name in wanted)
                if good is not None and len(good) < len(span):
                    self.suspect.add(span[0][0].pack)
                on_span()
        return wanted

    def _read_span(
        self,
        span: _Span,
        take: Callable[[dict[bytes, bytes]], object],
        take_stored: Callable[[bytes, bytes, Compressed], object] | None,
    ) -> tuple[_Span, set[bytes] | None]:
        first, last = span[0][0], span[-1][0]
        data = self.bucket.get(self.key("packs", first.pack), first.offset, last.offset + last.length)
        if data is None:
            return span, None
        good: set[bytes] = set()
        view = memoryview(data)
        for batch in batches(span, _BATCH_CHUNKS):
            stored = {name: view[place.offset - first.offset :][: place.length] for place, name in batch}
            take(chunks := {n: chunk for n, part in stored.items() if (chunk := self.codec.decode(n, part))})
            for name, chunk in chunks.items():
                good.add(name)
                if take_stored is not None:
                    take_stored(name, chunk, Compressed(self.codec.unseal(stored[name], name) or b""))
        return span, good

    def explain_loss(self, lost: set[bytes]) -> str:
        """Why these chunks cannot be read, for an error's message."""
        holders = {place.pack for name in lost for place in self.places(name)} or self.unreadable
        if not holders:
            return f"{len(lost)} of its chunks are in no pack"
        return f"{len(lost)} of its chunks cannot be read from {self.key('packs', min(holders))}"


def _spans(plan: dict[str, _Span]) -> Iterator[_Span]:
    for _, wanted in sorted(plan.items()):
        span: _Span = []
        for place, name in sorted(wanted):
            if span and (
                place.offset - span[-1][0].offset > _GAP_BYTES
                or place.offset - span[0][0].offset > _SPAN_BYTES
            ):
                yield span
                span = []
            span.append((place, name))
        yield span
