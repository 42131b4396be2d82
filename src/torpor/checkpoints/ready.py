"""A checkpoint's ready copy: its chunked files as the flat ones that a runtime reads. All of it blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from pathlib import Path

from torpor.checkpoints.chunks import flat, recipes
from torpor.checkpoints.chunks.reading import ChunkedFile
from torpor.checkpoints.local import LocalCheckpoints, reporting_damage
from torpor.checkpoints.manifest import CHANGES, LAYER, File, Manifest


class StaleCopyError(Exception):
    """A flat copy was wrong, as after a power cut, and has been removed. Another attempt makes it anew."""


def make(store: LocalCheckpoints, checkpoint_id: str, found: Manifest, late: Collection[str] = ()) -> None:
    """Make or check all but the layer. Those of the `late` files that exist are left to `check`."""
    folder = store.folder(checkpoint_id)
    store.verify_flat(checkpoint_id, found, to_restore=True, wanted=lambda name: name not in late)
    with reporting_damage(store, checkpoint_id):
        for name, file in found.files.items():
            path = folder / name
            if not file.chunked or name in (LAYER, CHANGES):
                continue
            if file.used is not None:
                store.mapped.provide(path, file, None)
            elif not (_has_size(path, file) and (name in late or _matches(path, file))):
                _write(path, file)


def check(store: LocalCheckpoints, checkpoint_id: str, found: Manifest, late: Collection[str]) -> None:
    """Check the files that `make` left."""
    store.verify_flat(checkpoint_id, found, to_restore=True, wanted=late.__contains__)
    with reporting_damage(store, checkpoint_id):
        for name, file in found.files.items():
            path = store.folder(checkpoint_id) / name
            if file.chunked and name in late and not _matches(path, file):
                path.unlink(missing_ok=True)
                raise StaleCopyError


def layer(store: LocalCheckpoints, checkpoint_id: str, found: Manifest, image: Path) -> Path:
    """The checked file that holds the image with the checkpoint's layer."""
    with reporting_damage(store, checkpoint_id):
        return store.mapped.provide(store.folder(checkpoint_id) / LAYER, found.files[LAYER], image).path


def drop(folder: Path) -> contextlib.ExitStack:
    """Remove the flat copies, finished or not. Closing the result frees their space, which is slow."""
    with contextlib.ExitStack() as held:
        for recipe in folder.glob(f"*{recipes.RECIPE}"):
            for path in (recipe.with_suffix(""), _unfinished(recipe.with_suffix(""))):
                with contextlib.suppress(FileNotFoundError):
                    held.enter_context(path.open("rb"))
                    path.unlink()
        return held.pop_all()


def _has_size(path: Path, file: File) -> bool:
    return path.exists() and path.stat().st_size == file.size


def _matches(path: Path, file: File) -> bool:
    stored = ChunkedFile(path, file.digest)
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as copy:
        return not flat.differing(copy.fileno(), stored)
    return False


def _unfinished(path: Path) -> Path:
    return path.with_name(f".{path.name}")


def _write(path: Path, file: File) -> None:
    staged = _unfinished(path)
    staged.write_bytes(b"")
    try:
        flat.mend(staged, ChunkedFile(path, file.digest))
        staged.rename(path)
    finally:
        staged.unlink(missing_ok=True)
