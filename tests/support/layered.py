"""A sandbox with enough files to get a layer, and a full listing of its files."""

import json

from torpor import Sandbox

MANY = """
import os
for n in range(1200):
    os.makedirs(f"many/{n // 100}", exist_ok=True)
    open(f"many/{n // 100}/{n}", "wb").write(os.urandom(3000))
"""
_LIST = """
import hashlib, json, os, stat, sys
found, inodes = {}, {}
def look(path):
    status = os.lstat(path)
    row = [status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns]
    if stat.S_ISLNK(status.st_mode):
        row.append(os.readlink(path))
    elif stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            row += [status.st_size, hashlib.md5(file.read(min(status.st_size + 1, 80 << 20))).hexdigest()]
        row.append(inodes.setdefault((status.st_dev, status.st_ino), path))
    try:
        row += [os.getxattr(path, key).hex() for key in os.listxattr(path) if key.startswith("user.")]
    except OSError:
        pass
    found[path] = row
    for name in sorted(os.listdir(path)) if stat.S_ISDIR(status.st_mode) else ():
        look(f"{path}/{name}")
for top in filter(os.path.lexists, sys.argv[1:]):
    look(top)
print(json.dumps(found))
"""


def layered(**options):
    """A sandbox that runs on a layer."""
    sandbox = Sandbox.create(**options)
    sandbox.exec(["python3", "-c", MANY], check=True)
    return restart(sandbox)


def restart(sandbox):
    sandbox.stop()
    sandbox.start()
    return sandbox


def is_in_layer(sandbox, path):
    """Whether a file is mounted, and so not in the writable layer."""
    test = f"test -e /.torpor/image/.torpor/root{path} && ! test -e /.torpor/disk/upper{path}"
    return sandbox.exec(test, user="root").exit_code == 0


def listing(sandbox, *tops):
    argv = ["python3", "-c", _LIST, *(tops or ["/home/user"])]
    return json.loads(sandbox.exec(argv, user="root", check=True, timeout=600).stdout)
