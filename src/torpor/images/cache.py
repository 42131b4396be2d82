"""The step cache: files named by their digest, and small records that say which step gave which file.

Each project has a folder of its own. Several daemons may share the cache, and a person may delete it. A
build works in a folder of its own, into which it links each file that it uses, so trimming never takes a file
from under it. A file enters the cache only once its step has succeeded.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import json
import os
import secrets
import shutil
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from blake3 import blake3

from torpor import durable

_FORMAT = "v2"  # a folder per format, so that two versions of Torpor can share one cache
_UNOWNED = "v1"  # records neither a step's maker nor its access, so only its image files are reused
_LOCK_RETRY = 0.1
_UPLOAD = "upload-"  # begins an upload's key, which a caller chooses, and which must never be a step's


@dataclass(frozen=True)
class Blob:
    path: Path
    digest: str
    facts: dict[str, Any] = field(default_factory=dict)


def key_of(*parts: Any) -> str:
    return blake3(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _try_lock(path: Path, flags: int) -> int | None:
    """A descriptor that holds the lock, unless another holds it or has just removed the file."""
    descriptor = os.open(path, flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return descriptor
    except (BlockingIOError, FileNotFoundError):
        pass
    os.close(descriptor)
    return None


class StepCache:
    """One project's part of the cache. The methods that are not `async` block."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def _folder(self, name: str) -> Path:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self._root / name).mkdir(exist_ok=True)
        return self._root / name

    @contextlib.asynccontextmanager
    async def workspace(self) -> AsyncIterator[Path]:
        descriptor = None
        while descriptor is None:  # a sweep may take a folder in the moment before it is locked
            (path := self._folder("work") / secrets.token_hex(8)).mkdir()
            with contextlib.suppress(FileNotFoundError):
                descriptor = _try_lock(path, os.O_RDONLY)
        try:
            yield path
        finally:
            try:
                await asyncio.shield(asyncio.to_thread(shutil.rmtree, path, ignore_errors=True))
            finally:
                os.close(descriptor)

    @contextlib.asynccontextmanager
    async def lock(self, key: str) -> AsyncIterator[None]:
        """Hold the lock on `key`, against every process. It polls, so that the wait can be cancelled."""
        while (
            descriptor := _try_lock(path := self._folder("locks") / key, os.O_RDONLY | os.O_CREAT)
        ) is None:
            await asyncio.sleep(_LOCK_RETRY)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            os.close(descriptor)

    def path(self, digest: str) -> Path:
        return self._root / "blobs" / digest

    def get(self, key: str, workspace: Path) -> Blob | None:
        try:
            record = json.loads((path := self._root / "steps" / key).read_bytes())
            blob = Blob(workspace / record["digest"], record["digest"], record["facts"])
            with contextlib.suppress(FileExistsError):
                os.link(self.path(blob.digest), blob.path)
            if blob.path.stat().st_size != record["size"]:
                blob.path.unlink()
                return None
            os.utime(path)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        return blob

    def put(self, key: str, blob: Blob) -> None:
        durable.sync(blob.path)
        os.link(blob.path, staged := blob.path.with_name(secrets.token_hex(8)))
        durable.publish(staged, self._folder("blobs") / blob.digest)
        record = {"digest": blob.digest, "size": blob.path.stat().st_size, "facts": blob.facts}
        durable.write(self._folder("steps") / key, json.dumps(record).encode())

    def get_upload(self, digest: str, workspace: Path) -> Blob | None:
        return self.get(_UPLOAD + digest, workspace)

    def put_upload(self, blob: Blob) -> None:
        self.put(_UPLOAD + blob.digest, blob)

    def forget(self, digest: str) -> None:
        """Drop a file, and its record if it was an upload. Steps that gave it will run again."""
        (self._root / "steps" / (_UPLOAD + digest)).unlink(missing_ok=True)
        self.path(digest).unlink(missing_ok=True)

    def sweep(self) -> None:
        """Remove what killed builds left."""
        for path in [*self._root.glob("work/*"), *self._root.glob("locks/*")]:
            with contextlib.suppress(FileNotFoundError):
                if (descriptor := _try_lock(path, os.O_RDONLY)) is not None:
                    try:
                        shutil.rmtree(path) if path.is_dir() else path.unlink()
                    finally:
                        os.close(descriptor)

    def sizes(self) -> dict[str, int]:
        """Each file's size, by digest."""
        files = {}
        for path in self._root.glob("blobs/*"):
            with contextlib.suppress(FileNotFoundError):
                files[path.name] = path.stat().st_size
        return files

    def trim(self, limit: int) -> int:
        """Keep the most recently used files that fit in `limit` bytes. Returns the bytes removed."""
        self.sweep()
        files = self.sizes()
        if limit and sum(files.values()) <= limit:
            return 0
        records = []
        for path in self._root.glob("steps/[!.]*"):
            with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                records.append((path.stat().st_mtime, json.loads(path.read_bytes())["digest"], path))
        kept: set[str] = set()
        for _, digest, path in sorted(records, reverse=True):
            if digest in files and files[digest] < limit:
                limit -= files.pop(digest)
                kept.add(digest)
            elif digest not in kept:
                path.unlink(missing_ok=True)
        for digest in files:
            self.forget(digest)
        return sum(files.values())


class BuildCache:
    """Every project's `StepCache`. All but `of` block."""

    def __init__(self, cache: Path) -> None:
        self._root = cache / "builds" / _FORMAT
        self._unowned = StepCache(cache / "builds" / _UNOWNED)

    def of(self, project_id: str) -> StepCache:
        return StepCache(self._root / project_id)

    def image_file(self, project_id: str, digest: str) -> Path:
        """The path at which the cache may hold a copy of an image in the project's catalogue."""
        own = self.of(project_id).path(digest)
        return own if own.exists() or not (older := self._unowned.path(digest)).exists() else older

    def _projects(self) -> list[StepCache]:
        return [StepCache(folder) for folder in self._root.glob("*")]

    def sweep(self) -> None:
        for part in (*self._projects(), self._unowned):
            part.sweep()

    def trim(self, limit: int) -> int:
        """Fit in `limit` bytes, and return the bytes removed. No project loses its even share to another."""
        parts = sorted(((sum(part.sizes().values()), part) for part in self._projects()), key=lambda p: p[0])
        removed = 0
        for number, (size, part) in enumerate(parts):
            share = limit // (len(parts) - number)
            removed += part.trim(share)
            limit -= min(size, share)
        return removed + self._unowned.trim(limit)
