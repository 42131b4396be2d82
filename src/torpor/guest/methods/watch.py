"""Watching a folder with inotify. The watches are the kernel's, so they last through a checkpoint."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
import os
import stat
from collections import deque
from collections.abc import Iterator

from .. import inotify, paths, steps, users
from ..agent import agent
from ..streams import Stream
from ..trees.errors import explained
from ..trees.pack import UNFINISHED
from ..trees.place import os_error
from ..trees.tar import Parts
from ..trees.walk import GONE, closing, walk

_TYPES = {
    inotify.CREATE: "create",
    inotify.MOVED_TO: "create",
    inotify.MODIFY: "write",
    inotify.ATTRIB: "chmod",
    inotify.MOVED_FROM: "rename",
    inotify.DELETE: "remove",
}
_MASK = sum(_TYPES) | inotify.DELETE_SELF | inotify.MOVE_SELF | inotify.EXCL_UNLINK
_MAX_BACKLOG = 4 << 20  # bytes of events that wait for a slow reader


class _Watch:
    def __init__(self, descriptor: int, path: bytes, recursive: bool) -> None:
        self._descriptor, self._path, self._recursive = descriptor, path, recursive
        self._root = os.path.realpath(path)
        self._folders: dict[int, Parts] = {}
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._written = (0, b"")  # the cookie of our own last atomic write, and "new" or "put"
        self.arrived = asyncio.Event()
        self.over = False

    def add(self, top: Parts) -> Iterator[bytes]:
        """Watch a folder. What it already holds may have come before the watch, and so is reported."""
        base = os.path.join(self._root, *top)
        skipped = {b"/proc", b"/sys", b"/.torpor"} if self._root == b"/" else set()

        def wanted(parts: Parts) -> bool:
            return not (parts and (UNFINISHED.fullmatch(parts[-1]) or os.path.join(base, *parts) in skipped))

        for node in walk(base, enter=lambda node: self._recursive and wanted(node.parts)):
            if wanted(node.parts):
                if node.is_folder:
                    try:
                        path = os.path.join(base, *node.parts)
                        number = inotify.add_watch(self._descriptor, path, _MASK)
                        self._folders[number] = top + node.parts
                    except OSError as error:
                        if error.errno not in GONE:
                            raise
                yield self._line("create", top + node.parts, node.is_folder) if node.parts else b""

    def collect(self) -> None:
        """Move events into the bounded backlog at once, since gVisor's own queue has no bound."""
        try:
            data = os.read(self._descriptor, 65536)
        except BlockingIOError:
            return
        if self._backlog_bytes < _MAX_BACKLOG:
            self._backlog.append(data)
            self._backlog_bytes += len(data)
        elif self._backlog[-1]:
            self._backlog.append(b"")  # marks a gap
        self.arrived.set()

    def lines(self) -> Iterator[bytes]:
        for _ in range(len(self._backlog)):
            self._backlog_bytes -= len(self._backlog[0])
            data = self._backlog.popleft() or inotify.EVENT.pack(-1, inotify.OVERFLOW, 0, 0)
            for event in inotify.events(data):
                if not self.over:
                    yield from self._event(*event)

    def _event(self, number: int, mask: int, cookie: int, name: bytes) -> Iterator[bytes]:
        if mask & inotify.OVERFLOW:
            yield from (b"" for _ in self.add(()))  # the lost events may have told of new folders
            yield self._line("overflow", (), True)
        elif (folder := self._folders.get(number)) is None:
            return
        elif not name:
            if not folder and mask & (inotify.DELETE_SELF | inotify.MOVE_SELF | inotify.IGNORED):
                self.over = True
                yield self._line("rename" if mask & inotify.MOVE_SELF else "remove", (), True)
            elif mask & inotify.IGNORED:
                del self._folders[number]
        elif unfinished := UNFINISHED.fullmatch(name):
            if mask & inotify.MOVED_FROM:
                self._written = (cookie, unfinished[1])
        elif mask & inotify.MOVED_TO and cookie == self._written[0] and not mask & inotify.IS_FOLDER:
            for kind in ("create", "write") if self._written[1] == b"new" else ("write",):
                yield self._line(kind, (*folder, name), False, uploaded=True)
        elif kind := _TYPES.get(mask & ~inotify.IS_FOLDER, ""):
            parts = (*folder, name)
            yield self._line(kind, parts, bool(mask & inotify.IS_FOLDER))
            if mask & inotify.IS_FOLDER and self._recursive and kind == "create":
                with contextlib.suppress(FileNotFoundError):
                    yield from self.add(parts)
            elif mask & inotify.IS_FOLDER and kind == "rename":
                for moved in [n for n, below in self._folders.items() if below[: len(parts)] == parts]:
                    del self._folders[moved]
                    inotify.remove_watch(self._descriptor, moved)

    def _line(self, kind: str, parts: Parts, is_folder: bool, **more: bool) -> bytes:
        name, path = paths.text(b"/".join(parts)), paths.text(os.path.join(self._path, *parts))
        event = {"type": kind, "name": name, "path": path, "is_folder": is_folder, **more}
        return json.dumps(event).encode() + b"\n"


@agent.method("files.watch")
async def watch(stream: Stream) -> None:
    """Send a message once the watch is in place, then a line of JSON for each event."""
    path = paths.locate(stream.params["path"], users.resolve(stream.params.get("user")))
    loop = asyncio.get_running_loop()
    with (
        explained(path, "folder"),
        closing(inotify.open_queue(path)) as descriptor,
    ):
        if not stat.S_ISDIR((status := os.stat(path)).st_mode):
            raise os_error(errno.ENOTDIR, path)
        watcher = _Watch(descriptor, path, stream.params["recursive"])
        loop.add_reader(descriptor, watcher.collect)
        try:
            await steps.run(watcher.add(()))
            await stream.send_message(paths.Describer()(path, status))
            while not watcher.over:
                await watcher.arrived.wait()
                watcher.arrived.clear()
                await steps.send(stream, watcher.lines())
        finally:
            loop.remove_reader(descriptor)
