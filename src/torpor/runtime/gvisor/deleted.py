"""Tells which deleted files of a volume have gone into a checkpoint.

A recent gVisor saves the contents of a file that its guest has deleted and still holds. It does not know of
a deletion from outside, and would write a checkpoint that cannot be restored. Only its reads show the
difference.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping

from torpor.guest import inotify

SINCE = "20260721"
MAX_BYTES = 512 << 20  # gVisor holds them all in memory as it saves

_ACCESS, _ONCE = 0x1, 0x80000000


@contextlib.contextmanager
def watching(links: Mapping[int, str]) -> Iterator[Callable[[], set[int]]]:
    """Watch files, given by inode. Yields a function that returns the inodes that have been read."""
    if not links:
        yield set
        return
    with open(inotify.open_queue(b"volume"), "rb", 0) as queue:
        inodes = {}
        for inode, link in links.items():
            with contextlib.suppress(FileNotFoundError):
                inodes[inotify.add_watch(queue.fileno(), os.fsencode(link), _ACCESS | _ONCE)] = inode
        yield lambda: {
            inodes[number] for number, mask, _, _ in inotify.events(queue.readall() or b"") if mask & _ACCESS
        }
