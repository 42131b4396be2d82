"""One save: rounds of copying while programs run, then a cut, which verifies that the copy is consistent.

A cut succeeds by itself if nothing changes for a few milliseconds. If programs never stop writing, it is made
while they are stalled. Either way, large files are read after the cut: a block that is the same before and
after it was the same at that moment.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

from .. import steps
from ..agent import STATE
from ..streams import CallError, Stream
from ..trees import host_disk
from ..trees.pack import CHUNK
from ..trees.tar import Parts
from ..trees.unpack import Cursor
from ..trees.walk import closing, open_file, open_folder
from . import wire
from .changes import UPPER, Change, Changes
from .copier import Copier, fingerprint
from .mapped import mappable
from .wire import BLOCK_BYTES, block_count

_SHORT_ROUND, _LONG_ROUND = 0.02, 0.3  # seconds
_SHRINKING = 0.7  # another round is worth it only while each takes no more than this share of the last
_STALLED_ROUNDS = 4  # for the system calls that were under way when the stall began
_FREEZE, _THAW = 0xC0045877, 0xC0045878
_SPOOL = f"{STATE}/autosave"


def _checked_for_space(frame: bytes) -> bytes:
    if len(frame) > 1024:  # small ones gather in the spool's buffer, and looking would slow the stall
        host_disk.require_space(len(frame) + CHUNK)
    return frame


@dataclass
class _Unproven:
    """An open file, some of whose blocks have yet to be compared with the host's copy."""

    parts: Parts
    descriptor: int
    status: os.stat_result
    proven: set[int]

    def blocks(self) -> Iterator[int]:
        return (index for index in range(block_count(self.status.st_size)) if index not in self.proven)


class Save:
    def __init__(self, stream: Stream, changes: Changes, copier: Copier, *, linux: bool) -> None:
        self._stream, self._changes, self._copier, self._linux = stream, changes, copier, linux
        self._taken: dict[Parts, Change] = {}

    def abandon(self) -> None:
        """Mark all that was sent as changed again, since the host will not keep it."""
        for parts, change in self._taken.items():
            self._changes.mark(parts, change)

    def _round(self) -> Iterator[bytes]:
        paths = self._changes.take()
        for parts, change in paths.items():
            self._taken[parts] = max(change, self._taken.get(parts, change))
        return self._copier.copy(paths)

    async def copy(self) -> bool:
        """Send what has changed, in rounds, until little is left. False if the writers keep up instead."""
        last = math.inf
        while True:
            began = time.monotonic()
            await steps.send(self._stream, self._round())
            if not _SHORT_ROUND < (took := time.monotonic() - began) < _SHRINKING * last:
                return took < _LONG_ROUND
            last = took

    async def cut(self) -> bool:
        """Try a cut. True if the host's copy now matches one moment after this call began."""
        await steps.send(self._stream, self._round())
        doubted = {parts async for parts in steps.paced(mappable()) if parts}
        with contextlib.ExitStack() as stack:
            files = self._open(doubted | self._partly_read(), stack)
            self._changes.collect()
            return not self._changes.pending and await self._prove(files)

    async def cut_stalled(self, seconds: float) -> bool:
        """Like `cut`, while programs are stalled. A reply tells the host when they may go on."""
        with contextlib.ExitStack() as stack:
            spool = stack.enter_context(open(_SPOOL, "w+b", buffering=CHUNK))
            os.unlink(_SPOOL)
            self._copier.deadline = time.monotonic() + seconds
            try:
                # No `await` here, so the guest agent's own writes wait too, and a slow host cannot prolong
                # the stall.
                with self._writes_blocked():
                    spool.writelines(map(_checked_for_space, self._catch_up()))
                    files = self._open(self._partly_read(), stack)
                    spool.writelines(map(_checked_for_space, self._read_ahead(files)))
                    self._changes.collect()
                    settled = not self._changes.pending
            finally:
                self._copier.deadline = math.inf
            await self._stream.send(wire.message(wire.REPLY, {}))
            spool.seek(0)
            await steps.send(self._stream, iter(lambda: spool.read(CHUNK), b""))
            return settled and await self._prove(files)

    @contextlib.contextmanager
    def _writes_blocked(self) -> Iterator[None]:
        """Freeze the file system on Linux. gVisor cannot, so there the host stalls the programs."""
        if not self._linux:
            yield
            return
        with closing(open_folder(UPPER)) as disk:
            fcntl.ioctl(disk, _FREEZE)
            try:
                yield
            finally:
                fcntl.ioctl(disk, _THAW)

    def _partly_read(self) -> set[Parts]:
        return {parts for parts, _ in self._copier.partly_read.values()}

    def _catch_up(self) -> Iterator[bytes]:
        for parts in {*filter(None, mappable()), *self._partly_read()}:
            self._changes.mark(parts)
        for _ in range(_STALLED_ROUNDS):
            yield from self._round()

    def _read_ahead(self, files: list[_Unproven]) -> Iterator[bytes]:
        """Use the stall's remaining time on files such as databases, which would change under `_prove`."""
        for file in files:
            inode = file.status.st_ino
            if inode in self._copier.partly_read:
                file.proven = self._copier.partly_read[inode][1]
                if self._copier.copies[inode].rewritten:
                    yield from self._copier.update(file.parts, file.descriptor, file.status, file.blocks())

    def _open(self, paths: set[Parts], stack: contextlib.ExitStack) -> list[_Unproven]:
        """Open files for `_prove`.

        One whose size differs from the host's copy is marked as changed instead.
        """
        files = []
        with contextlib.closing(Cursor(UPPER)) as cursor:
            for parts in sorted(paths):
                with contextlib.suppress(FileNotFoundError, CallError):  # an event says that it has gone
                    descriptor = stack.enter_context(closing(open_file(parts[-1], cursor.go(parts[:-1]))))
                    status = os.fstat(descriptor)
                    copy = self._copier.copies.get(status.st_ino)
                    if copy and copy.size == status.st_size:
                        files.append(_Unproven(parts, descriptor, status, set()))
                    else:
                        self._changes.mark(parts)
        return files

    async def _prove(self, files: list[_Unproven]) -> bool:
        """Compare the unproven blocks. The next round sends those that differ."""
        same = True
        for file in files:
            copy, size = self._copier.copies[file.status.st_ino], file.status.st_size
            async for index in steps.paced(file.blocks()):
                data = host_disk.pread(
                    file.descriptor, min(BLOCK_BYTES, size - index * BLOCK_BYTES), index * BLOCK_BYTES
                )
                if fingerprint(data) != copy.hashes.get(index) or not data:
                    same, copy.rewritten = False, True
                    copy.hot.add(index)
                    self._changes.mark(file.parts)
        return same
