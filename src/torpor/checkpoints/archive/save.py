"""Puts a checkpoint into the archive. Run again after an interruption, it sends only what is not there."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from blake3 import blake3

from torpor import durable, faults
from torpor.checkpoints.archive import chunked, listing, manifests
from torpor.checkpoints.archive.chunk_store import ChunkStore
from torpor.checkpoints.archive.manifests import Manifest, Tree
from torpor.checkpoints.chunks import chunker
from torpor.checkpoints.chunks.parallel import Progress, batches, no_progress
from torpor.checkpoints.chunks.reading import FileDamagedError
from torpor.checkpoints.chunks.recipes import PIECE, ZEROS
from torpor.errors import DamagedError, UnavailableError

_ATTEMPTS = 5
_READ_BACK_CHUNKS = 32768


@dataclass(frozen=True)
class Source:
    """A file or folder to store."""

    label: str
    path: str
    digests: Mapping[str, str] = field(default_factory=dict)
    """What some of its files must hash to, so that damage is never archived."""
    shared: bool = False
    """The label is the digest of its content, so a copy that is already stored need not be cut again."""
    former: str | None = None
    """A manifest that has the `unchanged` files under the same label, so that they need not be read."""
    unchanged: Sequence[str] = ()
    chunked: Mapping[str, int] = field(default_factory=dict)
    """The sizes of a checkpoint's chunked files. `digests` then names all of its files."""

    @classmethod
    def of_checkpoint(cls, label: str, folder: Path, text: bytes) -> Source:
        """The checkpoint in a folder, whose manifest has this text."""
        files = json.loads(text)["files"]
        digests = {name: file["digest"] for name, file in files.items()}
        sizes = {name: file["size"] for name, file in files.items() if file.get("chunked")}
        return cls(label, str(folder), digests | {"manifest.json": blake3(text).hexdigest()}, chunked=sizes)

    def entries(self) -> list[listing.Entry]:
        top = Path(self.path)
        if not self.chunked:
            return listing.scan(top)
        found = [listing.Entry(name, listing.CHUNKED, size) for name, size in self.chunked.items()]
        for name in self.digests.keys() - self.chunked.keys():
            if (top / name).exists():
                found.append(listing.Entry(name, "file", (top / name).stat().st_size))
        return [listing.Entry("", "folder"), *sorted(found)]


def save(
    chunk_store: ChunkStore,
    name: str,
    sources: Sequence[Source],
    about: dict[str, Any],
    *,
    read_back: bool = True,
    progress: Progress = no_progress,
) -> None:
    """Store a checkpoint. When this returns the archive's copy is complete, whatever collections are running.

    With `read_back`, chunks that were already stored are read and checked before they are relied on.
    """
    chunk_store.refresh()
    for _ in range(_ATTEMPTS):
        trees = store(chunk_store, sources, progress)
        if read_back and not _reads_back(chunk_store, [trees[s.label] for s in sources if not s.shared]):
            continue
        faults.point("archive.chunks_stored")
        if None not in (holders := _packs_holding(chunk_store, trees)):
            roots = {label: root for label, (root, _) in trees.items()}
            manifests.write(chunk_store, Manifest(name, roots, sorted(filter(None, holders)), about))
            faults.point("archive.manifest_written")
            chunk_store.refresh()
            if None not in _packs_holding(chunk_store, trees):
                return
    raise UnavailableError(
        f"the archive kept losing the chunks of {name} while they were being stored; run `torpor verify`",
        code="archive_unavailable",
    )


def _needs(root: bytes, tree: Tree) -> Iterator[bytes]:
    yield from manifests.names_in(root)
    yield from tree.chunks()


def _packs_holding(chunk_store: ChunkStore, trees: dict[str, tuple[bytes, Tree]]) -> set[str | None]:
    return {chunk_store.sound_pack(name) for root, tree in trees.values() for name in _needs(root, tree)}


def _reads_back(chunk_store: ChunkStore, trees: list[tuple[bytes, Tree]]) -> bool:
    old = (
        name
        for root, tree in trees
        for name in _needs(root, tree)
        if chunk_store.sound_pack(name) not in chunk_store.written
    )
    lost = [chunk_store.read(batch) for batch in batches(old, _READ_BACK_CHUNKS)]
    chunk_store.condemn(chunk_store.suspect & chunk_store.packs.keys())
    return not any(lost)


