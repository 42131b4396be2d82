"""Checkpoints on this host's disk, one folder each. Everything here blocks."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from blake3 import blake3

from torpor import durable, sparse
from torpor.checkpoints import manifest
from torpor.checkpoints.chunks import recipes
from torpor.checkpoints.chunks.reading import ChunkedFile, FileDamagedError, LostChunks
from torpor.checkpoints.manifest import Manifest
from torpor.checkpoints.mapped import MappedFiles
from torpor.errors import DamagedError


def _all(name: str) -> bool:
    return True


class LocalCheckpoints:
    def __init__(self, root: Path, mapped: MappedFiles) -> None:
        self.root, self.mapped = root, mapped
        root.mkdir(parents=True, exist_ok=True)

    def folder(self, checkpoint_id: str) -> Path:
        return self.root / checkpoint_id

    def has_layer(self, checkpoint_id: str) -> bool:
        return recipes.path_of(self.folder(checkpoint_id) / manifest.LAYER).exists()

    def begin(self, checkpoint_id: str) -> Path:
        """Make an empty folder under a checkpoint's final name. It counts only once it has a record."""
        self.folder(checkpoint_id).mkdir()
        return self.folder(checkpoint_id)

    def stage(self) -> Path:
        """Make an empty folder to write into. If it is never published, the next start removes it."""
        staged = self.root / f".staged-{secrets.token_hex(8)}"
        staged.mkdir()
        return staged

    def publish(self, staged: Path, checkpoint_id: str) -> None:
        durable.publish(staged, self.folder(checkpoint_id))

    def duplicate(self, checkpoint_id: str, new_id: str) -> None:
        """Copy a checkpoint under a new id. The two share their files, which never change."""
        staged, folder = self.stage(), self.folder(checkpoint_id)
        try:
            for path in self.manifest(checkpoint_id, None).stored(folder):
                sparse.link_or_copy(path, staged / path.name)
            durable.sync(staged)
            self.publish(staged, new_id)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def manifest(self, checkpoint_id: str, digest: str | None) -> Manifest:
        path = self.folder(checkpoint_id) / manifest.NAME
        with reporting_damage(self, checkpoint_id), _reading(path):
            if blake3(text := path.read_bytes()).hexdigest() != digest and digest is not None:
                raise FileDamagedError(path, "has changed")
        return manifest.parse(text)

    def verify(self, checkpoint_id: str, digest: str | None, seen: LostChunks | None = None) -> Manifest:
        """Raise `DamagedError` unless the checkpoint is stored as it was written.

        With `seen` it reads every byte. Without, it trusts mapped files that were read lately.
        """
        found = self.manifest(checkpoint_id, digest)
        self.verify_flat(checkpoint_id, found, to_restore=False)
        for name, file in found.files.items():
            path = self.folder(checkpoint_id) / name
            with reporting_damage(self, checkpoint_id), _reading(path):
                if file.chunked and file.used is not None and seen is None:
                    self.mapped.check(path, file)
                elif file.chunked:
                    ChunkedFile(path, file.digest).check(seen)
        return found

    def verify_flat(
        self, checkpoint_id: str, found: Manifest, *, to_restore: bool, wanted: Callable[[str], bool] = _all
    ) -> None:
        """Like `verify`, for the `wanted` files that are not chunked.

        With `to_restore`, a file that the runtime maps is read only if it is newer than the manifest.
        """
        folder, now, reread = self.folder(checkpoint_id), time.time_ns(), False
        for name, file in found.files.items():
            if file.chunked:
                continue
            with reporting_damage(self, checkpoint_id), _reading(path := folder / name):
                if (status := path.stat()).st_size != file.size:
                    raise FileDamagedError(path, f"has {status.st_size} bytes, not {file.size}")
                if not wanted(name):
                    continue
                if to_restore and file.used is not None:
                    if status.st_mtime_ns <= (folder / manifest.NAME).stat().st_mtime_ns:
                        continue
                    reread = True  # it may only have been fetched or copied here
                if durable.digest(path) != file.digest:
                    raise FileDamagedError(path, "has changed")
        if reread:
            os.utime(folder / manifest.NAME, ns=(now, now))

    def set_aside(self, checkpoint_id: str) -> Path:
        """Take a folder out of use in one quick step, so that nobody finds half of it. Returns its path."""
        aside = self.root / f".staged-{secrets.token_hex(8)}"
        with contextlib.suppress(FileNotFoundError):
            self.folder(checkpoint_id).rename(aside)
        return aside

    def remove(self, checkpoint_id: str) -> None:
        with contextlib.suppress(OSError):  # first, so that whoever still finds it has found all the rest
            (self.folder(checkpoint_id) / manifest.NAME).unlink()
        shutil.rmtree(self.folder(checkpoint_id), ignore_errors=True)

    def sweep(self, keep: Collection[str]) -> None:
        """Remove what a crash left behind. Nothing else may be writing."""
        for path in self.root.iterdir():
            if path.name not in keep:
                with contextlib.suppress(OSError):
                    shutil.rmtree(path)


def parts(folder: Path) -> dict[str, int]:
    """The size of each file that holds a checkpoint, under a name that all who share it give it."""
    sizes = {}
    for name, file in manifest.parse((folder / manifest.NAME).read_bytes()).files.items():
        if file.chunked:
            recipe, *packs = recipes.stored(folder / name)
            sizes[file.digest] = recipe.stat().st_size
            sizes |= {pack.name.split(".")[-2]: pack.stat().st_size for pack in packs}
        else:
            sizes[file.digest] = file.size if file.used is None else file.used
    return sizes


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileDamagedError(path, f"cannot be read ({error.strerror})") from error


@contextlib.contextmanager
def reporting_damage(store: LocalCheckpoints, checkpoint_id: str) -> Iterator[None]:
    """Turn a `FileDamagedError` into the error for a user, whose `__cause__` it is."""
    try:
        yield
    except FileDamagedError as error:
        store.mapped.distrust()
        raise DamagedError(
            f"checkpoint {checkpoint_id} is damaged: {error}; put the file back from a backup, roll back to "
            "another checkpoint, or terminate the sandbox",
            code="checkpoint_damaged",
        ) from error
