"""One runsc sandbox in its enclosure."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import signal
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from torpor import durable
from torpor.runtime import host_disk, id_maps, shares
from torpor.runtime.base import Launch, Usage
from torpor.runtime.cgroups import CgroupFolder
from torpor.runtime.disk_writes import DiskWrites
from torpor.runtime.enclosed import EnclosedInstance
from torpor.runtime.gvisor import bundle, control, cpu, deleted, direct
from torpor.runtime.gvisor.commands import KEEPS_CONNECTIONS, CommandDriver
from torpor.runtime.gvisor.idle_stop import IdleStop
from torpor.runtime.gvisor.stall import Staller
from torpor.runtime.gvisor.stubs import Stubs
from torpor.runtime.gvisor.volumes import OWN, SHARED, VolumeMounts
from torpor.runtime.process_stats import CpuCounter, cpu_seconds, is_stopped, private_bytes
from torpor.toolchain.runsc.builds import Build, build_of

_LAYER = "layer"


class GvisorInstance(EnclosedInstance):
    sees_programs = True
    large_files = (direct.STATE, direct.PAGES)

    def __init__(self, folder: Path, cache: Path, cgroups: Mapping[str, CgroupFolder] | None = None) -> None:
        super().__init__(folder, cache, cgroups)
        self._volumes = VolumeMounts(folder, self._enclosure, lambda file: self.holders.get(file))
        self._cpu = CpuCounter(self._enclosure.processes)
        self._idle_stop = IdleStop()
        self._stubs = Stubs()
        self._staller, self._disk = Staller(self._stubs), DiskWrites(folder, "disk/.gvisor.filestore.*")
        self._kernel = self._gofer = 0  # the host's ids of runsc's two processes
        self._memory_file = ""
        # runsc cannot be asked whether a guest is frozen, and thawing a running one crashes it. So
        # this file exists only while the guest is surely frozen. It says how it was done.
        self._marker = folder / "frozen"
        self._runsc = folder / "program"
        self._build: Build
        self._driver: CommandDriver

    @property
    def layer(self) -> Path | None:
        return link if (link := self._folder / _LAYER).exists() else None

    async def prepare(self, launch: Launch) -> None:
        self._folder.mkdir(parents=True)
        self._runsc.symlink_to(launch.program)
        if launch.layer is not None:
            os.link(launch.layer, self._folder / _LAYER)
            (self._folder / "image").symlink_to(launch.image)  # for `torpor repair`
            launch = dataclasses.replace(launch, image=self._folder / _LAYER)
        await self._choose_driver()
        cpu.mark(self._folder, portable=launch.variant == cpu.PORTABLE and cpu.can_hide(self._build))
        bundle.write(self._folder, launch, self._build)
        # Root in the guest can remount what runsc alone makes read-only, and all guests share these.
        sealed = [(path, path, False) for path in (launch.interpreter, launch.agent)]
        await self._enclosure.build(
            self._driver.create_command(),
            # With one thread, gVisor's kernel is slow at every system call. The guest agent hides one.
            cores=max(2, launch.cores),
            # On Linux 6.10 and later, runsc takes any namespace with these files for the host's own.
            hide=["/proc/sys/net"],
            binds=[
                (self._folder / "meminfo", Path("/proc/meminfo"), True),
                *sealed,
                *self._volumes.binds(launch.mounts, launch.disk_mb),
            ],
            shared=[self._folder / SHARED],
            stage=bundle.sources(self._folder, launch),
            id_mapped=[mount.source for mount in launch.mounts] if id_maps.needed() else [],
            shares=self._make_mount_points(self._folder / OWN, launch.mounts),
            supervised=bool(launch.mounts),
            hand_link=self._driver.takes_link,
        )
        await self._driver.connect()
        self._take_descriptors()
        with contextlib.suppress(OSError):
            self._idle_stop.take(self._find_kernel())
        self._idle_stop.begin()

    async def rejoin(self) -> bool:
        if not await self._enclosure.rejoin():
            return False
        await self._choose_driver()
        self._take_descriptors()
        self.frozen = self._marker.is_symlink()
        with contextlib.suppress(OSError):
            self.found_suspended = is_stopped(kernel := self._find_kernel())
            self._idle_stop.take(kernel)
        if self.frozen:
            self._idle_stop.begin()
        return True

    async def boot(self) -> None:
        self._idle_stop.end()
        with host_disk.blamed_if_full(self._folder):
            await self._driver.boot()
        self._memory_file = ""

    async def restore(self, folder: Path, checked: Awaitable[object] | None = None) -> None:
        self._idle_stop.end()
        # The guest keeps the features that it was saved with. Where CPUID cannot be trapped, it sees more.
        cpu.mark(self._folder, portable=cpu.is_marked(folder) and cpu.can_hide(self._build))
        shares.copy_owners(folder, self._folder, saving=False)
        async with self._volumes.as_saved(self._find_kernel, folder):
            with host_disk.blamed_if_full(self._folder):
                await self._driver.restore(folder, checked)
        self._memory_file = ""

    async def freeze(self) -> None:
        if self.frozen:
            return
        if not await self._control("Pause", mark=True):
            await self._driver.run("freeze", "pause")
            self._mark("command")
        self.frozen = True
        self._idle_stop.begin()

    async def thaw(self) -> None:
        if not self.frozen:
            return
        self._idle_stop.end()
        by_command = self._marker.is_symlink() and os.readlink(self._marker) == "command"
        if by_command or not await self._control("Resume", mark=False):
            self._marker.unlink(missing_ok=True)
            await self._driver.run("thaw", "resume")
        self.frozen = False

    def suspend(self) -> None:
        self._idle_stop.send(signal.SIGSTOP)

    def unsuspend(self) -> None:
        self._idle_stop.send(signal.SIGCONT)

    async def find_agent(self, marker: int) -> None:
        with contextlib.suppress(OSError):
            await asyncio.to_thread(self._stubs.find_agent, self._find_kernel(), marker)

    def activity(self) -> float | None:
        try:
            return self._stubs.activity(self._kernel or self._find_kernel())
        except OSError:
            return None

    async def save(self, folder: Path) -> None:
        if host_disk.in_memory(self._folder.parent):
            # A save reads the holes of the guest's disks, and dies of SIGBUS if tmpfs has no page for one.
            disks = sum(each.stat().st_blocks * 512 for each in self._folder.glob("*/.gvisor.filestore.*"))
            durable.require_room(folder, self.usage().memory_bytes + disks)
        self._idle_stop.end()
        try:
            saves_deleted = self._build.is_at_least(deleted.SINCE)
            async with self._volumes.recorded(self._find_kernel, folder, saves_deleted=saves_deleted):
                await self._driver.save(folder)
            shares.copy_owners(self._folder, folder, saving=True)
            cpu.mark(folder, portable=cpu.is_marked(self._folder))
        finally:
            if self.frozen:
                self._idle_stop.begin()
            # runsc has been seen to report success after writing part of a file to a disk that filled up.
            durable.require_room(folder)

    async def disk_written(self) -> bool | None:
        return await asyncio.to_thread(self._disk.since_last_check)

    def deleted_files(self) -> list[tuple[str, str]]:
        with contextlib.suppress(OSError):
            return self._volumes.deleted_files(self._find_kernel)
        return []

    async def stall(self, marker: int, seconds: float, work: Callable[[], Awaitable[object]]) -> bool:
        return await self._staller.stall(self._find_kernel(), marker, seconds, work)

    def release(self) -> None:
        self._idle_stop.close()
        super().release()

    async def kill(self) -> None:
        self._idle_stop.close()
        await super().kill()

    def usage(self) -> Usage:
        try:
            kernel = self._find_kernel()
            own = private_bytes(kernel) + private_bytes(self._gofer)
            guest = os.stat(self._memory_file).st_blocks * 512 if self._memory_file else 0
        except OSError:
            return Usage(0, 0)
        spent, stalled = self._cpu.read(kernel), self._enclosure.cgroup.stalled()
        return Usage(spent, own + guest, guest, self._cpu.count, stalled, cpu_seconds(kernel) or 0)

    def _find_kernel(self) -> int:
        """The pid of gVisor's kernel.

        It also finds the memfd of the guest's memory, which no process need have mapped.
        """
        if not (keeper := self._enclosure.keeper):
            raise ProcessLookupError
        if not self._kernel:
            for pid in map(int, Path(f"/proc/{keeper}/task/{keeper}/children").read_text().split()):
                with contextlib.suppress(OSError):
                    name = Path(f"/proc/{pid}/cmdline").read_bytes().partition(b"\0")[0]
                    if name == b"runsc-gofer":
                        self._gofer = pid
                    elif name == b"runsc-sandbox":
                        self._kernel = self._kernel or pid
        if not _is_guest_memory(self._memory_file):  # a restore replaces it
            with os.scandir(f"/proc/{self._kernel}/fd") as links:
                files = [link.path for link in links if _is_guest_memory(link.path)]
            self._memory_file = max(files, key=lambda file: os.stat(file).st_blocks, default="")
        return self._kernel

    def _mark(self, how: str) -> None:
        with contextlib.suppress(OSError):  # on a full disk, the next daemon finds out by the guest's silence
            self._marker.symlink_to(how)

    async def _choose_driver(self) -> None:
        artifact = self._runsc.readlink()
        self._build = await asyncio.to_thread(build_of, artifact)
        self.reset_before_save = KEEPS_CONNECTIONS in self._build.flags
        kind = direct.SocketDriver if self._build.version in direct.RELEASES else CommandDriver
        self.only_appends = kind is direct.SocketDriver
        self._driver = kind(self._enclosure, artifact, self._build)

    async def _control(self, method: str, *, mark: bool) -> bool:
        """Call runsc's internal interface, ten times quicker than its command. False if it refuses."""
        with contextlib.ExitStack() as stack:
            try:
                connection = stack.enter_context(control.connect(self._folder))
                if not mark:
                    self._marker.unlink(missing_ok=True)
                control.send(connection, f"containerManager.{method}", {})
            except OSError:
                return False
            if mark:
                self._mark("socket")
            accepted = await control.refusal(connection) is None
        if not accepted:
            self._marker.unlink(missing_ok=True)
        return accepted


def _is_guest_memory(link: str) -> bool:
    try:
        return os.readlink(link).startswith("/memfd:runsc-memory")
    except OSError:
        return False
