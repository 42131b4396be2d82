"""One QEMU in its enclosure.

A freeze has two steps: `VmInit` freezes the sandbox's processes, then a signal stops QEMU whatever the
guest did. Unlike QEMU's own `stop`, which only a save uses, the signal lets the guest's clocks run on.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Awaitable, Iterator, Mapping
from pathlib import Path

from torpor.errors import SetupError, TorporError, UnavailableError
from torpor.runtime import host_disk, shares
from torpor.runtime.base import Launch, Usage
from torpor.runtime.cgroups import CgroupFolder
from torpor.runtime.disk_writes import DiskWrites
from torpor.runtime.enclosed import EnclosedInstance, flush
from torpor.runtime.microvm import jail, machine, saving, starting
from torpor.runtime.microvm.json_pipe import CallRefused, JsonPipe
from torpor.runtime.microvm.machine import WRITABLE, Machine, MicrovmSettings
from torpor.runtime.process_stats import cpu_seconds, is_stopped, private_bytes

_MONITOR_SECONDS = 120
_VM_INIT_SECONDS = 10  # after one such timeout, the guest gets the shorter time until it answers again
_SILENT_VM_INIT_SECONDS = 0.05
_CLOCK_TRIES, _CLOCK_ERROR = 5, 50_000_000  # nanoseconds


class MicrovmInstance(EnclosedInstance):
    def __init__(self, folder: Path, cache: Path, cgroups: Mapping[str, CgroupFolder] | None = None) -> None:
        super().__init__(folder, cache, cgroups)
        self._launch: Launch
        self._settings: MicrovmSettings
        self._monitor: JsonPipe
        self._vm_init: JsonPipe
        self._open = contextlib.ExitStack()
        self._helper = self._qemu = 0  # the host's ids
        self._pidfd = -1
        self._disk = DiskWrites(folder, WRITABLE[0])
        self._vm_init_timeout: float = _VM_INIT_SECONDS
        self._stopped = True  # whether the machine's clocks may have stood still since they were last set
        self._marker = folder / "frozen"  # exists only while the guest is surely frozen

    async def prepare(self, launch: Launch) -> None:
        self._launch, self._settings = launch, MicrovmSettings.load()
        if self._settings.microvm_accel == "kvm":
            machine.require_kvm()
        starting.lay_out(self._folder, launch)
        volumes = self._folder / "volumes"
        written = [str(mount.source) for mount in launch.mounts if mount.writable]
        (self._folder / "written.json").write_text(json.dumps(written))
        ledgers = {mount.name: str(mount.ledger) for mount in launch.mounts if mount.ledger}
        (self._folder / "ledgers.json").write_text(json.dumps(ledgers))
        await self._enclosure.build(
            [sys.executable, "-IS", jail.__file__, self._folder, self._settings.microvm_accel],
            cores=len(os.sched_getaffinity(0)),
            binds=[
                (volumes, volumes, False),
                *((m.source, volumes / m.place, m.writable) for m in launch.mounts),
            ],
            shares=self._make_mount_points(volumes, launch.mounts),
        )
        if not self._connect():
            message = f"cannot isolate a guest ({self.last_words()}); run `torpor doctor --runtime microvm`"
            raise SetupError(message, code="launch_failed")

    async def rejoin(self) -> bool:
        if not await self._enclosure.rejoin() or not self._connect():
            return False
        self.frozen, self.found_suspended = True, is_stopped(self._qemu)
        if not self._marker.is_symlink():  # the former daemon may have been halfway through a freeze
            try:
                await self.thaw()
            except TorporError:
                return False
        return True

    async def boot(self) -> None:
        launch, settings = self._launch, self._settings
        new = Machine(accelerator=settings.microvm_accel, cores=launch.cores, memory_mb=launch.memory_mb)
        await asyncio.to_thread(starting.for_boot, self._folder, launch, new)
        with host_disk.blamed_if_full(self._folder), self._translate_errors("boot"):
            await self._start(new, boot=True)
            await self._first_answer()
        (self._folder / "run/initramfs").unlink()

    async def restore(self, folder: Path, checked: Awaitable[object] | None = None) -> None:
        if checked is not None:
            await checked
        saved = machine.saved_in(folder, self._settings.microvm_accel)
        await asyncio.to_thread(starting.for_restore, self._folder, folder)
        shares.copy_owners(folder, self._folder, saving=False)
        with host_disk.blamed_if_full(self._folder), self._translate_errors("restore"):
            await self._start(saved, boot=False)
            await starting.load(saved, self._monitor, self._qemu, folder, _MONITOR_SECONDS)
            await self._first_answer()

    async def freeze(self) -> None:
        if not self.frozen:
            with self._translate_errors("freeze"):
                await self._call_vm_init("freeze")
                self._signal(signal.SIGSTOP)
            self.frozen = True
            with contextlib.suppress(OSError):
                self._marker.symlink_to("yes")

    async def thaw(self) -> None:
        if self.frozen:
            self._marker.unlink(missing_ok=True)
            with self._translate_errors("thaw"):
                self._signal(signal.SIGCONT)
                if self._stopped:
                    await self._monitor.call("cont", _MONITOR_SECONDS)
                await self._resume_guest()
            self.frozen = False

    def suspend(self) -> None:
        with contextlib.suppress(EOFError, ProcessLookupError):  # it has died, which the channel reports
            self._signal(signal.SIGSTOP)

    def unsuspend(self) -> None:
        with contextlib.suppress(EOFError, ProcessLookupError):
            self._signal(signal.SIGCONT)

    async def save(self, folder: Path) -> None:
        made = Machine.model_validate_json((self._folder / "machine.json").read_bytes())
        with self._translate_errors("save"):
            self._stopped = True
            stop = self._monitor.send("stop")
            self._signal(signal.SIGCONT)
            try:
                await asyncio.wait_for(self._monitor.answer(stop), _MONITOR_SECONDS)
                await saving.save(made, self._monitor, self._qemu, self._folder, folder)
            except BaseException:
                # QEMU must have given up on this save before the next one opens the same pipe.
                with contextlib.suppress(CallRefused, EOFError, TimeoutError):
                    await self._monitor.call("stop", _VM_INIT_SECONDS)
                raise
            finally:
                self._signal(signal.SIGSTOP)
        shares.copy_owners(self._folder, folder, saving=True)
        await asyncio.to_thread(flush, json.loads((self._folder / "written.json").read_text()))

    async def disk_written(self) -> bool | None:
        return await asyncio.to_thread(self._disk.since_last_check)

    def release(self) -> None:
        super().release()
        self._open.close()
        self._pidfd = -1

    async def kill(self) -> None:
        self._helper = self._qemu = 0
        await super().kill()
        self.release()

    def usage(self) -> Usage:
        """The CPU time and private memory of QEMU and its helper.

        Unchanged pages of the checkpoint do not count: the host can drop them, and forks share them.
        """
        try:
            memory = private_bytes(self._qemu) + private_bytes(self._helper)
        except OSError:
            return Usage(0, 0)
        spent = sum(cpu_seconds(pid) or 0 for pid in (self._qemu, self._helper))
        return Usage(spent, memory, stalled=self._enclosure.cgroup.stalled())

    def _connect(self) -> bool:
        try:
            _, *_, self._helper, self._qemu = self._enclosure.processes()  # the keeper may have a child
            self._pidfd = os.pidfd_open(self._qemu)
        except (ValueError, ProcessLookupError):
            return False
        self._open.callback(os.close, self._pidfd)
        self._monitor, self._vm_init = (
            self._open.enter_context(contextlib.closing(JsonPipe(self._folder / "run" / name)))
            for name in ("monitor", "steward")
        )
        self._take_descriptors()
        return True

    async def _start(self, made: Machine, *, boot: bool) -> None:
        (self._folder / "machine.json").write_text(made.model_dump_json())
        argv = [*made.arguments(boot=boot), "-name", self.id]
        order = {"argv": argv, "disks": made.disks}
        try:
            pipe = os.open(self._folder / "start", os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            raise EOFError from None
        with open(pipe, "w") as file:
            file.write(json.dumps(order) + "\n")
        await self._monitor.call("qmp_capabilities", _MONITOR_SECONDS)

    async def _first_answer(self) -> None:
        try:
            await self._vm_init.call("ping", self._settings.deadline)
        except TimeoutError:
            why = f"a guest gave no sign of life in {self._settings.deadline:g} s (TORPOR_MICROVM_BOOT_TIME)"
            why += f": {words}" if (words := self.last_words()[-200:]) else ""
            if self._settings.microvm_accel == "kvm":
                message = f"KVM opens but does not work, as on some nested hosts: {why}. {machine.INSTEAD}"
                raise SetupError(message, code="kvm_unusable") from None
            raise UnavailableError(
                f"{why}; try again when the host is less busy", code="agent_silent"
            ) from None
        await self._resume_guest()

    async def _resume_guest(self) -> None:
        """Thaw the guest's processes.

        If the machine was stopped, first renew its clock and its randomness.
        """
        for _ in range(_CLOCK_TRIES if self._stopped else 0):
            sent = time.time_ns()
            await self._call_vm_init("renew", time=sent, seed=os.urandom(32).hex())
            if time.time_ns() - sent < _CLOCK_ERROR:  # else the time may have grown old on its way
                break
        await self._call_vm_init("thaw")
        self._stopped = False

    async def _call_vm_init(self, order: str, **arguments: object) -> None:
        """Send `VmInit` an order, and go on even if it does not answer.

        If it is late it still obeys, in order. If it never does, only its own guest is harmed.
        """
        try:
            await self._vm_init.call(order, self._vm_init_timeout, **arguments)
            self._vm_init_timeout = _VM_INIT_SECONDS
        except (TimeoutError, CallRefused):
            self._vm_init_timeout = _SILENT_VM_INIT_SECONDS

    def _signal(self, number: int) -> None:
        if self._pidfd < 0:
            raise EOFError
        signal.pidfd_send_signal(self._pidfd, number)

    @contextlib.contextmanager
    def _translate_errors(self, step: str) -> Iterator[None]:
        try:
            yield
        except (EOFError, ProcessLookupError) as error:
            why = self.last_words() or "it has ended"
            if step in ("boot", "restore"):
                raise TorporError(f"QEMU could not {step} the guest: {why}", code=f"{step}_failed") from error
            raise UnavailableError(f"the guest died: {why}", code="sandbox_died") from error
        except (CallRefused, TimeoutError, ValueError) as error:
            why = f"{str(error) or 'it does not answer'} {self.last_words()}".strip()
            raise TorporError(f"QEMU could not {step} the guest: {why}", code=f"{step}_failed") from error
