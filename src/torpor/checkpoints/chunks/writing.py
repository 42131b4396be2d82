"""Writes a chunked file on this host's disk, storing only the chunks that its earlier versions lack."""

from __future__ import annotations

import contextlib
import itertools
import os
import struct
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from blake3 import blake3

from torpor import durable, faults
from torpor.checkpoints.chunks import chunker, packs, reading, recipes
from torpor.checkpoints.chunks.chunker import MAX_CHUNK
from torpor.checkpoints.chunks.codec import PLAIN, Compressed
from torpor.checkpoints.chunks.reading import ChunkedFile, Place
from torpor.checkpoints.chunks.recipes import PIECE, ZEROS, Piece

_THREADS = 2
_SMALL_BYTES = 4 << 20
_MAX_SMALL_PACKS = 32  # past this, the smaller half become one
_WASTE_SHARE = 4  # mostly unused packs stay until the waste is this part of the rest, since a copy costs too
_MAX_ZEROS = 1 << 31
_WINDOW = 1 << 20  # small enough to be still in the processor's cache when it is hashed


class Packs:
    """The packs of a file that is being written. Close it after use.

    It begins with links to the packs of the `formers`, and with any that an interrupted attempt left. Each is
    read first, so that no damaged chunk is relied on.
    """

    def __init__(self, path: Path, formers: Iterable[Path] = ()) -> None:
        self.path = path
        self.old: dict[bytes, Place] = {}
        self.added_bytes = 0
        self._sizes: dict[Path, int] = {}
        self._new: set[bytes] = set()
        self._batch: dict[bytes, bytes] = {}
        self._batch_bytes = 0
        self._lock = threading.Lock()
        self._pool, self._writes = ThreadPoolExecutor(_THREADS), deque[Future[int]]()
        for pack in recipes.packs_of(path):
            durable.sync(pack)
        for pack in itertools.chain.from_iterable(map(recipes.packs_of, formers)):
            with contextlib.suppress(OSError):  # it has just gone, or can take no more links
                os.link(pack, path.with_name(pack.name))
        for pack in recipes.packs_of(path):
            if (table := reading.table_of(pack)) and reading.is_whole(pack, table):
                self._sizes[pack] = table.size - table.start
                self.old.update((name, (pack, offset, length)) for name, offset, length in table.rows)
            else:
                pack.unlink()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def __contains__(self, name: bytes) -> bool:
        return name in self.old or name in self._new

    def put(self, name: bytes, chunk: bytes) -> None:
        """Store a chunk, which may be `Compressed`. Any thread may call this."""
        with self._lock:
            self._new.add(name)
            self._batch[name] = chunk
            self._batch_bytes += len(chunk)
            if self._batch_bytes >= packs.FULL_BYTES or len(self._batch) >= packs.FULL_CHUNKS:
                self._end_pack()

    def finish(self, pieces: Sequence[Piece]) -> str:
        """Write the recipe, and flush it and the new packs. Returns the recipe's digest."""
        self._end_pack()  # chunks that have lasted go into other packs than new ones, most of which will not
        self._drop_waste(dict(pieces))
        self._end_pack()
        recipe = b"".join(itertools.starmap(PIECE.pack, pieces))
        self.added_bytes += _write(recipes.path_of(self.path), recipe)
        while self._writes:
            self.added_bytes += self._writes.popleft().result()
        return blake3(recipe).hexdigest()

    def _drop_waste(self, lengths: dict[bytes, int]) -> None:
        """Let go of old packs that are unused, wasteful or too many, and copy out what is needed of them."""
        used: dict[Path, list[bytes]] = {pack: [] for pack in self._sizes}
        stored, plain = Counter[Path](), Counter[Path]()
        for name, length in lengths.items():
            if place := self.old.get(name):
                used[place[0]].append(name)
                stored[place[0]] += place[2]
                plain[place[0]] += length
        going = [pack for pack in self._sizes if not stored[pack]]
        waste = sum(size - stored[pack] for pack, size in self._sizes.items() if stored[pack])
        if waste > stored.total() // _WASTE_SHARE:
            going = [pack for pack, size in self._sizes.items() if 2 * stored[pack] < size]
        small = sorted((p for p in used.keys() - going if plain[p] < _SMALL_BYTES), key=plain.__getitem__)
        for pack in going + (small[: len(small) // 2] if len(small) > _MAX_SMALL_PACKS else []):
            for name in used[pack]:
                self.put(name, Compressed(reading.read_at(*self.old[name])))
            pack.unlink()

    def _end_pack(self) -> None:
        if self._batch:
            while len(self._writes) > _THREADS:
                self.added_bytes += self._writes.popleft().result()
            self._writes.append(self._pool.submit(self._write_pack, self._batch))
            self._batch, self._batch_bytes = {}, 0

    def _write_pack(self, chunks: dict[bytes, bytes]) -> int:
        name = packs.new_name()
        size = _write(recipes.pack_path(self.path, name), packs.build(name, chunks, PLAIN))
        faults.point("chunks-written")
        return size


def _write(path: Path, data: bytes) -> int:
    path.unlink(missing_ok=True)  # never in place, since another folder may have a link to it
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return len(data)


class Writer(Packs):
    """Writes a chunked file from its first byte to its last."""

    def __init__(self, path: Path, formers: Sequence[Path] = ()) -> None:
        super().__init__(path, formers)
        self.pieces: list[Piece] = []
        self.size = 0
        # The chunk that followed each one last time. It is only a guess, which spares the search for a cut.
        self._next: dict[bytes, Piece] = {}
        self._last = ZEROS
        for former in formers[:1]:
            with contextlib.suppress(OSError, struct.error):
                pieces = PIECE.iter_unpack(recipes.path_of(former).read_bytes())
                chunks = [piece for piece in pieces if piece[0] in self.old and 0 < piece[1] <= MAX_CHUNK]
                self._next = dict(zip([ZEROS, *(name for name, _ in chunks)], chunks, strict=False))

    def add(self, chunk: bytes) -> None:
        """Append one chunk."""
        if (name := blake3(chunk).digest()) not in self:
            self.put(name, chunk)
        self._append(name, len(chunk))

    def add_zeros(self, length: int) -> None:
        self.size += length
        if self.pieces and self.pieces[-1][0] == ZEROS:
            length += self.pieces.pop()[1]
        self.pieces += [(ZEROS, min(_MAX_ZEROS, length - at)) for at in range(0, length, _MAX_ZEROS)]

    def add_same(self, former: ChunkedFile, length: int) -> None:
        """Append what `former` has at the same offset. A chunk that the packs hold is not read."""
        end, index = self.size + length, former.index_at(self.size)
        while self.size < end:
            (name, size), start = former.pieces[index], former.starts[index]
            stop, index = min(end, start + size), index + 1
            if name == ZEROS:
                self.add_zeros(stop - self.size)
            elif stop - self.size < size:
                self.add(former.pread(stop - self.size, self.size))
            else:
                if name not in self:
                    self.put(name, former.read(start, name, size)[1])
                self._append(name, size)

    def add_file(self, descriptor: int, is_complete: Callable[[int], bool] = lambda size: True) -> None:
        """Cut a whole file into chunks.

        While another process still appends to it, `is_complete` waits until the file has the size that it is
        given and returns False, or until the file is complete.
        """
        buffer, complete = bytearray(_WINDOW + MAX_CHUNK), False
        while True:
            complete = complete or is_complete(self.size + len(buffer))
            if complete and not self._skip_hole(descriptor):
                return
            count = os.preadv(descriptor, [buffer], self.size)
            self._cut(buffer if count == len(buffer) else buffer[:count], min(count, _WINDOW))

    def _skip_hole(self, descriptor: int) -> bool:
        """Append the hole that comes next, if one does. False at the file's end."""
        data = durable.next_data(descriptor, self.size)
        self.add_zeros((os.fstat(descriptor).st_size if data is None else data) - self.size)
        return data is not None

    def _cut(self, data: bytearray, limit: int) -> None:
        view, start = memoryview(data), 0
        while start < limit:
            guess = self._next.get(self._last)
            if guess and blake3(view[start : (end := start + guess[1])]).digest() == guess[0]:
                end = min(end, len(data))
                self._append(guess[0], end - start)
            elif (end := chunker.end_of_zeros(data, start)) > start:
                self.add_zeros(end - start)
            else:
                self.add(bytes(view[start : (end := chunker.end_of_chunk(data, start))]))
            start = end

    def _append(self, name: bytes, length: int) -> None:
        self.pieces.append((name, length))
        self.size, self._last = self.size + length, name
