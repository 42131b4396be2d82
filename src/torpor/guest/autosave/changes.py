"""Tracks which paths of the writable layer have changed, with an inotify watch on each folder."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import enum
import os

from .. import inotify, system
from ..agent import LAYER, STATE
from ..streams import CallError
from ..trees.layer import is_kept
from ..trees.tar import Parts
from ..trees.unpack import Cursor
from ..trees.walk import closing, open_folder, walk

UPPER = os.fsencode(f"{STATE}/layer")  # the writable layer, once `mount_upper` has run

_WRITES = inotify.MODIFY | inotify.CLOSE_WRITE  # a mapping holds its file open, so closing tells of it too
_REMOVALS = inotify.DELETE | inotify.MOVED_FROM
_NAMES = _REMOVALS | inotify.CREATE | inotify.MOVED_TO
_MAX_PATHS = 100_000  # past this, everything counts as changed
_BATCH_SECONDS = 0.25
_READ_BYTES, _MAX_READS = 1 << 18, 64
_OPEN_TREE, _CLONE = 428, 1


def mount_upper() -> None:
    """Bind the writable layer read-only, so that reads leave access times alone. gVisor ignores O_NOATIME."""
    os.mkdir(UPPER, 0o700)
    system.mount(LAYER, os.fsdecode(UPPER), flags=system.BIND)
    system.mount(LAYER, os.fsdecode(UPPER), flags=system.BIND | system.REMOUNT | system.READ_ONLY)


class Change(enum.IntEnum):
    MODIFIED = 0  # the same file or folder, with other contents or attributes
    REPLACED = 1  # made, removed or renamed, with all that is below it
    LISTED = 2  # found in a folder that was replaced


class Changes:
    """The changed paths, which `take` hands over. `count` grows with every change."""

    def __init__(self, *, linux: bool) -> None:
        self.count = 0
        self.pending: dict[Parts, Change] = {}
        self.links_in_doubt = False  # a hard link may have come and gone unseen; see `Copier.audit`
        self._folders: dict[int, Parts] = {}
        self._overlay = _open_overlay() if linux else None
        self._queue = inotify.open_queue(UPPER)
        for node in walk(UPPER, enter=lambda node: is_kept(node.parts)):
            if node.is_folder and is_kept(node.parts):
                with closing(open_folder(node.name, node.parent)) as folder:
                    self.watch(node.parts, folder)
        self._listen()

    def watch(self, parts: Parts, folder: int) -> None:
        """Begin to watch a folder of the layer, or note its new path."""
        self._add(parts, folder, _WRITES | _NAMES | inotify.ATTRIB)
        if self._overlay is not None:  # Linux reports a write only to the overlay
            with (
                contextlib.suppress(FileNotFoundError, CallError),  # an event says that it has gone
                contextlib.closing(Cursor(self._overlay)) as cursor,
            ):
                self._add(parts, cursor.go(parts), _WRITES)

    def _add(self, parts: Parts, folder: int, mask: int) -> None:
        path = b"/proc/self/fd/%d/." % folder
        self._folders[inotify.add_watch(self._queue, path, mask | inotify.EXCL_UNLINK)] = parts

    def mark(self, parts: Parts, change: Change = Change.MODIFIED) -> None:
        if len(self.pending) > _MAX_PATHS:
            self.pending = {(): Change.REPLACED}
        self.pending[parts] = max(change, self.pending.get(parts, change))

    def take(self) -> dict[Parts, Change]:
        self.collect()
        taken, self.pending = self.pending, {}
        return taken

    def collect(self) -> None:
        """Read and record all queued events."""
        for _ in range(_MAX_READS):
            try:
                data = os.read(self._queue, _READ_BYTES)
            except BlockingIOError:
                return
            for event in dict.fromkeys(inotify.events(data)):
                self._note(*event)
            if len(data) < _READ_BYTES // 2:
                return

    def _note(self, number: int, mask: int, _cookie: int, name: bytes) -> None:
        if mask & inotify.IGNORED:
            self._folders.pop(number, None)
        elif mask & inotify.OVERFLOW:
            self.count += 1
            self.mark((), Change.REPLACED)
        elif (folder := self._folders.get(number)) is not None:
            parts = (*folder, name) if name else folder
            if not is_kept(parts):
                return
            self.count += 1
            self.mark(parts, Change.REPLACED if mask & _NAMES else Change.MODIFIED)
            if mask & _NAMES:
                self.mark(folder)
                self.links_in_doubt |= bool(mask & (_REMOVALS | inotify.MOVED_TO | inotify.IS_FOLDER))

    def _listen(self) -> None:
        """Read events in batches, so that a busy writer does not wake the guest agent at each write."""
        loop = asyncio.get_running_loop()

        def arrived() -> None:
            loop.remove_reader(self._queue)
            loop.call_later(_BATCH_SECONDS, self._listen)
            self.collect()

        loop.add_reader(self._queue, arrived)


def _open_overlay() -> bytes:
    """A path to the root overlay with nothing mounted on it. It also lifts Linux's limits on inotify."""
    for name, limit in (("max_user_watches", 1 << 22), ("max_queued_events", 1 << 18)):
        with open(f"/proc/sys/fs/inotify/{name}", "w") as file:
            file.write(str(limit))
    libc = ctypes.CDLL(None, use_errno=True)
    if (root := libc.syscall(_OPEN_TREE, -1, b"/", _CLONE | os.O_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), "the root cannot be cloned")
    return b"/proc/self/fd/%d/." % root
