"""The images, programs and guest agents that guests run on, kept in the home under their digests.

They are copies, so that neither an upgrade nor a cleared or damaged cache strands a sandbox.
Everything here blocks.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import threading
from pathlib import Path

from torpor import durable


class Artifacts:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._checked: dict[str, tuple[int, ...]] = {}
        self._lock = threading.Lock()
        root.mkdir(parents=True, exist_ok=True)
        for leftover in root.glob(".staged-*"):
            discard(leftover)

    def path(self, digest: str) -> Path:
        return self.root / digest

    def known_whole(self, digest: str) -> bool:
        """Whether it was hashed, and is untouched since. Costs one stat."""
        return digest in self._checked and self._checked[digest] == _signature(self.path(digest))

    def whole(self, digest: str) -> bool:
        """Whether the artifact is here and matches its digest.

        It is hashed again only if it has been touched.
        """
        with self._lock:
            if not self.known_whole(digest):
                signature = _signature(self.path(digest))
                with contextlib.suppress(OSError):
                    if signature and durable.digest(self.path(digest)) == digest:
                        self._checked[digest] = signature
            return self.known_whole(digest)

    def pin(self, source: Path, digest: str) -> bool:
        """Copy an artifact in, over any copy that is there. False if the source does not match its digest."""
        staged = self.root / f".staged-{secrets.token_hex(8)}"
        try:
            if source.is_dir():
                shutil.copytree(source, staged, symlinks=True)
            else:
                shutil.copy(source, staged)
            return self.adopt(staged, digest)
        finally:
            discard(staged)

    def adopt(self, staged: Path, digest: str) -> bool:
        """Move an artifact in, from a path on the home's disk. False if it does not match its digest."""
        if durable.digest(staged) != digest:
            return False
        for path in (*staged.rglob("*"), staged):
            if not path.is_symlink():
                durable.sync(path)
        with self._lock:
            if staged.is_dir():
                discard(self.path(digest))
            durable.publish(staged, self.path(digest))
            self._checked[digest] = _signature(self.path(digest))
        return True

    def digests(self) -> set[str]:
        return {path.name for path in self.root.iterdir() if not path.name.startswith(".")}

    def set_aside(self, digest: str) -> Path:
        """Take it out of use in one quick step. Pass the result to `discard`."""
        self._checked.pop(digest, None)
        return self.path(digest).rename(self.root / f".staged-{secrets.token_hex(8)}")

    def remove(self, digest: str) -> None:
        with self._lock:
            self._checked.pop(digest, None)
            discard(self.path(digest))


def _signature(path: Path) -> tuple[int, ...]:
    try:
        found = os.stat(path)
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def discard(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def size_of(path: Path) -> int:
    return sum(each.lstat().st_size for each in (path, *path.rglob("*")) if not each.is_dir())
