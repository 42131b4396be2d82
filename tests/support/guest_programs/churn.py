"""Runs in a guest, as root. `churn.py SEED` changes files at random, and `churn.py` describes them."""

import contextlib
import hashlib
import json
import mmap
import os
import random
import shutil
import socket
import stat
import sys

ROOTS = [b"/srv", b"/usr/share/base-files", b"/etc/apt"]  # the last two are the image's
NAMES = [b"a", b"b", b"c", b".wh.a", b".wh..wh..opq", b"two\nlines", b"\xff\xfe", "😀 é".encode(), b"n" * 255]
SIZES = [0, 1, 4096, 65535, 65536, 65537, 300_000, 1_500_000]


def paths():
    for root in ROOTS:
        for folder, folders, files in os.walk(root):
            yield from (os.path.join(folder, name) for name in sorted(folders + files))
            folders.sort()


def change(rng):
    modes = {path: os.lstat(path).st_mode for path in paths()}
    files = [path for path, mode in modes.items() if stat.S_ISREG(mode)]
    folder = rng.choice([*ROOTS, *(path for path, mode in modes.items() if stat.S_ISDIR(mode))])
    new, file = os.path.join(folder, rng.choice(NAMES)), rng.choice(files or [b"/missing"])
    anything, data = rng.choice([*modes, new]), rng.randbytes(rng.choice(SIZES))

    def write(path, flags, offset, content):
        descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            os.pwrite(descriptor, content, offset)
        finally:
            os.close(descriptor)

    def through_a_mapping():
        with open(file, "r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapping:
            mapping[rng.randrange(len(mapping))] ^= 0xFF

    def through_a_passing_link():
        os.link(file, new)
        write(new, os.O_WRONLY | os.O_APPEND, 0, b"linked")
        os.unlink(new)

    def make_afresh():
        if folder not in ROOTS:
            shutil.rmtree(folder)
            os.mkdir(folder)

    def bind():
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(new)

    rng.choice(
        [
            *[lambda: write(new, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0, data)] * 4,
            *[lambda: os.mkdir(new)] * 2,
            *[lambda: write(file, os.O_WRONLY, rng.choice(SIZES), data)] * 2,
            lambda: write(file, os.O_WRONLY, rng.choice(SIZES), bytes(len(data))),
            lambda: write(file, os.O_WRONLY | os.O_APPEND, 0, data),
            lambda: os.truncate(file, rng.choice(SIZES)),
            *[lambda: os.rename(anything, new)] * 3,
            lambda: os.unlink(anything),
            lambda: os.link(file, new),
            lambda: os.symlink(rng.choice(NAMES), new),
            lambda: os.mkfifo(new),
            lambda: os.chmod(rng.choice([file, folder]), rng.choice([0o700, 0o755, 0o1777])),
            lambda: os.chown(anything, rng.randrange(3), rng.randrange(3), follow_symlinks=False),
            lambda: os.utime(rng.choice([file, folder]), ns=(0, rng.randrange(1 << 60))),
            lambda: os.setxattr(rng.choice([file, folder]), b"user.note", data[:40]),
            through_a_mapping,
            through_a_passing_link,
            make_afresh,
            bind,
        ]
    )()


def describe():
    found, first = {}, {}
    for path in paths():
        status = os.lstat(path)
        about = found[repr(path)] = [oct(status.st_mode), status.st_uid, status.st_gid]
        if stat.S_ISSOCK(status.st_mode):
            del found[repr(path)]
        elif stat.S_ISLNK(status.st_mode):
            about.append(repr(os.readlink(path)))
        elif not stat.S_ISFIFO(status.st_mode):
            about.append({key: os.getxattr(path, key).hex() for key in os.listxattr(path)})
        if stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                about += [hashlib.sha256(file.read()).hexdigest(), status.st_mtime_ns]
            about.append(first.setdefault((status.st_dev, status.st_ino), repr(path)))
    return found


if __name__ == "__main__":
    if sys.argv[1:]:
        rng = random.Random(sys.argv[1])
        for _ in range(60):
            with contextlib.suppress(OSError, ValueError):
                change(rng)
    else:
        print(json.dumps(describe()))
