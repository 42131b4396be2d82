"""The private namespaces around one runtime process, seen from the daemon. `launcher` builds them."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import fcntl
import json
import logging
import os
import random
import shutil
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torpor.errors import ConflictError, SetupError
from torpor.runtime import children, launcher, signals
from torpor.runtime.base import Gateway
from torpor.runtime.cgroups import Cgroup, CgroupFolder
from torpor.runtime.shares import UNAVAILABLE
from torpor.toolchain import ensure_program

GUEST_NETWORK = "/proc/1/fd/9"  # inside the enclosure, while its command runs
_LAUNCHER = [sys.executable, "-IS", launcher.__file__]
_PIPE_BYTES = 1 << 20
_LOG_BUDGET = 64 * 1024  # the guest writes this log, so it must not be able to fill the host's
_PR_SET_CHILD_SUBREAPER = 36

log = logging.getLogger(__name__)
_programs: dict[str, Path] = {}


def staged(path: Path) -> Path:
    """Where any user in the enclosure finds a path that was given as `stage`."""
    return Path(launcher.STAGE, path.name)


class Enclosure:
    """One runtime's namespaces, control groups and FIFOs.

    Its first process is the keeper, and killing that ends everything inside.
    """

    def __init__(self, folder: Path, cache: Path, cgroups: Mapping[str, CgroupFolder] | None = None) -> None:
        """`cgroups` is where to make its control groups, from `cgroups.claim`."""
        self.folder, self._cache, self._places = folder, cache, cgroups or {}
        self.cgroup = Cgroup({})
        self.keeper = 0
        self.on_sigterm: Callable[[], None] = lambda: None  # called when its processes are sent SIGTERM
        self.reader = self.writer = -1
        self.gateway: Gateway
        self._links: list[socket.socket] = []
        self._pidfd = -1
        self._lifeline: socket.socket | None = None
        self._open = contextlib.ExitStack()
        self._destroying = asyncio.Lock()
        self._log, self._log_descriptor, self._logged = b"", -1, 0

    async def build(
        self,
        command: Sequence[str | Path],
        *,
        cores: int,
        hide: Sequence[str] = (),
        binds: Sequence[tuple[Path, Path, bool]] = (),
        shared: Sequence[Path] = (),
        stage: Sequence[Path] = (),
        id_mapped: Sequence[Path] = (),
        shares: Sequence[Path] = (),
        supervised: bool = False,
        hand_link: bool = False,
    ) -> None:
        """Make the namespaces, and in them run a command that starts the runtime and exits.

        The channel is its input and output.
        It sees `cores` CPUs as it starts, the folders in `hide` as empty, and `binds` (source,
        target, writable) mounted: through `id_maps` if the source is in `id_mapped`, and as a person's own
        if it is in `shares`. What is mounted below `shared` later reaches it too. The paths in `stage` are
        also at `staged(path)`. With `supervised`, its writes to volumes go past the `supervisor`. With
        `hand_link`, the guest's link has no address, and is for `take_link`.
        """
        # So that the keeper becomes this process's child, and is reaped whatever the host's init does.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        allowed = sorted(os.sched_getaffinity(0))
        self.cgroup = Cgroup.make(self._places, self.folder.name)
        plan = {
            "cgroups": self.cgroup.join_files(),
            "groups": {name: [each.version, each.folder] for name, each in self.cgroup.groups.items()},
            "shared": shared,
            "stage": stage,
            "id_mapped": id_mapped,
            "shares": shares,
            "supervised": supervised,
            "hand_link": hand_link,
            "command": command,
            "cpus": random.sample(allowed, min(cores, len(allowed))),
            "hide": hide,
            "binds": binds,
            "ip": await self._program("ip"),
            "nft": await self._program("nft"),
        }
        (self.folder / "plan.json").write_text(json.dumps(plan, default=str))
        for name in ("in", "out", "log", "signalled"):
            os.mkfifo(self.folder / name, 0o600)
        self._watch_log()
        self._watch_keeper()
        self._lifeline = await self._launch("enter", str(self.folder))
        self._open_channel()
        await asyncio.to_thread(self._allow_cpus, allowed)

    async def rejoin(self) -> bool:
        """Reconnect to an enclosure that a former daemon built. False if its runtime has died."""
        with contextlib.suppress(OSError, ValueError, KeyError):
            groups = json.loads((self.folder / "plan.json").read_text())["groups"]
            self.cgroup = Cgroup(
                {name: CgroupFolder(version, Path(path)) for name, (version, path) in groups.items()}
            )
        try:
            self._find_keeper()
            if not self.keeper:
                return False
            self._open_channel()
        except OSError:
            return False
        self._watch_log()
        with contextlib.suppress(FileNotFoundError):  # an earlier release built it
            self._watch_keeper()
        try:
            (await self._launch("rejoin", str(self.keeper))).close()
        except SetupError:
            if os.path.exists(f"/proc/{self.keeper}/ns/net"):
                raise
            return False  # it has ended meanwhile, as one does that the former daemon had not kept
        return True

    async def run(self, argv: Sequence[str | Path], *, timeout: float) -> tuple[int, str]:
        """Run a command inside, in the enclosure's folder. It ends with the enclosure."""
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        enter: list[str | Path] = [
            await self._program("nsenter"),
            f"--target={self.keeper}",
            *user,
            "--mount",
            "--pid",
            "--net",
            "--wd",
        ]
        return await children.run([sys.executable, "-IS", signals.__file__, *enter, *argv], timeout=timeout)

    def processes(self) -> list[int]:
        """The host's ids of every process inside."""
        found, waiting = [], [self.keeper] if self.keeper else []
        while waiting:
            found.append(pid := waiting.pop())
            with contextlib.suppress(OSError):
                for thread in os.listdir(f"/proc/{pid}/task"):
                    with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as file:
                        waiting += map(int, file.read().split())
        return found

    def take_link(self) -> socket.socket:
        """A packet socket on the guest's end of its link."""
        return self._links.pop()

    def keep(self) -> None:
        if self._lifeline is not None:
            with self._lifeline, contextlib.suppress(OSError):  # a dead keeper shows on the channel
                self._lifeline.send(b"keep\n")
            self._lifeline = None

    def release(self) -> None:
        self._open.close()
        self._pidfd = self._log_descriptor = -1

    async def destroy(self) -> None:
        async with self._destroying:  # the loop wakes only one of two that wait on the same descriptor
            await self._destroy()

    async def _destroy(self) -> None:
        if self._pidfd < 0:
            self._find_keeper()
        if self._pidfd >= 0:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)
            self.cgroup.limit_cpu(None)  # dying takes CPU time too
            await children.readable(self._pidfd)
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED)
        self.keeper = 0
        self._read_log()
        self.release()
        await asyncio.to_thread(self._remove_files)

    def _remove_files(self) -> None:
        self.cgroup.remove()
        shutil.rmtree(self.folder, ignore_errors=True)

    def last_words(self) -> str:
        self._read_log()
        return " ".join(self._log.decode(errors="replace").split())[-600:]

    async def _program(self, name: str) -> Path:
        if name not in _programs or not _programs[name].exists():
            _programs[name] = await asyncio.to_thread(ensure_program, self._cache, name)
        return _programs[name]

    async def _launch(self, *arguments: str) -> socket.socket:
        ours, theirs = socket.socketpair()
        self._open.enter_context(ours).setblocking(False)
        with theirs:
            # Cancelling must not lose track of a keeper that the launcher has just started.
            launching = asyncio.ensure_future(
                children.run([*_LAUNCHER, *arguments], timeout=60, stdin=theirs.fileno())
            )
            try:
                output = (await asyncio.shield(launching))[1].encode()
            finally:
                await launching
                if self._pidfd < 0:
                    self._find_keeper(ours=True)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(120):
                while len(output) < 4000:
                    await children.readable(ours.fileno())
                    text, descriptors, _, _ = socket.recv_fds(ours, 4000, 3, socket.MSG_CMSG_CLOEXEC)
                    if descriptors:
                        sockets = [self._open.enter_context(socket.socket(fileno=n)) for n in descriptors]
                        for each in sockets:
                            each.set_inheritable(False)
                            each.setblocking(False)
                        self.gateway, self._links = Gateway(*sockets[:2]), sockets[2:]
                        return ours
                    if not text:
                        break
                    output += text
        why = " ".join([*output.decode(errors="replace").split(), self.last_words()]).strip() or "no answer"
        if why.startswith(launcher.NO_VOLUMES):
            raise SetupError(why, code="volumes_unsupported")
        if why.startswith(UNAVAILABLE):
            raise ConflictError(why, code="mount_unavailable")
        raise SetupError(
            f"cannot isolate a guest ({why}); run `torpor doctor` for the fix", code="launch_failed"
        )

    def _find_keeper(self, *, ours: bool = False) -> None:
        try:
            pid = int((self.folder / "keeper").read_text())
            pidfd = os.pidfd_open(pid)
        except (OSError, ValueError):
            return
        # The id may have gone to another process since a former daemon wrote it down.
        with contextlib.suppress(OSError):
            ours = ours or (
                os.path.samefile(f"/proc/{pid}/cwd", self.folder)
                and Path(f"/proc/{pid}/status").read_text().split("NSpid:")[1].split("\n")[0].split()[-1]
                == "1"
            )
        if ours:
            self.keeper, self._pidfd = pid, pidfd
            self._open.callback(os.close, pidfd)
        else:
            os.close(pidfd)

    def _open_fifo(self, name: str, mode: int) -> int:
        descriptor = os.open(self.folder / name, mode | os.O_NONBLOCK)
        self._open.callback(os.close, descriptor)
        return descriptor

    def _open_channel(self) -> None:
        self.reader = self._open_fifo("out", os.O_RDONLY)
        self.writer = self._open_fifo("in", os.O_WRONLY)  # fails if no runtime has it open
        for descriptor in (self.reader, self.writer):
            with contextlib.suppress(PermissionError):  # past the user's allowance, the default size serves
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def _watch_log(self) -> None:
        loop = asyncio.get_running_loop()
        self._log_descriptor = self._open_fifo("log", os.O_RDWR)
        loop.add_reader(self._log_descriptor, self._read_log)
        self._open.callback(loop.remove_reader, self._log_descriptor)

    def _watch_keeper(self) -> None:
        loop, descriptor = asyncio.get_running_loop(), self._open_fifo("signalled", os.O_RDWR)

        def read() -> None:
            os.read(descriptor, 4096)
            self.on_sigterm()

        loop.add_reader(descriptor, read)
        self._open.callback(loop.remove_reader, descriptor)

    def _read_log(self) -> None:
        try:
            text = os.read(self._log_descriptor, 65536)
        except OSError:
            return
        self._log = (self._log + text)[-4000:]
        if self._logged < _LOG_BUDGET:
            log.warning("instance %s logged %r", self.folder.name, text[:8000].decode(errors="replace"))
        else:
            asyncio.get_running_loop().remove_reader(self._log_descriptor)
        self._logged += max(len(text), 256)

    def _allow_cpus(self, cpus: list[int]) -> None:
        """Let every thread run on any of these CPUs.

        The narrower set was only for the runtime to count at its start.
        """
        for pid in self.processes():
            with contextlib.suppress(OSError):
                for thread in os.listdir(f"/proc/{pid}/task"):
                    with contextlib.suppress(OSError):
                        os.sched_setaffinity(int(thread), cpus)
