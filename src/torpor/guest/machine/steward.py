"""A microVM's first process. It freezes and thaws the sandbox for the host, and serves its volumes.

The guest agent is PID 1 of a namespace below it, so it sees neither this process nor the kernel's threads,
just as on gVisor. Its cgroup namespace begins at the group that is frozen, so no process can move out of
that.

The host sends lines of JSON, shaped like QEMU's own, on the port named `steward`. A paused guest holds an old
copy of this code, so they are a stored format.

This module's name is stored too. `toolchain/initramfs.sh` imports it, and that script is part of the QEMU
build's digest, which an exported microVM must match.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import os
import select
import struct
import time
import traceback
from typing import Any, NoReturn

from .fuse import Volumes
from .port import open_port, send

_CHANNEL, _CONTROL, _FILES = 1, 2, 3
_IMAGE, _CGROUPS = "/image", "/sys/fs/cgroup"
_SANDBOX = f"{_CGROUPS}/sandbox"
_NEW_MOUNTS, _NEW_CGROUPS, _NEW_PIDS = 0x20000, 0x2000000, 0x20000000
_NOSUID, _NODEV, _BIND, _MOVE, _RECURSIVE = 2, 4, 4096, 8192, 16384
_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207
_POWER_OFF = 0x4321FEDC

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, step: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), step)


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = (each.encode() for each in (source, target, kind))
    _checked(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()), target)


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def _make_cgroups() -> None:
    _mount("cgroup", _CGROUPS, "cgroup2")
    os.makedirs(f"{_SANDBOX}/main")
    _pass_controllers_down(_CGROUPS)


def _pass_controllers_down(group: str) -> None:
    with open(f"{group}/cgroup.controllers") as file:
        _write(f"{group}/cgroup.subtree_control", " ".join(f"+{name}" for name in file.read().split()))


def _become_agent() -> NoReturn:
    channel = open_port(_CHANNEL)
    os.dup2(channel, 0)
    os.dup2(channel, 1)
    os.setsid()
    # A group may hold processes or pass controllers down, but not both: this one is only passed through.
    _write(f"{_SANDBOX}/cgroup.procs", "0")
    _checked(_libc.unshare(_NEW_MOUNTS | _NEW_CGROUPS), "namespaces")
    _write(f"{_SANDBOX}/main/cgroup.procs", "0")
    _pass_controllers_down(_SANDBOX)
    _mount("/dev", f"{_IMAGE}/dev", flags=_BIND | _RECURSIVE)
    _mount("sys", f"{_IMAGE}/sys", "sysfs")
    _mount("cgroup", _IMAGE + _CGROUPS, "cgroup2")
    # The guest agent covers a file in /proc, and a rootless container needs an uncovered one for its own.
    os.mkdir(f"{_IMAGE}/.torpor/state/proc")
    for path in ("/proc", "/.torpor/state/proc"):
        _mount("proc", _IMAGE + path, "proc")
    os.chdir(_IMAGE)
    _mount(".", "/", flags=_MOVE)
    os.chroot(".")
    python = "/.torpor/python/bin/python3"
    os.execve(python, [python, "-IS", "/.torpor/agent/bin/init"], {"LANG": "C.UTF-8"})


class VmInit:
    def __init__(self, control: int) -> None:
        self._control, self._unread = control, b""
        self._freezer = os.open(f"{_SANDBOX}/cgroup.freeze", os.O_WRONLY)
        self._random = os.open("/dev/urandom", os.O_WRONLY)
        self.frozen = False

    def listen(self) -> None:
        *lines, self._unread = (self._unread + os.read(self._control, 4096)).split(b"\n")
        for request in map(json.loads, lines):
            self._execute(request["execute"], request["arguments"])
            send(self._control, b'{"id":"%s","return":{}}\n' % request["id"].encode())

    def _execute(self, command: str, arguments: dict[str, Any]) -> None:
        if "time" in arguments:
            time.clock_settime_ns(time.CLOCK_REALTIME, arguments["time"])
            seed = bytes.fromhex(arguments["seed"])
            fcntl.ioctl(self._random, _ADD_ENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
            fcntl.ioctl(self._random, _RESEED)
        if command in ("freeze", "thaw"):
            # There is nothing to wait for: a process that is inside the kernel freezes on its way out.
            self.frozen = command == "freeze"
            os.write(self._freezer, b"1" if self.frozen else b"0")


def _serve() -> None:
    _make_cgroups()
    control, fuse = open_port(_CONTROL), os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
    options = f"fd={fuse},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions"
    _mount("volumes", f"{_IMAGE}/.torpor/volumes", "fuse", _NOSUID | _NODEV, options)
    init, volumes = VmInit(control), Volumes(fuse, open_port(_FILES))
    _checked(_libc.unshare(_NEW_PIDS), "a PID namespace")
    if not (agent := os.fork()):
        _become_agent()
    ended = os.pidfd_open(agent)
    os.nice(-20)
    while True:
        # One thing at a time, so that no checkpoint holds half of an exchange with the host.
        ready = select.select([control, ended, *([] if init.frozen else [fuse])], [], [])[0]
        if ended in ready:
            print(f"the agent ended with status {os.waitstatus_to_exitcode(os.wait()[1])}", flush=True)
            return
        if control in ready:
            init.listen()
        else:
            with contextlib.suppress(BlockingIOError, FileNotFoundError):  # its caller has given up
                volumes.serve()


def main() -> None:
    if os.getpid() != 1:
        raise RuntimeError("only a microVM's first process may run this, which ends by powering off")
    try:
        _serve()
    except Exception:
        traceback.print_exc()
    time.sleep(0.1)  # for the console to drain
    _libc.reboot(_POWER_OFF)
