"""Damaging what a home stores."""

import contextlib
import os

from torpor.checkpoints.chunks import recipes


def flip(path, at=None):
    """Change one bit, as a failing disk would: the file's times stay."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2 if at is None else at)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def largest(paths):
    return max((path for path in paths if path.is_file()), key=lambda path: path.stat().st_size)


def own_pack(folder):
    """A checkpoint's largest pack that no other has. The ready copy, which would hide harm, goes."""
    for recipe in folder.glob(f"*{recipes.RECIPE}"):
        recipe.with_suffix("").unlink(missing_ok=True)
    return largest(path for path in folder.glob(f"*{recipes.PACK}") if path.stat().st_nlink == 1)


def disk_used(home, *folders):
    """The bytes that these folders of a home take. A file with several names counts once."""
    sizes = {}
    for folder, _, names in (each for name in folders for each in os.walk(home.path / name)):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # the daemon removes files in the background
                status = os.lstat(f"{folder}/{name}")
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())
