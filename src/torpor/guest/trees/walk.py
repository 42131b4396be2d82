"""Walks a tree by descriptors, so it follows no link and has no limit on a path's length."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from .tar import Parts

GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)  # removed, or replaced by another kind, since it was listed


class Node(NamedTuple):
    parts: Parts
    parent: int  # open until the walk takes its next step
    name: bytes
    status: os.stat_result

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    def open(self) -> int:
        return open_file(self.name, self.parent)


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def open_file(name: bytes, parent: int) -> int:
    # Without O_NONBLOCK, a FIFO that took the file's place would hold up the caller for ever.
    return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)


def open_folder(name: bytes, parent: int | None = None) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


def try_lstat(name: bytes, parent: int | None = None) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=parent)
    except OSError as error:
        if error.errno in GONE:
            return None
        raise


def names(folder: int) -> list[bytes]:
    return sorted(map(os.fsencode, os.listdir(folder)))


def walk(
    path: bytes,
    parent: int | None = None,
    *,
    enter: Callable[[Node], bool] = lambda node: True,
    leave: Callable[[Node], None] = lambda node: None,
) -> Generator[Node, None, None]:
    """Yield `path` and all below it, sorted by parts. `enter` is asked after a folder has been yielded."""
    name = path
    if parent is None:
        folder, name = os.path.split(path)
        top = os.open(folder or b".", getattr(os, "O_PATH", os.O_RDONLY))
    else:
        top = os.dup(parent)
    stack: list[tuple[Node | None, int, Iterator[bytes]]] = [(None, top, iter([name or b"."]))]
    try:
        while stack:
            above, descriptor, rest = stack[-1]
            if not (name := next(rest, b"")):
                os.close(stack.pop()[1])
                if above:
                    leave(above)
            elif status := try_lstat(name, descriptor):
                yield (node := Node((*above.parts, name) if above else (), descriptor, name, status))
                if node.is_folder and enter(node):
                    try:
                        stack.append((node, inner := open_folder(name, descriptor), iter(())))
                        stack[-1] = (node, inner, iter(names(inner)))
                    except OSError as error:
                        if error.errno not in GONE:
                            raise
    finally:
        for _, descriptor, _ in stack:
            os.close(descriptor)


def remove(path: bytes, parent: int | None = None) -> Iterator[None]:
    """Remove a file or a tree, in steps."""

    def leave(node: Node) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(node.name, dir_fd=node.parent)

    for node in walk(path, parent, leave=leave):
        if not node.is_folder:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(node.name, dir_fd=node.parent)
        yield


def finish(steps: Iterator[object]) -> None:
    for _ in steps:
        pass
