"""Tells whether the host's file that holds a guest's disk has been written to, also through a mapping."""

from __future__ import annotations

import functools
import mmap
import os
import tempfile
import time
from pathlib import Path

from torpor import durable

_TICK = 0.02  # seconds; file times are as coarse as the kernel's timer


class DiskWrites:
    """Detects writes by the files' modification times.

    A write through a mapping sets the time only if its page is clean, so the files are flushed whenever a
    change is seen.
    """

    def __init__(self, folder: Path, pattern: str) -> None:
        self._folder, self._pattern = folder, pattern
        self._seen: list[int] | None = None

    def since_last_check(self) -> bool | None:
        """Whether a file has been written since the last call, or None if that cannot be known. Blocks."""
        paths = sorted(self._folder.glob(self._pattern))
        if not paths or not _times_mapped_writes(self._folder.parent):
            return None
        times = [path.stat().st_mtime_ns for path in paths]
        if times == self._seen:
            return False
        time.sleep(_TICK)
        for path in paths:
            durable.sync(path)
        self._seen = times
        return True


@functools.cache
def _times_mapped_writes(folder: Path) -> bool:
    """Whether a write through a mapping updates a file's time here, as on ext4 and XFS but not tmpfs."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"0")
        with mmap.mmap(file.fileno(), 1) as page:
            page[0] = 1
            os.fsync(file.fileno())
            before = os.fstat(file.fileno()).st_mtime_ns
            time.sleep(_TICK)
            page[0] = 2
            return os.fstat(file.fileno()).st_mtime_ns != before
