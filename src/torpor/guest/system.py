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
from .trees.layer import MOUNTED_AT

BIND, READ_ONLY, REMOUNT, _RECURSIVE, _DETACH = 4096, 1, 32, 16384, 2
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
_SET_NAME, _NAME = 15, b"torpor-init"
_IMAGE = "/.torpor/image"
SAVED_LAYER = _IMAGE + MOUNTED_AT
_OWN = [f"/.torpor/{name}" for name in ("python", "agent", "disk", "state", "volumes")]
_KERNEL = ["/proc", "/dev", "/sys"]
_LIBC_LAYER = f"{STATE}/libc"
_BOOT_ID = "/proc/sys/kernel/random/boot_id"

lowers = [os.fsencode(_IMAGE)]  # what the writable layer lies over, the topmost first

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
    """Make the root an overlay of the sandbox's disk size. The image stays at /.torpor/image.

    Nothing here may look at `MOUNTED_AT`: gVisor would remember it as empty in the booted checkpoint.
    """
    os.mkdir(LAYER)
    libc = [_LIBC_LAYER] if copy_libc and libc_layer.make(_LIBC_LAYER) else []
    _enter("/tmp", [*libc, "/"], [*_OWN, *_KERNEL], _IMAGE)
    for path in (*_OWN, *_KERNEL, "/tmp"):
        with contextlib.suppress(OSError):  # runsc mounts /tmp only over an empty one
            unmount(_IMAGE + path)
    mount("shm", "/dev/shm", "tmpfs", options="mode=1777")
    provide(_BOOT_ID)


def add_saved_layer() -> None:
    """Change to an overlay that has the saved layer between the writable one and the image."""
    libc, former = [_LIBC_LAYER] if os.path.exists(_LIBC_LAYER) else [], "/.torpor/former"
    os.mkdir(former)
    _enter(former, [SAVED_LAYER, *libc, _IMAGE], [*_OWN, _IMAGE, *_KERNEL], former)
    unmount(former)
    os.rmdir(former)
    lowers.insert(0, os.fsencode(SAVED_LAYER))


def _enter(root: str, below: list[str], kept: list[str], former: str) -> None:
    """Mount an overlay at `root`, and make it the root. The `kept` mounts come along."""
    os.makedirs(work := f"{os.path.dirname(LAYER)}/work", exist_ok=True)
    mount("overlay", root, "overlay", options=f"lowerdir={':'.join(below)},upperdir={LAYER},workdir={work}")
    mount("torpor", f"{root}/.torpor", "tmpfs", options="mode=755,size=1m")
    for path in (*kept, former):
        if path not in _KERNEL:
            os.mkdir(root + path)
    for path in kept:
        mount(path, root + path, flags=BIND | _RECURSIVE)
    os.chdir(root)
    _checked(_libc.syscall(_PIVOT_ROOT[os.uname().machine], b".", os.fsencode(former[1:])), root)
    os.chdir("/")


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
