"""Pack a tree into the one file that is an image."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from torpor.toolchain.process import run
from torpor.toolchain.programs import ensure_program

# The folders that every image must hold, relative to its root and parents first, with their modes.
MOUNT_POINTS: dict[str, int] = {
    ".torpor": 0o755,
    **{f".torpor/{name}": 0o755 for name in ("python", "agent", "disk", "state", "volumes", "root")},
    "proc": 0o755,
    "dev": 0o755,
    "sys": 0o755,
    "tmp": 0o1777,
}

# gVisor maps file data straight from the image, so it must be neither compressed nor inline. It refuses a
# file with extended attributes, which SELinux gives to every file.
OPTIONS = ("--quiet", "-E", "noinline_data", "-x-1")


def make_erofs(cache: Path, tree: Path, target: Path, *, wrapper: Sequence[str | Path] = ()) -> None:
    """Add the mount points to `tree` and pack it. `wrapper`, such as fakeroot, goes before the command."""
    add_mount_points(tree)
    run("pack the image", [*wrapper, ensure_program(cache, "mkfs.erofs"), *OPTIONS, target, tree])


def add_mount_points(tree: Path) -> None:
    for name, mode in MOUNT_POINTS.items():
        folder = tree / name
        # The tree may be a stranger's: never follow its links.
        if folder.is_symlink() or not folder.is_dir():
            folder.unlink(missing_ok=True)
            folder.mkdir()
        folder.chmod(mode)
