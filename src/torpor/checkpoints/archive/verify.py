"""Reads every byte of a project's archive, and says what is damaged and which checkpoints that costs."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from blake3 import blake3

from torpor.checkpoints.archive import manifests
from torpor.checkpoints.archive.chunk_store import ChunkStore
from torpor.checkpoints.archive.manifests import Manifest, Tree
from torpor.checkpoints.chunks import packs
from torpor.checkpoints.chunks.parallel import Progress, each, no_progress
from torpor.errors import DamagedError


@dataclass
class Damage:
    object: str
    problem: str
    checkpoints: list[str] = field(default_factory=list)
    """Those that cannot be fetched whole because of it."""
    missing: bool = False


@dataclass
class Verified:
    objects: int
    bytes: int
    damage: list[Damage]


def _problem(error: DamagedError) -> str:
    return error.message.partition(" is damaged: ")[2] or error.message


def _check_pack(chunk_store: ChunkStore, pack: str) -> tuple[str, str | None, set[bytes] | None]:
    """The pack, its problem, and its bad chunks: None if that is all of them."""
    key = chunk_store.key("packs", pack)
    if (data := chunk_store.bucket.get(key)) is None:
        return pack, None, None
    try:
        table = packs.read_table(pack, data, chunk_store.codec, key)
    except DamagedError as error:
        return pack, _problem(error), None
    bad = {
        name
        for name, at, length in table.rows
        if chunk_store.codec.decode(name, data[at : at + length]) is None
    }
    if len(data) != table.size:
        return pack, f"it has {len(data)} bytes and should have {table.size}", bad
    if bad or blake3(memoryview(data)[table.start :]).digest() != table.digest:
        return pack, f"its checksum is wrong, and {len(bad)} of its {len(table.rows)} chunks are lost", bad
    return pack, None, bad


def verify(
    chunk_store: ChunkStore, expected: Collection[str] = (), progress: Progress = no_progress
) -> Verified:
    """Check every pack and manifest, and condemn damaged packs.

    `expected` names checkpoints that must be there.
    """
    damage: dict[str, Damage] = {}
    listed = chunk_store.names("manifests")
    found: list[Manifest] = []
    for name in sorted({*listed, *expected}):
        key = chunk_store.key("manifests", name)
        try:
            if manifest := manifests.read(chunk_store, name):
                found.append(manifest)
            elif name in expected:
                damage[key] = Damage(key, "it is missing", [name], missing=True)
        except DamagedError as error:
            damage[key] = Damage(key, _problem(error), [name])

    chunk_store.refresh()
    sizes, done = dict(chunk_store.packs), 0
    total = sum(sizes.values())
    bad: dict[str, set[bytes] | None] = {}
    for pack, problem, chunks in each(lambda pack: _check_pack(chunk_store, pack), sizes, chunk_store.width):
        if problem:
            bad[pack] = chunks
            damage[chunk_store.key("packs", pack)] = Damage(chunk_store.key("packs", pack), problem)
        done += sizes[pack]
        progress(done, total)
    chunk_store.condemn(bad)

    chunk_store.refresh()
    culprits: dict[bytes, set[str | None]] = {}
    for manifest in found:
        for root in set(manifest.roots.values()) - culprits.keys():
            culprits[root] = _culprits(chunk_store, root, bad)
        blamed = set[str | None]().union(*(culprits[root] for root in manifest.roots.values()))
        # What was deleted and collected meanwhile is not damaged.
        if blamed and chunk_store.bucket.get(chunk_store.key("manifests", manifest.name)) is not None:
            for key in _keys(chunk_store, manifest, blamed):
                missing = "/packs/" in key
                problem = "it is missing" if missing else "some of its chunks are in no pack"
                damage.setdefault(key, Damage(key, problem, missing=missing)).checkpoints.append(
                    manifest.name
                )
    return Verified(len(sizes) + len(listed), total + sum(listed.values()), list(damage.values()))


def _culprits(chunk_store: ChunkStore, root: bytes, bad: dict[str, set[bytes] | None]) -> set[str | None]:
    """The packs that fail this tree. None stands for a chunk that is in no known pack."""
    tree = manifests.read_tree(chunk_store, root)
    culprits: set[str | None] = set()
    for name in (*manifests.names_in(root), *tree.chunks()) if isinstance(tree, Tree) else tree:
        holders = [place.pack for place in chunk_store.places(name)]
        if all(pack in bad and ((chunks := bad[pack]) is None or name in chunks) for pack in holders):
            culprits.update(holders or [None])
    return culprits or (set() if isinstance(tree, Tree) else {None})


def _keys(chunk_store: ChunkStore, manifest: Manifest, blamed: set[str | None]) -> list[str]:
    names = set(filter(None, blamed))
    if None in blamed:
        gone = {
            pack for pack in manifest.packs if re.fullmatch(packs.NAME_PATTERN, pack)
        } - chunk_store.packs.keys()
        names |= chunk_store.unreadable & set(manifest.packs) or chunk_store.unreadable or gone
    return [chunk_store.key("packs", name) for name in sorted(names)] or [
        chunk_store.key("manifests", manifest.name)
    ]
