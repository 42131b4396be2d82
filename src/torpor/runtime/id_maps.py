"""The unprivileged ids that gVisor runs under when the daemon is root, and mounts that translate to them.

gVisor gets a user namespace whose root is `FIRST` on the host. A volume keeps the guest's own ids on disk,
and an ID-mapped mount shifts them for gVisor alone. The launcher loads this file, so it imports nothing of
Torpor's.
"""

import ctypes
import os
import struct

# systemd's list of ranges leaves this one unused, so no user, service or container has these ids.
FIRST, COUNT = 0x70000000, 0x0FFE0000

_NEWUSER = 0x10000000
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # the same on every architecture
_CWD, _EMPTY_PATH, _CLONE, _FROM_DESCRIPTOR = -100, 0x1000, 1, 4
_READ_ONLY, _NOSUID, _NODEV, _IDMAP = 1, 2, 4, 0x100000

_libc = ctypes.CDLL(None, use_errno=True)


def needed() -> bool:
    """Whether this process is the host's own root. The root of a user namespace has no privilege to shed."""
    with open("/proc/self/uid_map") as file:
        return os.geteuid() == 0 and file.read().split() == ["0", "0", str(2**32 - 1)]


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def open_namespace(only: tuple[int, int] | None = None) -> int:
    """A descriptor of a new user namespace with this map. The caller must have one thread.

    With `only`, a uid and a gid, it maps nothing but those two, and to gVisor's root.
    """
    (made, say_made), (done, say_done) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        os.close(say_done)
        _libc.unshare(_NEWUSER)
        os.close(say_made)
        os.read(done, 1)
        os._exit(0)
    try:
        os.close(say_made)
        os.read(made, 1)
        for index, name in enumerate(("uid_map", "gid_map")):
            with open(f"/proc/{child}/{name}", "w") as file:
                file.write(f"{only[index]} {FIRST} 1" if only else f"0 {FIRST} {COUNT}")
        return os.open(f"/proc/{child}/ns/user", os.O_RDONLY)
    finally:
        for descriptor in (made, done, say_done):
            os.close(descriptor)
        os.waitpid(child, 0)


def bind(namespace: int, source: str, target: str, writable: bool) -> None:
    """Mount `source` at `target`, with its owners shifted into the namespace's ids."""
    tree = _checked(_libc.syscall(_OPEN_TREE, _CWD, os.fsencode(source), _CLONE | os.O_CLOEXEC))
    try:
        wanted = _IDMAP | _NOSUID | _NODEV | (0 if writable else _READ_ONLY)
        attributes = struct.pack("QQQQ", wanted, 0, 0, namespace)
        size = ctypes.c_size_t(len(attributes))
        _checked(_libc.syscall(_MOUNT_SETATTR, tree, b"", _EMPTY_PATH, attributes, size))
        _checked(_libc.syscall(_MOVE_MOUNT, tree, b"", _CWD, os.fsencode(target), _FROM_DESCRIPTOR))
    finally:
        os.close(tree)