def is_stored(chunk_store: ChunkStore, root: bytes) -> bool:
    """Whether every chunk of a tree is in a pack that can be relied on."""
    return _stored_tree(chunk_store, root) is not None


def _stored_tree(chunk_store: ChunkStore, root: bytes) -> Tree | None:
    tree = manifests.read_tree(chunk_store, root)
    return tree if isinstance(tree, Tree) and all(map(chunk_store.sound_pack, _needs(root, tree))) else None


def _already_stored(chunk_store: ChunkStore, source: Source) -> tuple[bytes, Tree] | None:
    root = chunk_store.index.known_root(source.label) if source.shared else None
    return (root, tree) if root and (tree := _stored_tree(chunk_store, root)) else None


def _reusable(chunk_store: ChunkStore, source: Source) -> dict[str, bytes]:
    """The pieces of those unchanged files whose chunks can all be relied on, by path."""
    try:
        former = manifests.read(chunk_store, source.former) if source.former else None
    except DamagedError:
        return {}
    tree = (
        former
        and source.label in former.roots
        and manifests.read_tree(chunk_store, former.roots[source.label])
    )
    return {
        entry.path: pieces
        for entry, pieces in (tree.files() if isinstance(tree, Tree) else ())
        if entry.path in source.unchanged and all(map(chunk_store.sound_pack, Tree([entry], pieces).chunks()))
    }


def _damaged(path: Path) -> DamagedError:
    return DamagedError(
        f"{path} is not what was written, so it was not archived; run `torpor verify`",
        code="checkpoint_damaged",
    )


def store(
    chunk_store: ChunkStore, sources: Sequence[Source], progress: Progress = no_progress
) -> dict[str, tuple[bytes, Tree]]:
    """Store the sources' chunks, and return each one's root and tree.

    Until a manifest names them, they may be collected.
    """
    trees = {source.label: found for source in sources if (found := _already_stored(chunk_store, source))}
    todo = [(source, source.entries()) for source in sources if source.label not in trees]
    total, done = sum(entry.size for _, entries in todo for entry in entries), 0

    def advance(count: int) -> None:
        nonlocal done
        progress(done := done + count, total)

    def blocks(path: Path, size: int, digest: str | None) -> Iterator[bytes]:
        hasher = blake3()
        with path.open("rb", buffering=0) as file:
            for block in iter(partial(file.read, chunker.BLOCK), b""):
                if digest:
                    hasher.update(block)
                yield block
                size -= len(block)
                advance(len(block))
        if size or (digest and hasher.hexdigest() != digest):
            raise _damaged(path)

    def chunks(source: Source, entries: list[listing.Entry]) -> Iterator[tuple[bytes, bytes]]:
        top, pieces = Path(source.path), bytearray()
        if absent := source.digests.keys() - {entry.path for entry in entries if entry.has_content}:
            raise _damaged(top / min(absent))
        if source.shared and durable.digest(top) != source.label:
            raise _damaged(top)
        reusable = _reusable(chunk_store, source)
        for entry in filter(lambda entry: entry.has_content, entries):
            if entry.path in reusable:
                pieces += reusable[entry.path]
                continue
            if entry.kind == listing.CHUNKED:
                path, digest = top / entry.path, source.digests[entry.path]
                try:
                    pieces += yield from chunked.lacking(chunk_store, path, digest, advance)
                except FileDamagedError as error:
                    raise _damaged(error.path) from error
                continue
            for batch in chunker.cut(blocks(top / entry.path, entry.size, source.digests.get(entry.path))):
                for piece in batch:
                    if isinstance(piece, int):
                        pieces += PIECE.pack(ZEROS, piece)
                    else:
                        name = chunk_store.codec.name(piece)
                        pieces += PIECE.pack(name, len(piece))
                        yield name, piece
        tree = Tree(entries, bytes(pieces))
        parts = [(chunk_store.codec.name(part), part) for part in tree.parts()]
        trees[source.label] = b"".join(name for name, _ in parts), tree
        yield from parts

    # Shared files outlive a checkpoint. In packs of their own, they are not copied when it is collected.
    for shared in (True, False):
        chunk_store.write(
            chunk for source, entries in todo if source.shared == shared for chunk in chunks(source, entries)
        )
    for source, _ in todo:
        if source.shared:
            chunk_store.index.remember_root(source.label, trees[source.label][0])
    return trees
