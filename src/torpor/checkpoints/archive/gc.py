"""Frees what no manifest needs. The package's docstring says why this is safe beside saves."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from torpor import faults
from torpor.checkpoints.archive import manifests
from torpor.checkpoints.archive.chunk_store import ChunkStore
from torpor.checkpoints.archive.manifests import Tree
from torpor.checkpoints.chunks import codec, packs
from torpor.checkpoints.chunks.parallel import each
from torpor.errors import DamagedError

# A pack is copied to be rid of its dead chunks only if they are at least this share of it.
_WORTH_COPYING = 0.2


@dataclass
class Collected:
    removed_packs: int = 0
    freed_bytes: int = 0
    kept_bytes: int = 0
    problems: list[str] = field(default_factory=list)


def collect(
    chunk_store: ChunkStore, *, spare_since: float, dry_run: bool = False, without: Collection[str] = ()
) -> Collected:
    """Delete the packs that are unneeded or mostly dead, after copying out their live chunks.

    Packs written from `spare_since` on are left, as a save may be about to name them. That only saves work:
    a save whose packs are taken sends them again. A dry run can count as though the manifests in `without`
    were deleted.
    """
    marked: set[bytes] = set()
    try:
        _mark(chunk_store, marked, without if dry_run else ())
        victims = _victims(chunk_store, spare_since)
        if dry_run:
            freed = sum(chunk_store.packs[pack] - live for pack, live in victims.items())
            return Collected(len(victims), freed, sum(chunk_store.packs.values()) - freed)
        chunk_store.condemn(victims)
        faults.point("gc.condemned")
        # Only a pack condemned before the manifests are read may be deleted on their evidence.
        doomed = set(chunk_store.condemned)
        _mark(chunk_store, marked, ())
    except DamagedError as error:
        if error.code == "format_too_new":
            raise
        # Nobody knows what a damaged checkpoint needs, and it may yet be put right from a backup.
        problem = (
            f"nothing was collected in project {chunk_store.project}, because {error}; run `torpor verify`"
        )
        return Collected(kept_bytes=sum(chunk_store.names("packs").values()), problems=[problem])
    result = _remove(chunk_store, doomed)
    for kind in ("packs", "manifests", "condemned"):
        chunk_store.bucket.tidy(chunk_store.key(kind))
    return result


def _mark(chunk_store: ChunkStore, marked: set[bytes], without: Collection[str]) -> None:
    names = chunk_store.names("manifests").keys() - set(without)
    found = list(filter(None, each(lambda name: manifests.read(chunk_store, name), names, chunk_store.width)))
    chunk_store.refresh()
    for manifest in found:
        for root in set(manifest.roots.values()) - marked:
            tree = manifests.read_tree(chunk_store, root)
            if not isinstance(tree, Tree):
                if manifests.read(chunk_store, manifest.name) is None:
                    break  # Deleted and collected meanwhile.
                raise codec.damaged(f"checkpoint {manifest.name}", chunk_store.explain_loss(tree))
            chunk_store.index.mark_live(manifests.names_in(root))
            chunk_store.index.mark_live(tree.chunks())
            marked.add(root)


def _victims(chunk_store: ChunkStore, spare_since: float) -> dict[str, int]:
    """The packs to be rid of, and the bytes of each that must be copied first."""
    victims = {}
    for pack, size in chunk_store.packs.items():
        if chunk_store.is_sound(pack) and packs.written_at(pack) >= spare_since:
            continue
        # Of a chunk that is stored twice, one copy counts.
        rows = [
            length
            for name, length in chunk_store.index.live_in(pack)
            if chunk_store.sound_pack(name) in (pack, None)
        ]
        live = sum(rows) + packs.overhead(len(rows)) if rows else 0
        if not chunk_store.is_sound(pack) or live <= size * (1 - _WORTH_COPYING):
            victims[pack] = min(live, size)
    if chunk_store.unreadable and not all(map(chunk_store.places, chunk_store.index.live_names())):
        for pack in chunk_store.unreadable:
            victims.pop(pack, None)
    return victims


def _remove(chunk_store: ChunkStore, doomed: set[str]) -> Collected:
    def stranded(pack: str) -> list[bytes]:
        return [name for name, _ in chunk_store.index.live_in(pack) if not chunk_store.sound_pack(name)]

    def rescued() -> Iterator[tuple[bytes, bytes]]:
        for pack in sorted(doomed):
            names = stranded(pack)
            chunks: dict[bytes, bytes] = {}
            chunk_store.read(names, chunks.update)
            yield from ((name, chunks[name]) for name in names if name in chunks)

    # A copy elsewhere is about to become the only one, so it must be good.
    for pack in doomed:
        chunk_store.read(name for name, _ in chunk_store.index.live_in(pack) if chunk_store.sound_pack(name))
    chunk_store.write(rescued())
    faults.point("gc.copied")
    # Another collection may have condemned the new packs by now.
    chunk_store.refresh()
    needed = {pack for pack in doomed if stranded(pack)}
    if doomed & chunk_store.unreadable and not all(map(chunk_store.places, chunk_store.index.live_names())):
        needed |= doomed & chunk_store.unreadable

    def delete(pack: str) -> None:
        chunk_store.bucket.delete(chunk_store.key("packs", pack))
        faults.point("gc.pack_deleted")
        chunk_store.bucket.delete(chunk_store.key("condemned", pack))

    list(each(delete, doomed - needed, chunk_store.width))
    chunk_store.index.drop(doomed - needed)
    sizes = [chunk_store.packs[pack] for pack in doomed - needed if pack in chunk_store.packs]
    return Collected(
        removed_packs=len(sizes),
        freed_bytes=max(0, sum(sizes) - chunk_store.written_bytes),
        kept_bytes=sum(chunk_store.packs.values()) - sum(sizes),
        problems=[
            f"{chunk_store.key('packs', pack)} is damaged and still needed, so it was kept; "
            "run `torpor verify`"
            for pack in sorted(needed & (chunk_store.suspect | chunk_store.unreadable))
        ],
    )
