"""Brings a checkpoint back. Run again after an interruption, it keeps what had arrived."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from torpor import faults
from torpor.checkpoints.archive import codec, listing, manifests
from torpor.checkpoints.archive.manifests import Manifest, Tree
from torpor.checkpoints.archive.parallel import Progress, batches, unwatched
from torpor.checkpoints.archive.shelf import Shelf
from torpor.errors import DamagedError

# Chunks are asked for pack by pack within a window, which bounds the plan's memory.
_WINDOW_CHUNKS = 32768


def find(shelf: Shelf, name: str) -> Manifest:
    if (manifest := manifests.read(shelf, name)) is None:
        raise DamagedError(f"the archive has no {shelf.key('manifests', name)}", code="archive_missing")
    return manifest


def fetch(
    shelf: Shelf, manifest: Manifest, targets: Mapping[str, Path], progress: Progress = unwatched
) -> None:
    """Write the trees with these labels at these paths, checked and flushed.

    A target must be absent, or left by an earlier fetch of the same tree. The caller gives it its final name.
    """

    def lost(names: set[bytes]) -> DamagedError:
        return codec.damaged(f"checkpoint {manifest.name}", f"{shelf.blame(names)}; run `torpor verify`")

    shelf.refresh()
    trees = {}
    for label, top in targets.items():
        tree = manifests.read_tree(shelf, manifest.roots.get(label, manifests.ZEROS))
        if not isinstance(tree, Tree):
            raise lost(tree)
        trees[top] = tree
    total = sum(piece[3] for tree in trees.values() for piece in tree.layout())
    done = 0
    wanted: dict[bytes, list[tuple[str, int]]] = defaultdict(list)
    arrived: list[int] = []

    def take(name: bytes, chunk: bytes) -> None:
        for path, offset in wanted[name]:
            _write_at(path, offset, chunk)
        arrived.append(len(chunk) * len(wanted[name]))

    def report() -> None:
        nonlocal done
        while arrived:
            done += arrived.pop()
        progress(done, total)
        faults.point("fetch.chunks_written")

    for top, tree in trees.items():
        resuming = top.exists()
        listing.lay_out(top, tree.entries)
        paths = {entry.path: str(top / entry.path) for entry in tree.entries}
        for window in batches(tree.layout(), _WINDOW_CHUNKS):
            wanted.clear()
            for name, path, offset, length in window:
                if resuming and shelf.codec.name(_read_at(paths[path], offset, length)) == name:
                    done += length
                else:
                    wanted[name].append((paths[path], offset))
            if missing := shelf.read(wanted, take, report):
                raise lost(missing)
        listing.flush(top, tree.entries)
    progress(total, total)


def _read_at(path: str, offset: int, length: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), length, offset)


def _write_at(path: str, offset: int, data: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        while data:
            count = os.pwrite(descriptor, data, offset)
            data, offset = data[count:], offset + count
    finally:
        os.close(descriptor)
