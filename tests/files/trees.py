"""A tree with every awkward kind of file, and a way to compare two trees."""

import os
import stat

NAMES = [
    "plain",
    "😀 é",
    "100% %41 'a' \"b\" +&#?\\",
    "two\nlines",
    "-rf",
    "\udcff\udcfe",
    "n" * 255,
    ".wh.x",
]


def plant(root):
    for name in NAMES:
        (root / "in" / name).mkdir(parents=True)
        (root / "in" / name / name).write_bytes(os.fsencode(name) * 300)
        (root / name).symlink_to(f"in/{name}/{name}")
    (root / "dangling").symlink_to("/no/such/file")
    (root / "empty").touch(0o751)
    os.utime(root / "empty", ns=(0, -1_500_000_000))
    os.link(root / "in/plain/plain", root / "linked")
    os.mkfifo(root / "fifo")
    with open(root / "sparse", "wb") as file:
        for offset in (70_000, 3 << 20):
            file.seek(offset)
            file.write(b"island")
        file.truncate(5 << 20)
    (root / "in/plain").chmod(0o555)
    return root


def describe(root):
    found = {}
    for folder, folders, files in os.walk(bytes(root)):
        for path in (os.path.join(folder, name) for name in folders + files):
            status, content = os.lstat(path), None
            if stat.S_ISLNK(status.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    content = (file.read(), status.st_nlink)
            found[os.path.relpath(path, bytes(root))] = (status.st_mode, status.st_mtime_ns, content)
    return found
