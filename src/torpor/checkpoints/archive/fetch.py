"""Downloads a checkpoint from the archive. Run again after an interruption, it keeps what had arrived."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

from torpor import durable, faults, sparse
from torpor.checkpoints.archive import chunked, listing, manifests
from torpor.checkpoints.archive.chunk_store import ChunkStore
from torpor.checkpoints.archive.manifests import Manifest, Tree
from torpor.checkpoints.chunks import codec
from torpor.checkpoints.chunks.parallel import Progress, batches, no_progress
from torpor.checkpoints.chunks.reading import read_at
from torpor.checkpoints.chunks.recipes import ZEROS
from torpor.errors import DamagedError

# Chunks are asked for pack by pack within a window, which bounds the plan's memory.
WINDOW_CHUNKS = 32768
_FLUSH_BYTES = 64 << 20
_MAX_RUN = 64  # chunks in one write; a file may repeat one chunk without end


def find(chunk_store: ChunkStore, name: str) -> Manifest:
    if (manifest := manifests.read(chunk_store, name)) is None:
        raise DamagedError(f"the archive has no {chunk_store.key('manifests', name)}", code="archive_missing")
    return manifest


def fetch(
    chunk_store: ChunkStore,
    manifest: Manifest,
    targets: Mapping[str, Path],
    progress: Progress = no_progress,
    seeds: Sequence[tuple[str, str, str]] = (),
) -> None:
    """Write the trees with these labels at these paths, checked and flushed.

    A target must be absent, or left by an earlier fetch of the same tree. The caller gives it its final name.
    A seed is a manifest's name, a label, and where that tree is on this disk. No chunk of it is downloaded.
    """

    def lost(names: set[bytes]) -> DamagedError:
        return codec.damaged(
            f"checkpoint {manifest.name}", f"{chunk_store.explain_loss(names)}; run `torpor verify`"
        )

    chunk_store.refresh()
    trees = {}
    for label, top in targets.items():
        tree = manifests.read_tree(chunk_store, manifest.roots.get(label, ZEROS))
        if not isinstance(tree, Tree):
            raise lost(tree)
        trees[top] = tree
    total, done = sum(piece[3] for tree in trees.values() for piece in tree.layout()), 0

    on_disk = dict(_chunks_of(chunk_store, seeds))

    def report(filled: int) -> None:
        progress(done + filled, total)

    for top, tree in trees.items():
        with ThreadPoolExecutor(1) as flusher:
            download = _TreeDownload(top, tree.without(listing.CHUNKED), flusher, report)
            if missing := download.run(chunk_store, on_disk):
                raise lost(missing)
        done += download.done
        for entry, pieces in tree.files():
            if entry.kind == listing.CHUNKED:
                formers = [Path(folder, entry.path) for *_, folder in seeds]
                if missing := chunked.download(chunk_store, top / entry.path, pieces, formers, report):
                    raise lost(missing)
                durable.sync(top)
                done += sum(piece[3] for piece in Tree([entry], pieces).layout())
    progress(total, total)


def _chunks_of(
    chunk_store: ChunkStore, seeds: Sequence[tuple[str, str, str]]
) -> Iterator[tuple[bytes, tuple[str, int]]]:
    for name, label, top in seeds:
        with contextlib.suppress(DamagedError):
            tree = manifests.read_tree(chunk_store, find(chunk_store, name).roots.get(label, ZEROS))
            if isinstance(tree, Tree):
                for chunk, path, offset, _ in tree.without(listing.CHUNKED).layout():
                    yield chunk, (os.path.join(top, path), offset)


def _read_seed(path: str, offset: int, length: int) -> bytes:
    try:
        return read_at(path, offset, length)
    except OSError:  # nothing keeps a seed from being removed
        return b""


class _TreeDownload:
    """Writes one tree's files to disk."""

    def __init__(self, top: Path, tree: Tree, flusher: Executor, progress: Callable[[int], None]) -> None:
        self._top, self._tree, self._flusher, self._progress = top, tree, flusher, progress
        self._wanted: dict[bytes, list[tuple[str, int]]] = defaultdict(list)
        self._arrived: list[int] = []
        self._flushes: list[Future[None]] = []
        self.done = 0

    def run(self, chunk_store: ChunkStore, on_disk: Mapping[bytes, tuple[str, int]]) -> set[bytes]:
        """Write and flush the tree. Returns the chunks that could not be read."""
        resuming = self._top.exists()
        listing.lay_out(self._top, self._tree.entries)
        paths = {entry.path: str(self._top / entry.path) for entry in self._tree.entries}
        for window in batches(self._tree.layout(), WINDOW_CHUNKS):
            self._wanted.clear()
            for name, path, offset, length in window:
                if resuming and chunk_store.codec.name(read_at(paths[path], offset, length)) == name:
                    self.done += length
                elif (
                    name in on_disk
                    and chunk_store.codec.name(chunk := _read_seed(*on_disk[name], length)) == name
                ):
                    write_at(paths[path], offset, chunk)
                    self.done += length
                else:
                    self._wanted[name].append((paths[path], offset))
            if missing := chunk_store.read(self._wanted, self._take, self._note_arrivals):
                return missing
        for flush in self._flushes:
            flush.result()
        listing.flush(self._top, self._tree.entries)
        return set()

    def _take(self, chunks: dict[bytes, bytes]) -> None:
        """Write chunks to their files, joining neighbours, since one large write costs less."""
        runs: list[tuple[str, int, list[bytes]]] = []
        end = None
        for path, offset, name in sorted((*at, each) for each in chunks for at in self._wanted[each]):
            if (path, offset) != end or len(runs[-1][2]) >= _MAX_RUN:
                runs.append((path, offset, []))
            runs[-1][2].append(chunks[name])
            end = path, offset + len(chunks[name])
        for path, offset, parts in runs:
            write_at(path, offset, data := b"".join(parts))
            self._arrived.append(len(data))

    def _note_arrivals(self) -> None:
        while self._arrived:
            self.done += self._arrived.pop()
        self._progress(self.done)
        # The disk works while the processor does, which leaves little for the last flush.
        if self.done > (len(self._flushes) + 1) * _FLUSH_BYTES and (
            not self._flushes or self._flushes[-1].done()
        ):
            large = [entry for entry in self._tree.entries if entry.size > _FLUSH_BYTES]
            self._flushes.append(self._flusher.submit(listing.flush, self._top, large))
        faults.point("fetch.chunks_written")


def write_at(path: str, offset: int, data: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        sparse.write_at(descriptor, data, offset)
    finally:
        os.close(descriptor)
