"""Frees what no manifest needs. The package's docstring says why this is safe beside saves."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from torpor import faults
from torpor.checkpoints.archive import codec, manifests, packs
from torpor.checkpoints.archive.chunk_store import Shelf
from torpor.checkpoints.archive.manifests import Tree
from torpor.checkpoints.archive.parallel import each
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
    shelf: Shelf, *, spare_since: float, dry_run: bool = False, without: Collection[str] = ()
) -> Collected:
    """Packs written from `spare_since` on are left, as a save may be about to name them.

    That only saves work: a save whose packs are taken sends them again. A dry run can count as though the
    manifests in `without` were deleted.
    """
    marked: set[bytes] = set()
    try:
        _mark(shelf, marked, without if dry_run else ())
        victims = _victims(shelf, spare_since)
        if dry_run:
            freed = sum(shelf.packs[pack] - live for pack, live in victims.items())
            return Collected(len(victims), freed, sum(shelf.packs.values()) - freed)
        shelf.condemn(victims)
        faults.point("gc.condemned")
        # Only a pack condemned before the manifests are read may be deleted on the strength of them.
        doomed = set(shelf.condemned)
        _mark(shelf, marked, ())
    except DamagedError as error:
        if error.code == "format_too_new":
            raise
        # Nobody knows what a damaged checkpoint needs, and it may yet be put right from a backup.
        problem = f"nothing was collected in project {shelf.project}, because {error}; run `torpor verify`"
        return Collected(kept_bytes=sum(shelf.names("packs").values()), problems=[problem])
    result = _remove(shelf, doomed)
    for kind in ("packs", "manifests", "condemned"):
        shelf.bucket.tidy(shelf.key(kind))
    return result


def _mark(shelf: Shelf, marked: set[bytes], without: Collection[str]) -> None:
    names = shelf.names("manifests").keys() - set(without)
    found = list(filter(None, each(lambda name: manifests.read(shelf, name), names, shelf.width)))
    shelf.refresh()
    for manifest in found:
        for root in set(manifest.roots.values()) - marked:
            tree = manifests.read_tree(shelf, root)
            if not isinstance(tree, Tree):
                if manifests.read(shelf, manifest.name) is None:
                    break  # Deleted and collected meanwhile.
                raise codec.damaged(f"checkpoint {manifest.name}", shelf.blame(tree))
            shelf.index.mark_live(manifests.names_in(root))
            shelf.index.mark_live(tree.chunks())
            marked.add(root)


def _victims(shelf: Shelf, spare_since: float) -> dict[str, int]:
    """The packs to be rid of, and the bytes of each that must be copied first."""
    victims = {}
    for pack, size in shelf.packs.items():
        if shelf.is_sound(pack) and packs.written_at(pack) >= spare_since:
            continue
        # Of a chunk that is stored twice, one copy counts.
        rows = [length for name, length in shelf.index.live_in(pack) if shelf.home(name) in (pack, None)]
        live = sum(rows) + packs.overhead(len(rows)) if rows else 0
        if not shelf.is_sound(pack) or live <= size * (1 - _WORTH_COPYING):
            victims[pack] = min(live, size)
    if shelf.unreadable and not all(map(shelf.places, shelf.index.live_names())):
        for pack in shelf.unreadable:
            victims.pop(pack, None)
    return victims


def _remove(shelf: Shelf, doomed: set[str]) -> Collected:
    def homeless(pack: str) -> list[bytes]:
        return [name for name, _ in shelf.index.live_in(pack) if not shelf.home(name)]

    def rescued() -> Iterator[tuple[bytes, bytes]]:
        for pack in sorted(doomed):
            names = homeless(pack)
            chunks: dict[bytes, bytes] = {}
            shelf.read(names, chunks.update)
            yield from ((name, chunks[name]) for name in names if name in chunks)

    # A copy elsewhere is about to become the only one, so it must be good.
    for pack in doomed:
        shelf.read(name for name, _ in shelf.index.live_in(pack) if shelf.home(name))
    shelf.write(rescued())
    faults.point("gc.copied")
    # Another collection may have condemned the new packs by now.
    shelf.refresh()
    needed = {pack for pack in doomed if homeless(pack)}
    if doomed & shelf.unreadable and not all(map(shelf.places, shelf.index.live_names())):
        needed |= doomed & shelf.unreadable

    def delete(pack: str) -> None:
        shelf.bucket.delete(shelf.key("packs", pack))
        faults.point("gc.pack_deleted")
        shelf.bucket.delete(shelf.key("condemned", pack))

    list(each(delete, doomed - needed, shelf.width))
    shelf.index.drop(doomed - needed)
    sizes = [shelf.packs[pack] for pack in doomed - needed if pack in shelf.packs]
    return Collected(
        removed_packs=len(sizes),
        freed_bytes=max(0, sum(sizes) - shelf.written_bytes),
        kept_bytes=sum(shelf.packs.values()) - sum(sizes),
        problems=[
            f"{shelf.key('packs', pack)} is damaged and still needed, so it was kept; run `torpor verify`"
            for pack in sorted(needed & (shelf.suspect | shelf.unreadable))
        ],
    )
