"""Reading and changing files.

The work is done as root. `user` says where relative paths start and who owns what is made.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .. import paths, steps, users
from ..agent import agent
from ..quiesce import files_lock
from ..streams import CallError, Stream
from ..trees import host_disk, place, walk
from ..trees.errors import explained
from ..trees.pack import CHUNK, UNFINISHED, pack, read_xattrs
from ..trees.place import os_error

_NOT_FILES = (b"proc", b"sys", b"dev", b".torpor")  # left out of a walk from the root


@agent.on_config
def configure_host_disk(former: dict[str, Any]) -> None:
    host_disk.config = agent.config.get("host_disk", {})


def _checking_space(feed: Callable[[bytes], object], target: bytes) -> Callable[[bytes], None]:
    """Wrap `feed` to check the host's free space first. After a failed write the cause no longer shows."""
    volumes = map(paths.raw, agent.config.get("volumes", {}))
    volume = [path for path in volumes if (target + b"/").startswith(path + b"/")]

    def checked(data: bytes) -> None:
        host_disk.require_space(len(data), *volume)
        feed(data)

    return checked


def _path_and_owner(stream: Stream, key: str = "path") -> tuple[bytes, tuple[int, int]]:
    user = users.resolve(stream.params.get("user"))
    return paths.locate(stream.params[key], user), (user.uid, user.gid)


def _folder(path: bytes) -> bytes:
    if not stat.S_ISDIR(os.stat(path).st_mode):
        raise os_error(errno.ENOTDIR, path)
    return os.path.realpath(path)


async def _run_shielded(work: Iterable[object]) -> None:
    """Finish a change to many paths, even if the caller goes away."""
    async with files_lock:
        task = agent.background(steps.run(work))
        try:
            await asyncio.shield(task)
        finally:
            await asyncio.wait([task])


@agent.method("files.stat")
async def stat_(stream: Stream) -> dict[str, Any]:
    path, _ = _path_and_owner(stream)
    with explained(path):
        return paths.Describer()(path)


@agent.method("files.list")
async def list_(stream: Stream) -> None:
    """Send a line of JSON for each entry, down to `depth`."""
    (path, _), depth, describe = _path_and_owner(stream), stream.params["depth"], paths.Describer()

    def enter(node: walk.Node) -> bool:
        hidden = UNFINISHED.fullmatch(node.name) or (
            real == b"/" and node.parts and node.parts[0] in _NOT_FILES
        )
        return len(node.parts) < depth and not hidden

    with (
        explained(path, "folder"),
        contextlib.closing(walk.walk(real := _folder(path), enter=enter)) as nodes,
    ):
        shown = (node for node in nodes if node.parts and not UNFINISHED.fullmatch(node.name))
        entries = (describe(os.path.join(path, *node.parts), node.status) for node in shown)
        await steps.send(stream, (json.dumps(entry).encode() + b"\n" for entry in entries))


@agent.method("files.read")
async def read(stream: Stream) -> None:
    """Send a message that describes the file, and then its bytes from `offset`, at most `length`."""
    (path, _), offset, length = _path_and_owner(stream), stream.params["offset"], stream.params["length"]
    with explained(path):
        _check_regular(path, os.stat(path))  # merely opening a FIFO would wake its writer
        with walk.closing(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)) as descriptor:
            _check_regular(path, status := os.fstat(descriptor))
            await stream.send_message(paths.Describer()(path, status))
            # A file that grows is read up to its present end. Those in /proc claim to be empty.
            ends = [status.st_size or 1 << 62, *([] if length is None else [offset + length])]
            await steps.send(stream, _bytes(descriptor, offset, min(ends)))


