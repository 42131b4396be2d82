"""One runsc sandbox in its enclosure."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import shutil
import socket
from pathlib import Path

from torpor.errors import TorporError, UnavailableError
from torpor.runtime.base import Instance, Launch, Usage
from torpor.runtime.enclosure import Enclosure
from torpor.runtime.gvisor import bundle
from torpor.units import MIB

NAME = "guest"
FLAGS = (
    "--root=/proc/self/cwd/runsc",  # short whatever the home is, as a socket's path must be
    "--ignore-cgroups",
    "--network=sandbox",
    "--net-disconnect-ok",
    "--overlay2=none",
    "--file-access-mounts=shared",
)
_BULK_TIMEOUT = 3600
_FULL_DISK_MARGIN = 4 * MIB


class GvisorInstance(Instance):
    def __init__(self, folder: Path, cache: Path) -> None:
        self.id = folder.name
        self.frozen = False
        self._folder = folder
        self._enclosure = Enclosure(folder, cache)
        # runsc cannot be asked whether a guest is frozen, and thawing a running one crashes it. So
        # this file exists only while the guest is surely frozen. It says how it was done.
        self._marker = folder / "frozen"
        self._runsc = folder / "program"

    async def prepare(self, launch: Launch) -> None:
        self._folder.mkdir(parents=True)
        self._runsc.symlink_to(launch.program)
        bundle.write(self._folder, launch)
        volumes = [(m.source, self._folder / "volumes" / m.name, m.writable) for m in launch.mounts]
        await self._enclosure.build(
            [launch.program, *FLAGS, "create", f"--bundle={self._folder}", NAME],
            cores=launch.cores,
            # On Linux 6.10 and later, runsc takes any namespace with these files for the host's own.
            hide=["/proc/sys/net"],
            binds=[(self._folder / "meminfo", Path("/proc/meminfo"), True), *volumes],
        )
        self._take_descriptors()

    async def rejoin(self) -> bool:
        if not await self._enclosure.rejoin():
            return False
        self._take_descriptors()
        self.frozen = self._marker.is_symlink()
        return True

    async def boot(self) -> None:
        await self._command("boot", "start")

    async def restore(self, folder: Path) -> None:
        await self._command(
            "restore", "restore", "--detach", f"--bundle={self._folder}", f"--image-path={folder}"
        )

    async def freeze(self) -> None:
        if self.frozen:
            return
        if not await self._control("Pause", mark=True):
            await self._command("freeze", "pause")
            self._mark("command")
        self.frozen = True

    async def thaw(self) -> None:
        if not self.frozen:
            return
        by_command = self._marker.is_symlink() and os.readlink(self._marker) == "command"
        if by_command or not await self._control("Resume", mark=False):
            self._marker.unlink(missing_ok=True)
            await self._command("thaw", "resume")
        self.frozen = False

    async def save(self, folder: Path) -> None:
        try:
            await self._command(
                "save", "checkpoint", f"--image-path={folder}", "--compression=none", "--leave-running"
            )
        finally:
            # runsc has been seen to report success after writing part of a file to a disk that filled up.
            if shutil.disk_usage(folder).free < _FULL_DISK_MARGIN:
                raise OSError(28, "No space left on device", str(folder))

    def keep(self) -> None:
        self._enclosure.keep()

    def release(self) -> None:
        self._enclosure.release()

    async def kill(self) -> None:
        await self._enclosure.destroy()

    def usage(self) -> Usage:
        ticks = memory = 0
        for pid in self._enclosure.processes():
            with contextlib.suppress(OSError, IndexError):
                rest = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2]
                ticks += sum(map(int, rest.split()[11:15]))
                if (
                    Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"runsc-")
                    and int(rest.split()[1]) == self._enclosure.keeper
                ):
                    memory += _memory_of(pid)
        return Usage(ticks / os.sysconf("SC_CLK_TCK"), memory)

    def last_words(self) -> str:
        return self._enclosure.last_words()

    def _take_descriptors(self) -> None:
        self.reader, self.writer = self._enclosure.reader, self._enclosure.writer
        self.gateway = self._enclosure.gateway

    def _mark(self, how: str) -> None:
        with contextlib.suppress(OSError):  # on a full disk, the next daemon finds out by the guest's silence
            self._marker.symlink_to(how)

    async def _command(self, step: str, *arguments: str) -> None:
        argv: list[str | Path] = [self._runsc, *FLAGS, *arguments, NAME]
        code, output = await self._enclosure.run(argv, timeout=_BULK_TIMEOUT)
        if code and "no space left on device" in output.lower():
            raise OSError(28, "No space left on device")
        if code:
            why = output[:700] or self.last_words() or f"exit code {code}"
            raise TorporError(f"gVisor could not {step} the guest: {why}", code=f"{step}_failed")

    async def _control(self, method: str, *, mark: bool) -> bool:
        """Call runsc's internal interface, ten times quicker than its command. False if it refuses."""
        loop = asyncio.get_running_loop()
        with socket.socket(socket.AF_UNIX) as control:
            control.setblocking(False)
            try:
                folder = os.open(self._folder / "runsc", os.O_PATH)
                try:
                    control.connect(f"/proc/self/fd/{folder}/runsc-{NAME}.sock")
                finally:
                    os.close(folder)
                if not mark:
                    self._marker.unlink(missing_ok=True)
                control.send(json.dumps({"method": f"containerManager.{method}", "arg": {}}).encode())
            except OSError:
                return False
            if mark:
                self._mark("socket")
            try:
                accepted = json.loads(await loop.sock_recv(control, 65536)).get("success") is True
            except (OSError, ValueError) as error:
                raise UnavailableError(
                    "the guest died in the middle of the call", code="sandbox_died"
                ) from error
        if not accepted:
            self._marker.unlink(missing_ok=True)
        return accepted


def _memory_of(pid: int) -> int:
    """A runsc process's own memory, and the guest's, which it holds in a memfd and need not have mapped."""
    status = Path(f"/proc/{pid}/status").read_text()
    total = int(status.split("RssAnon:")[1].split()[0]) * 1024
    with contextlib.suppress(OSError):
        for entry in os.scandir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(entry.path).startswith("/memfd:runsc-memory"):
                    return total + os.stat(entry.path).st_blocks * 512
    return total
