"""Helpers for tests of what a home stores."""

from support.counter import add, start_counter
from support.images import busybox_recipe
from torpor import Sandbox


def counting(**options):
    """A sandbox whose counter stands at 7, and a check that it is the same counter still."""
    sandbox = Sandbox.create(**options)
    _, who = start_counter(sandbox, python="image" not in options)
    add(sandbox, 7)

    def is_alive_in(other):
        assert add(other, 0) == (7, who)

    return sandbox, is_alive_in


def counting_in_busybox(home):
    """Like `counting`, on an image that takes a fifth of the time to archive that `base` does."""
    return counting(image=busybox_recipe(home.root).build("tiny").name)


def files_in(folder):
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def flip(path, at=None):
    """In a new file, since homes in tests share files by hard links."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    mode = path.stat().st_mode
    path.unlink()
    path.write_bytes(data)
    path.chmod(mode)