def _check_regular(path: bytes, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise os_error(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.ENXIO, path)


def _bytes(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    while start < end and (data := os.pread(descriptor, min(CHUNK // 4, end - start), start)):
        start += len(data)
        yield data


@agent.method("files.write")
async def write(stream: Stream) -> dict[str, Any]:
    """Take bytes until the caller ends the stream, and only then replace the file."""
    (path, owner), params = _path_and_owner(stream), stream.params
    with explained(path, "folder"):
        if params["path"].endswith("/"):
            raise os_error(errno.EISDIR, path)
        paths.check_changeable(os.path.realpath(path))
        with contextlib.closing(place.IncomingFile(path, owner)) as file:
            if params.get("xattrs") is not None:
                xattrs = {paths.raw(key): paths.raw(value) for key, value in params["xattrs"].items()}
            else:
                xattrs = read_xattrs(file.target) if file.former else {}
            for key, value in xattrs.items():
                os.setxattr(file.descriptor, key, value)
            stream.widen()
            await steps.receive(stream, _checking_space(file.feed, file.target))
            async with files_lock:
                file.commit(params.get("mode"), params.get("mtime_ns"))
            return paths.Describer()(path, os.fstat(file.descriptor))


@agent.method("files.pack")
async def pack_(stream: Stream) -> None:
    """Send a message that describes the folder, and then its contents as tar."""
    path, _ = _path_and_owner(stream)
    with explained(path, "folder"):
        real = _folder(path)
        await stream.send_message(paths.Describer()(path, os.stat(real)))
        skipped = tuple((name,) for name in _NOT_FILES if real == b"/")
        with contextlib.closing(pack(real, skipped)) as pieces:
            await steps.send(stream, pieces)


@agent.method("files.unpack")
async def unpack(stream: Stream) -> dict[str, Any]:
    """Take a tar until the caller ends the stream, and only then merge it into the folder."""
    path, owner = _path_and_owner(stream)
    with explained(path, "folder"):
        paths.check_changeable(os.path.realpath(path))
        folder = place.IncomingFolder(path, owner, b"/.torpor", bool(stream.params.get("keep_owners")))
        try:
            stream.widen()
            await steps.receive(stream, _checking_space(folder.feed, folder.target))
            await _run_shielded(folder.commit())
        finally:
            await steps.run(folder.discard())
        return paths.Describer()(path, os.stat(path))


@agent.method("files.mkdir")
async def mkdir(stream: Stream) -> dict[str, Any]:
    (path, owner), mode = _path_and_owner(stream), stream.params.get("mode")
    async with files_lock:
        with explained(path, "folder"):
            if not os.path.lexists(path):
                paths.check_changeable(os.path.realpath(path))
                with place.folders_made(path, owner):
                    os.chmod(path, 0o755 if mode is None else mode)
            elif not (stream.params["exist_ok"] and os.path.isdir(path)):
                raise os_error(errno.EEXIST, path)
            return paths.Describer()(path)


@agent.method("files.move")
async def move(stream: Stream) -> dict[str, Any]:
    (source, owner), (target, _) = _path_and_owner(stream, "source"), _path_and_owner(stream, "target")

    def work() -> Iterator[None]:
        with explained(source):
            is_folder = stat.S_ISDIR(os.lstat(source).st_mode)
            paths.check_movable(source)
            if os.statvfs(os.path.dirname(source)).f_flag & os.ST_RDONLY:
                raise os_error(errno.EROFS, source)
        with explained(target):
            paths.check_changeable(real := paths.resolve_parents(target))
            if is_folder and real.startswith(paths.resolve_parents(source) + b"/"):
                raise CallError("bad_path", f"{paths.text(source)!r} cannot be moved into itself")
            if not is_folder and stream.params["target"].endswith("/"):
                raise os_error(errno.EISDIR, target)
            with place.folders_made(os.path.dirname(target), owner):
                yield from place.move(source, target)

    await _run_shielded(work())
    with explained(target):
        return paths.Describer()(target)


@agent.method("files.remove")
async def remove(stream: Stream) -> None:
    path, _ = _path_and_owner(stream)
    if stream.params["missing_ok"] and not os.path.lexists(path):
        return
    with explained(path):
        is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
        paths.check_movable(path)
        if is_folder and not stream.params["recursive"]:
            os.rmdir(path)
        else:
            await _run_shielded(walk.remove(path))
