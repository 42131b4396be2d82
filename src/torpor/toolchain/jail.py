"""Run a build as the root of a tree, with no privilege on the host: `python -I jail.py WORK COMMAND...`.

WORK/tree becomes `/` and WORK itself `/mnt`. Only the caller's own uid is mapped, so no /etc/subuid entry is
needed. The mounts, processes and fakeroot's message queues all vanish with this process or with its parent.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys

_NEW_MOUNT, _NEW_UTS, _NEW_IPC, _NEW_USER, _NEW_PID = 0x20000, 0x4000000, 0x8000000, 0x10000000, 0x20000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_PR_SET_PDEATHSIG = 1


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, kind: str = "", flags: int = 0) -> None:
    _call("mount", source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), None)


def bind(source: str, target: str) -> None:
    _mount(source, target, flags=_MS_BIND)


def die_with_parent() -> None:
    _call("prctl", _PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def become_root(namespaces: int) -> None:
    """Enter a new user namespace, and the other `namespaces`, as its root."""
    maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    _call("unshare", _NEW_USER | _NEW_MOUNT | namespaces)
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    _mount("none", "/", flags=_MS_REC | _MS_PRIVATE)


def _enter_tree() -> None:
    _call("sethostname", b"sandbox", 7)
    bind(".", "tree/mnt")
    _mount("none", "tree/dev", "tmpfs")
    # In a sticky folder the kernel refuses `> /dev/null` to all but the owner of the device.
    os.chmod("tree/dev", 0o755)
    for device in ("null", "zero", "full", "random", "urandom"):
        os.close(os.open(f"tree/dev/{device}", os.O_CREAT))
        bind(f"/dev/{device}", f"tree/dev/{device}")
    for link, target in {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}.items():
        os.symlink(f"/proc/self/fd{target}", f"tree/dev/{link}")
    # A container that masks parts of /proc forbids a new one, and the base packages can do without.
    with contextlib.suppress(PermissionError):
        _mount("proc", "tree/proc", "proc")
    os.chroot("tree")
    os.chdir("/")


def main(work: str, command: list[str]) -> int:
    os.umask(0o022)
    os.chdir(work)
    become_root(_NEW_UTS | _NEW_IPC | _NEW_PID)
    die_with_parent()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    die_with_parent()
    _enter_tree()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(command[0], command)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1], sys.argv[2:]))
    except OSError as error:
        sys.exit(str(error))
