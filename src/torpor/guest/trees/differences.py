"""Lists how a guest's files differ from its image."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Generator, Sequence

from . import host_disk
from .layer import is_kept, is_opaque, is_whiteout
from .pack import CHUNK
from .tar import Parts
from .walk import GONE, Node, closing, names, open_folder, try_lstat

# A path, what is there now, and what the image has there. None stands for nothing.
Difference = tuple[Parts, str | None, str | None]


class _Level:
    """One folder, open in each layer that shows there, and in the image.

    `news` are its entries in those layers, the topmost first. With `covered`, a folder above hides the
    image's.
    """

    def __init__(self, parts: Parts, news: list[Node], old: Node | None, covered: bool) -> None:
        self.parts, self.layers, self.image = parts, list[int](), None
        with contextlib.ExitStack() as stack:
            for node in news:
                if node.is_folder:
                    self.layers.append(stack.enter_context(closing(open_folder(node.name, node.parent))))
                if not node.is_folder or is_opaque(self.layers[-1]):
                    covered = True
                    break
            if old and old.is_folder:
                self.image = stack.enter_context(closing(open_folder(old.name, old.parent)))
            listed = [*self.layers, *([self.image] if covered and self.image is not None else [])]
            self.names, self.covered = (
                iter(sorted({name for each in listed for name in names(each)})),
                covered,
            )
            self.close = stack.pop_all().close


def differences(
    layers: Sequence[bytes], image: bytes, under: Parts = ()
) -> Generator[Difference | None, None, None]:
    """Every path at or below `under` that is not as in the image, sorted by parts. None marks a step."""
    *tops, bottom = (Node((), -1, path, os.lstat(path)) for path in (*layers, image))
    stack = [_Level((), tops, bottom, False)]
    try:
        while stack:
            if not (name := next((level := stack[-1]).names, b"")):
                stack.pop().close()
                continue
            parts = (*level.parts, name)
            if not is_kept(parts) or parts[: len(under)] != under[: len(parts)]:
                continue
            news, old = (
                [node for each in level.layers if (node := _node(parts, each))],
                _node(parts, level.image),
            )
            new = news[0] if news else None if level.covered else old
            try:
                now, then = (yield from _fingerprint(new)), (yield from _fingerprint(old))
                yield (parts, now, then) if now != then and len(parts) >= len(under) else None
                if (new and new.is_folder) or (old and old.is_folder):
                    stack.append(_Level(parts, news, old, level.covered))
            except OSError as error:
                if error.errno not in (*GONE, errno.EINVAL):
                    raise
    finally:
        for level in stack:
            level.close()


def _node(parts: Parts, parent: int | None) -> Node | None:
    if parent is None or not (status := try_lstat(parts[-1], parent)):
        return None
    return Node(parts, parent, parts[-1], status)


def _fingerprint(node: Node | None) -> Generator[None, None, str | None]:
    """Mode (in octal, with the type), owner and content, separated by spaces."""
    import hashlib  # here, because every guest would pay for it in memory and boot time

    if node is None or is_whiteout(node.status) or stat.S_ISSOCK(node.status.st_mode):
        return None
    status, digest = node.status, hashlib.blake2b(digest_size=16)
    if stat.S_ISLNK(status.st_mode):
        digest.update(os.readlink(node.name, dir_fd=node.parent))
    elif stat.S_ISREG(status.st_mode):
        with closing(node.open()) as descriptor:
            for offset in range(0, status.st_size, CHUNK):
                digest.update(host_disk.pread(descriptor, CHUNK, offset))
                yield
    return f"{status.st_mode:o} {status.st_uid}:{status.st_gid} {digest.hexdigest()}"
