"""Turns the bare image into the guest's file system, and gives the guest its identity."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import socket
from typing import Any

from . import libc_layer
from .agent import LAYER, STATE, agent

BIND, READ_ONLY, REMOUNT, _RECURSIVE, _DETACH = 4096, 1, 32, 16384, 2
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
_SET_NAME, _NAME = 15, b"torpor-init"
_ROOT = "/.torpor/root"
_LIBC_LAYER = f"{STATE}/libc"
_BOOT_ID = "/proc/sys/kernel/random/boot_id"

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, path: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)


def mount(source: str, target: str, kind: str | None = None, flags: int = 0, options: str = "") -> None:
    names = os.fsencode(source), os.fsencode(target), kind and kind.encode()
    _checked(_libc.mount(*names, ctypes.c_ulong(flags), options.encode() or None), target)


def unmount(target: str) -> None:
    _checked(_libc.umount2(os.fsencode(target), _DETACH), target)


def provide(path: str) -> str:
    """Cover `path` with a file of the guest agent's, and return where that file is.

    Such a file belongs to this sandbox alone: it stays out of diffs, built images and stopped files.
    """
    own = f"{STATE}/provided/{path.strip('/').replace('/', '-')}"
    if not os.path.exists(own):
        os.makedirs(os.path.dirname(own), exist_ok=True)
        open(own, "w").close()
        if os.path.islink(path):
            os.unlink(path)
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            open(path, "w").close()
        mount(own, path, flags=BIND)
    return own


def enter_overlay(*, copy_libc: bool) -> None:
    """Make the root an overlay of the sandbox's disk size. The image stays at /.torpor/image."""
    work = f"{os.path.dirname(LAYER)}/work"
    os.mkdir(LAYER)
    os.mkdir(work)
    lower = f"{_LIBC_LAYER}:/" if copy_libc and libc_layer.make(_LIBC_LAYER) else "/"
    mount("overlay", _ROOT, "overlay", options=f"lowerdir={lower},upperdir={LAYER},workdir={work}")
    mount("torpor", f"{_ROOT}/.torpor", "tmpfs", options="mode=755,size=1m")
    own = [f"/.torpor/{name}" for name in ("python", "agent", "disk", "state", "volumes")]
    for path in (*own, "/.torpor/image"):
        os.mkdir(_ROOT + path)
    for path in (*own, "/proc", "/dev", "/sys"):
        mount(path, _ROOT + path, flags=BIND | _RECURSIVE)
    os.chdir(_ROOT)
    _checked(_libc.syscall(_PIVOT_ROOT[os.uname().machine], b".", b".torpor/image"), _ROOT)
    os.chdir("/")
    for path in (*own, "/proc", "/dev", "/sys", "/tmp"):
        with contextlib.suppress(OSError):  # runsc mounts /tmp only over an empty one
            unmount(f"/.torpor/image{path}")
    mount("shm", "/dev/shm", "tmpfs", options="mode=1777")
    provide(_BOOT_ID)


def rename_process() -> None:
    """Rename PID 1 and its arguments, so that `pkill -9 python` misses it. gVisor lets root kill PID 1."""
    _libc.prctl(_SET_NAME, _NAME)
    with open("/proc/self/cmdline", "rb") as file:
        size = len(file.read())
    arguments = ctypes.c_void_p.in_dll(_libc, "program_invocation_name")  # Python has its own copy
    ctypes.memmove(arguments, _NAME.ljust(size, b"\0"), size)


def trim_memory() -> None:
    """Give back the pages that are free, which every checkpoint would hold otherwise."""
    gc.collect()
    _libc.malloc_trim(0)


def show_cores(cores: int) -> None:
    """Make programs count this many CPUs, where the kernel has more. It limits nothing."""
    if cores < len(os.sched_getaffinity(0)):
        os.sched_setaffinity(0, range(cores))
        with open(provide("/sys/devices/system/cpu/online"), "w") as online:
            online.write(f"0-{cores - 1}\n")


@agent.on_config
def take_identity(former: dict[str, Any]) -> None:
    name = agent.config["id"]
    if name == former.get("id"):
        return
    socket.sethostname(name)
    digits = os.urandom(16).hex()  # the module uuid would cost every guest its memory
    with open(provide(_BOOT_ID), "w") as file:
        file.write(f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-8{digits[17:20]}-{digits[20:]}\n")
