"""A process's recent output: both streams in one sequence of bytes, addressed by offset.

On the channel it travels as records, `kind (1) | offset (8) | length (4) | payload`.
"""

from __future__ import annotations

import bisect
import errno
import os
import struct
from array import array
from collections import deque

from .agent import STATE
from .trees import host_disk

RECORD = struct.Struct("<BQI")
INFO, STDOUT, STDERR = 0, 1, 2  # an INFO record holds JSON
DIGEST = 5  # of all that the process has printed so far; sent only to a reader that asks for it
MAX_RECORD = 256 * 1024 - RECORD.size  # so that a record fits one frame

KEPT_BYTES = 64 << 20
SEGMENT = 4 << 20
_IN_MEMORY = 8192  # most commands print less, and so never touch the disk
_MAX_SWITCHES = 1 << 18


class Output:
    def __init__(self) -> None:
        self.start = self.end = 0  # the offsets that can still be read
        self._small = bytearray()  # everything, until the first segment exists
        self._segments: deque[int] = deque()  # unlinked files, each full but the last
        self._base = 0  # the offset of the first segment
        self._switches = array("Q", [0])  # stdout begins at even entries, stderr at odd ones

    @property
    def stored(self) -> int:
        return self.end - self._base if self._segments else 0

    def append(self, kind: int, data: bytes) -> None:
        if (kind == STDOUT) != bool(len(self._switches) % 2):
            self._switches.append(self.end)
            if len(self._switches) > 2 * _MAX_SWITCHES:
                del self._switches[:_MAX_SWITCHES]
                self.start = max(self.start, self._switches[0])
        self.end += len(data)
        if not self._segments and len(self._small) + len(data) <= _IN_MEMORY:
            self._small += data
            return
        if self._small:
            data, self._small = bytes(self._small) + data, bytearray()
        try:
            self._store(memoryview(data))
        except OSError:  # the disk is full: readers see a gap, and the process is not held up
            self.clear()
        while self.stored >= KEPT_BYTES + SEGMENT:
            self.drop_oldest()
        self.start = max(self.start, self.end - KEPT_BYTES)

    def _store(self, data: memoryview) -> None:
        if not host_disk.has_space(len(data)):
            raise OSError(errno.ENOSPC, "the host's disk is full")
        while data:
            index, within = divmod(self.end - len(data) - self._base, SEGMENT)
            if index == len(self._segments):
                path = f"{STATE}/output"
                self._segments.append(os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600))
                os.unlink(path)
            data = data[os.pwrite(self._segments[index], data[: SEGMENT - within], within) :]

    def read(self, offset: int) -> tuple[int, bytes]:
        """The kind and the next bytes of one stream, for `start <= offset < end`."""
        following = bisect.bisect_right(self._switches, offset)
        stop = self._switches[following] if following < len(self._switches) else self.end
        count, kind = min(stop - offset, MAX_RECORD), STDOUT if following % 2 else STDERR
        index, within = divmod(offset - self._base, SEGMENT)
        if not self._segments:
            return kind, bytes(self._small[within : within + count])
        return kind, os.pread(self._segments[index], min(count, SEGMENT - within), within)

    def drop_oldest(self) -> None:
        os.close(self._segments.popleft())
        self._base = min(self._base + SEGMENT, self.end)
        self.start = max(self.start, self._base)

    def clear(self) -> None:
        while self._segments:
            self.drop_oldest()
        self._small.clear()
        self.start = self._base = self.end
