"""Makes the volumes look as a checkpoint expects, for as long as its restore takes.

runsc opens again, by name, every file and folder that the guest held, and fails if it cannot. So one
that has gone gets an empty placeholder. One that was open for writing, on a volume that is now read-only,
is covered with a private copy. A deleted file that runsc has saved is made again by runsc, so a volume that
is no longer mounted gets a private folder to stand in for it.

This runs as a script inside the enclosure, and so imports nothing of Torpor's. Guests write the
volumes, so it follows no symbolic link in them.
"""

import contextlib
import ctypes
import json
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from typing import Any

_BIND = 4096


@contextlib.contextmanager
def entry(root: str, path: str) -> Iterator[tuple[int, str]]:
    """Open the folder that holds `path`, following no link. Yields it with the path's last name."""
    *folders, name = path.split("/")
    folder = os.open(root, os.O_PATH)
    try:
        for step in folders:
            inner = os.open(step, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=folder)
            os.close(folder)
            folder = inner
        yield folder, name
    finally:
        os.close(folder)


def place(held: dict[str, Any]) -> contextlib.AbstractContextManager[tuple[int, str]]:
    """The `entry` of a held file, on the host's side."""
    return entry(held["root"], held["below"] + held["path"])


@contextlib.contextmanager
def _regular_file(root: str, path: str) -> Iterator[str]:
    with entry(root, path) as (folder, name):
        file = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    try:
        if not stat.S_ISREG(os.fstat(file).st_mode):
            raise OSError("it is no longer a regular file")
        yield f"/proc/self/fd/{file}"
    finally:
        os.close(file)


def _make_placeholder(held: dict[str, Any]) -> int | None:
    """Make an empty file, folder or link if the held one has gone.

    Returns its inode, or None if none was needed.
    """
    with place(held) as (folder, name):
        try:
            if held["kind"] == stat.S_IFDIR:
                os.mkdir(name, 0o755, dir_fd=folder)
            elif held["kind"] == stat.S_IFLNK:
                os.symlink("gone", name, dir_fd=folder)
            else:
                os.mknod(name, stat.S_IFREG | 0o644, dir_fd=folder)
        except FileExistsError:
            if not held.get("deleted") and stat.S_IFMT(os.lstat(name, dir_fd=folder).st_mode) != held["kind"]:
                raise OSError("another kind of file has taken its place") from None
            return None
        if held["owner"] is not None:  # runsc must be able to write it
            os.chown(name, *held["owner"], dir_fd=folder, follow_symlinks=False)
        return os.lstat(name, dir_fd=folder).st_ino


def _cover(held: dict[str, Any], shared: str) -> None:
    with _regular_file(shared, f"{held['volume']}/{held['path']}") as real:
        shutil.copyfile(held["content"] or real, held["cover"])
        status = os.stat(real)
        os.chmod(held["cover"], stat.S_IMODE(status.st_mode) & 0o777)
        os.chown(held["cover"], status.st_uid, status.st_gid)
        for key in os.listxattr(real):
            if key.startswith("user."):
                os.setxattr(held["cover"], key, os.getxattr(real, key))
        _bind(held["cover"], real)


def _bind(source: str, target: str) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(_BIND), None):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _stand_in(held: dict[str, Any], shared: str) -> None:
    if not os.path.samefile(held["root"], target := f"{shared}/{held['volume']}"):
        if held["owner"] is not None:
            os.chown(held["root"], *held["owner"])
        _bind(held["root"], target)


def main(plan_file: str, made_file: str, shared: str) -> None:
    with open(plan_file) as plan, open(made_file, "w", buffering=1) as made:
        for held in json.load(plan):
            try:
                if held["stands_in"]:
                    _stand_in(held, shared)
                # A deleted one too: runsc looks for it by name, unless it knew that it was deleted.
                if inode := _make_placeholder(held):
                    made.write(json.dumps(held | {"inode": inode}) + "\n")
                if held["cover"]:
                    _cover(held, shared)
            except OSError as error:
                where = f"in /{held['below']}" if held["below"] else f"on the volume {held['volume']}"
                sys.exit(f"{held['path'][:300]!r} {where} ({error.strerror or error})")


if __name__ == "__main__":
    main(*sys.argv[1:])
