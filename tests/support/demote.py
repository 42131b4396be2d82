"""As root, run a command with no privilege: `demote.py UID FOLDER... -- COMMAND...`.

A checkout in /root is out of any other user's reach. So in a private mount namespace, each closed folder
above a FOLDER is covered by an open one that holds only the FOLDERs. No permission on the host changes.
"""

import ctypes
import os
import sys
from pathlib import Path

_NEW_MOUNT, _BIND, _REC, _PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}{arguments}")


def _mount(source, target, kind, flags, options=None):
    _call("mount", os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), options)


def _open_the_way(uid, folders):
    _call("unshare", _NEW_MOUNT)
    _mount("none", "/", None, _REC | _PRIVATE)
    handles = {folder: os.open(folder, os.O_PATH) for folder in sorted(folders)}
    for folder, handle in handles.items():
        for above in reversed(folder.parents):
            if above.exists() and above.stat().st_uid != uid and not above.stat().st_mode & 0o001:
                _mount("tmpfs", above, b"tmpfs", 0, b"mode=755")
        if not folder.exists():
            folder.mkdir(parents=True)
            _mount(f"/proc/self/fd/{handle}", folder, None, _BIND | _REC)


def main(uid, *arguments):
    split = arguments.index("--")
    os.umask(0o022)
    _open_the_way(int(uid), set(map(Path, arguments[:split])))
    os.setgroups([])
    os.setgid(int(uid))
    os.setuid(int(uid))
    path = [each for each in os.environ["PATH"].split(":") if os.access(each, os.X_OK)]
    os.environ["PATH"] = ":".join(path)
    os.execvp(arguments[split + 1], arguments[split + 1 :])


if __name__ == "__main__":
    main(*sys.argv[1:])
