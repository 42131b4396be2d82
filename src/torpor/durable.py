"""Crash-safe file writes, digests and checks of free space. Everything here blocks."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import secrets
import shutil
from pathlib import Path

from blake3 import blake3

_READ_BYTES = 4 << 20

# What a write must leave free on the host's disk.
MARGIN_BYTES = 4 << 20  # with less, the disk counts as full
BACKGROUND_MARGIN_BYTES = 64 << 20  # for work that nobody waits for: running guests need the space more


def has_room(folder: Path, size: int = 0, margin: int = MARGIN_BYTES) -> bool:
    """Whether the folder's disk can take `size` bytes. If the folder has gone, the write will say so."""
    try:
        return shutil.disk_usage(folder).free >= size + margin
    except FileNotFoundError:
        return True


def require_room(folder: Path, size: int = 0, margin: int = MARGIN_BYTES) -> None:
    if not has_room(folder, size, margin):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's entries, to stable storage."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_disk(folder: Path) -> None:
    """Flush the whole file system that holds a folder."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_NONBLOCK)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(folder))
    finally:
        os.close(descriptor)


def next_data(descriptor: int, start: int) -> int | None:
    """The first offset from `start` on that is in no hole."""
    try:
        return os.lseek(descriptor, start, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return None


def publish(staged: Path, target: Path) -> None:
    """Give a flushed file or folder its final name."""
    staged.rename(target)
    sync(target.parent)


def write(target: Path, data: bytes, mode: int = 0o600) -> None:
    staged = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        publish(staged, target)
    finally:
        staged.unlink(missing_ok=True)


def digest(path: Path) -> str:
    """The blake3 digest, in hex, of a file, or of a folder's names, link targets and file contents."""
    hasher = blake3()
    if path.is_dir():
        for entry in sorted(path.rglob("*")):
            content = f"->{os.readlink(entry)}" if entry.is_symlink() else "/" if entry.is_dir() else None
            hasher.update(os.fsencode(f"{entry.relative_to(path)}\0{content or digest(entry)}\0"))
    else:
        # Reading, not mapping: a file cut short under a mapping would kill the process with SIGBUS.
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            hasher = blake3(max_threads=blake3.AUTO if size > 4 * _READ_BYTES else 1)
            buffer = memoryview(bytearray(min(size + 1, _READ_BYTES)))
            for start in range(0, size, _READ_BYTES):
                hasher.update(_read(file.fileno(), buffer[: size - start], start))
    return hasher.hexdigest()


def _read(descriptor: int, buffer: memoryview, start: int) -> memoryview:
    """Read part of a file. A hole is not read, since that would fill the page cache with zeros."""
    if (data := next_data(descriptor, start)) is None or data >= start + len(buffer):
        return _zeros()[: len(buffer)]
    done = 0
    while done < len(buffer) and (count := os.preadv(descriptor, [buffer[done:]], start + done)):
        done += count
    return buffer[:done]


@functools.cache
def _zeros() -> memoryview:
    return memoryview(bytes(_READ_BYTES))
