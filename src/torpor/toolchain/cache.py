"""Build a thing once, however many callers want it and wherever a builder is killed.

artifacts/KEY-DIGEST    the thing: a file or a folder
records/KEY.json        written last; only a thing with a record is trusted
records/NAME.note       a decision or a finding, which can be made again if it is lost
staging/KEY/            the work of whoever holds locks/KEY
"""

from __future__ import annotations

import contextlib
import enum
import errno
import hashlib
import json
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torpor import durable
from torpor.errors import SetupError

Progress = Callable[[str], None]

_FORMAT = 1
_SETUP = "setup"
_may_change = ContextVar("may_change", default=True)


@dataclass(frozen=True)
class Artifact:
    path: Path
    digest: str
    version: str = ""  # of a runtime, where its known flaws depend on that


class Effort(enum.Enum):
    """How hard to look for a better build of a runtime than the cache has."""

    USUAL = enum.auto()  # not at all
    SETUP = enum.auto()  # ask again for one that could not be had before
    UPGRADE = enum.auto()  # ask for the newest


def silent(_message: str) -> None:
    """A `Progress` that shows nothing."""


@contextlib.contextmanager
def read_only() -> Iterator[None]:
    """Within this block, an artifact that the cache lacks is an error, and is not built."""
    token = _may_change.set(False)
    try:
        yield
    finally:
        _may_change.reset(token)


def require_writable(cache: Path, lacking: str) -> None:
    if not _may_change.get():
        raise SetupError(f"{lacking} is not in {cache} yet", code="not_set_up")


def key_for(name: str, *recipe: object) -> str:
    """A cache key that changes with the recipe, so that an upgrade never reuses an older build."""
    return f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:10]}"


def key_of(artifact: Artifact) -> str:
    return artifact.path.name.rpartition("-")[0]


def remember(cache: Path, name: str, note: dict[str, Any]) -> None:
    """Keep a note, if the cache can be written."""
    if _may_change.get():
        with contextlib.suppress(OSError):
            durable.write(cache / "records" / f"{name}.note", json.dumps(note).encode(), mode=0o644)


def recall(cache: Path, name: str) -> dict[str, Any]:
    """A note that `remember` kept. Empty if there is none."""
    try:
        return dict(json.loads((cache / "records" / f"{name}.note").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def announce_setup(cache: Path) -> None:
    """Tell running daemons that the runtimes for new sandboxes may have changed."""
    remember(cache, _SETUP, {"at": time.time()})


def last_setup(cache: Path) -> float | None:
    return recall(cache, _SETUP).get("at")


def lookup(cache: Path, key: str) -> Artifact | None:
    record_path = cache / "records" / f"{key}.json"
    try:
        record = json.loads(record_path.read_bytes())
        if record["format"] > _FORMAT:
            raise SetupError(
                f"{record_path} has format {record['format']}, from a newer Torpor; "
                "upgrade, or set TORPOR_CACHE to another folder",
                code="cache_too_new",
            )
        path = _artifact_path(cache, key, record["digest"])
        status = path.stat()
        whole = stat.S_ISDIR(status.st_mode) or status.st_size == record["size"]
        return Artifact(path, record["digest"]) if whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def ensure(cache: Path, key: str, build: Callable[[Path], Path], progress: Progress) -> Artifact:
    """The artifact under `key`. If there is none, `build` makes it in the empty folder it is given."""
    cache = cache.absolute()
    if found := lookup(cache, key):
        return found
    require_writable(cache, key.rpartition("-")[0])
    with _cache_errors(cache), _locked(cache, key, progress):
        if found := lookup(cache, key):
            return found
        staging = cache / "staging" / key
        remove(staging)
        staging.mkdir(mode=0o700)
        try:
            return _publish(cache, key, build(staging))
        finally:
            remove(staging)


def forget(cache: Path, artifact: Artifact) -> None:
    """Drop an artifact that was found damaged, so that the next `ensure_*` makes it again."""
    cache = cache.absolute()
    with _cache_errors(cache):
        for record in (cache / "records").glob("*.json"):
            path = _artifact_path(cache, record.stem, artifact.digest)
            if path.exists():
                with _locked(cache, record.stem, silent):
                    # Another caller may have made it anew while this one waited.
                    if (found := lookup(cache, record.stem)) is None or found.digest == artifact.digest:
                        record.unlink(missing_ok=True)
                    remove(path)


def verified(obtain: Callable[[Path, Progress], Artifact], cache: Path, progress: Progress) -> Artifact:
    """What `obtain` gives, made again if its bytes no longer match its digest."""
    artifact = obtain(cache, progress)
    progress("checking its digest")
    with _cache_errors(cache):
        if durable.digest(artifact.path) == artifact.digest:
            return artifact
    if not _may_change.get():
        raise SetupError(f"{artifact.path} is damaged", code="not_set_up")
    progress("the cached copy is damaged; making it again")
    forget(cache, artifact)
    return obtain(cache, progress)


def remove(path: Path) -> None:
    """Delete a file or a tree, even one that holds read-only folders."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    path.chmod(0o700)
    for parent, folders, _files in os.walk(path):
        for folder in (Path(parent, name) for name in folders):
            if not folder.is_symlink():
                folder.chmod(0o700)
    shutil.rmtree(path)


def _artifact_path(cache: Path, key: str, digest: str) -> Path:
    return cache / "artifacts" / f"{key}-{digest[:16]}"


def _publish(cache: Path, key: str, built: Path) -> Artifact:
    digest = durable.digest(built)
    for path in (*built.rglob("*"), built):
        if not path.is_symlink():
            durable.sync(path)
    target = _artifact_path(cache, key, digest)
    for stale in target.parent.glob(f"{key}-{'?' * 16}"):
        remove(stale)
    durable.publish(built, target)
    record = {"format": _FORMAT, "digest": digest, "size": target.stat().st_size}
    durable.write(cache / "records" / f"{key}.json", json.dumps(record).encode(), mode=0o644)
    return Artifact(target, digest)


@contextlib.contextmanager
def _locked(cache: Path, key: str, progress: Progress) -> Iterator[None]:
    import fcntl  # Absent on Windows, where this package must still import.

    for name in ("artifacts", "records", "staging", "locks"):
        (cache / name).mkdir(parents=True, exist_ok=True)
    with (cache / "locks" / key).open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress(f"waiting for another process that is making {key.rpartition('-')[0]}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _cache_errors(cache: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_full(cache) from error
        raise SetupError(
            f"cannot work in the cache {cache}: {error}; set TORPOR_CACHE to a folder that you can write",
            code="cache_unusable",
        ) from error


def disk_full(folder: Path) -> SetupError:
    return SetupError(
        f"the disk that holds {folder} is full; free 2 GiB, or set TORPOR_CACHE to a folder on another disk",
        code="host_disk_full",
        retryable=True,
    )
