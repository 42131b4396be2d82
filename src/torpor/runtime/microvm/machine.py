"""The virtual machine: its settings, QEMU's command line, and what a checkpoint records of it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from torpor.errors import DamagedError, SetupError
from torpor.runtime.base import DETAILS
from torpor.runtime.microvm import jail
from torpor.settings import ANY_CASE, Duration, Section
from torpor.toolchain.qemu import QEMU
from torpor.units import MIB

Accelerator = Literal["kvm", "tcg"]

VERSION = 2
KVM = Path("/dev/kvm")
# A checkpoint's files. Without `DISK_BASE` or `MEMORY_CHANGES`, the other of each pair is whole.
DISK_BASE, DISK = "disk.base", "disk.qcow2"
MEMORY, MEMORY_CHANGES = "memory", "memory.changes"
STATE, DEVICES = "state.qcow2", "devices"
DISKS = ("image", "system", DISK, STATE)
WRITABLE = (DISK, STATE)
KERNEL_MB = 64  # what the guest's kernel takes, on top of `memory_mb`
INSTEAD = (
    "Use a host with working KVM, or the runtime gvisor. For tests alone, TORPOR_MICROVM_ACCEL=tcg emulates "
    "the machine, which is no security boundary"
)

_SECCOMP = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_ABSENT = "sata=off,smbus=off,i8042=off,usb=off,vmport=off,smm=off,hpet=off"
_ACCELERATORS = {
    "kvm": ["-accel", "kvm", "-cpu", "host,-vmx,-svm"],  # no machines inside the machine
    "tcg": ["-accel", "tcg,tb-size=128", "-cpu", "max,la57=off"],
}
# A frozen guest's clock runs on, which its kernel must not take for a fault. Huge pages would make
# checkpoints larger, and forks share less.
_KERNEL = (
    "console=ttyS0 loglevel=3 panic=-1 nowatchdog rcupdate.rcu_cpu_stall_suppress=1 no_timer_check "
    "tsc=reliable transparent_hugepage=madvise cryptomgr.notests"
)


class MicrovmSettings(Section):
    microvm_accel: Annotated[Accelerator, ANY_CASE] = "kvm"
    microvm_boot_time: Duration | None = None

    @property
    def deadline(self) -> float:
        """Seconds until a guest's first sign of life."""
        return self.microvm_boot_time or (15 if self.microvm_accel == "kvm" else 240)


class Machine(BaseModel):
    """A machine's configuration, as a checkpoint records it."""

    version: int = VERSION
    machine_type: Literal["pc-q35-10.0"] = "pc-q35-10.0"
    accelerator: Accelerator
    cores: int = Field(ge=1)
    memory_mb: int = Field(ge=1)
    mapped: list[str] = [MEMORY]

    @property
    def memory_bytes(self) -> int:
        return (self.memory_mb + KERNEL_MB) * MIB

    @property
    def disks(self) -> list[tuple[str, bool]]:
        """The files that QEMU is given open, from `jail.FIRST_DISK` on, and whether it may write each."""
        return [(name, name in WRITABLE) for name in (*DISKS, *({DISK_BASE} & {*self.mapped}))]

    def arguments(self, *, boot: bool, program: str = "/program", run: str = "/run") -> list[str]:
        """QEMU's command line. The paths are those inside the jail."""
        memory = f"id=ram,size={self.memory_bytes},mem-path={run}/{MEMORY},share=off,readonly=on,rom=off"
        argv = [
            *(f"{program}/{QEMU}", "-L", f"{program}/firmware", "-sandbox", _SECCOMP),
            *("-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"),
            *("-machine", f"{self.machine_type},memory-backend=ram,suppress-vmdesc=on,{_ABSENT}"),
            *_ACCELERATORS[self.accelerator],
            *("-smp", str(self.cores), "-m", f"{self.memory_bytes}B"),
            *("-object", f"memory-backend-file,{memory}"),
            *("-global", "migration.send-configuration=off"),  # `DEVICES` has no such section
            *("-chardev", f"pipe,id=monitor,path={run}/monitor", "-mon", "monitor,mode=control"),
            *("-add-fd", f"fd={jail.CONSOLE},set={jail.CONSOLE}"),
            *("-chardev", f"file,id=console,path=/dev/fdset/{jail.CONSOLE},append=on"),
            *("-serial", "chardev:console"),
            *("-netdev", f"dgram,id=link,local.type=fd,local.str={jail.NETWORK}"),
            *("-device", f"virtio-net-pci,netdev=link,mac=02:00:00:00:77:02,host_mtu={jail.MTU},romfile="),
            *("-device", "virtio-serial-pci,max_ports=4"),
        ]
        # The channel, `VmInit` (whose port is named "steward") and the volumes.
        ports = ("stdio,signal=off", f"pipe,path={run}/steward", f"socket,fd={jail.FILES}")
        for number, port in enumerate(ports, 1):
            argv += ["-chardev", f"{port},id=port{number}"]
            argv += ["-device", f"virtserialport,chardev=port{number},nr={number}"]
        for number, name in enumerate(DISKS, jail.FIRST_DISK):
            # The guest's flushes can be ignored, since only a checkpoint's copy outlives the machine.
            kind = "qcow2,cache=unsafe,discard=unmap,werror=report" if name in WRITABLE else "raw,readonly=on"
            drive = f"id=disk{number},if=none,file=/dev/fdset/{number},file.locking=off,auto-read-only=off"
            if name == DISK and DISK_BASE in self.mapped:
                base = jail.FIRST_DISK + len(DISKS)
                argv += ["-add-fd", f"fd={base},set={base}"]
                kind += (
                    f",backing.driver=qcow2,backing.file.filename=/dev/fdset/{base},backing.file.locking=off"
                )
            argv += ["-add-fd", f"fd={number},set={number}", "-drive", f"{drive},format={kind}"]
            argv += ["-device", f"virtio-blk-pci,drive=disk{number},num-queues=1"]
        if not boot:
            return [*argv, "-incoming", "defer"]
        kernel = _KERNEL + (" mitigations=off" if self.accelerator == "tcg" else "")
        return [*argv, "-kernel", f"{program}/vmlinux", "-initrd", f"{run}/initramfs", "-append", kernel]


def saved_in(folder: Path, accelerator: Accelerator) -> Machine:
    """The machine that wrote a checkpoint, if this host can be that machine."""
    try:
        machine = Machine.model_validate_json((folder / DETAILS).read_bytes())
        size = (folder / MEMORY).stat().st_size
    except (OSError, ValidationError):
        message = "the checkpoint is not of a microVM; restore it with the runtime that wrote it"
        raise DamagedError(message, code="runtime_mismatch") from None
    if machine.version > VERSION:
        raise DamagedError("a newer Torpor wrote this checkpoint; upgrade Torpor", code="format_too_new")
    if size != machine.memory_bytes:
        message = (
            f"the checkpoint's memory has {size} bytes, not {machine.memory_bytes}; roll back to another"
        )
        raise DamagedError(message, code="checkpoint_damaged")
    if machine.accelerator != accelerator:
        raise DamagedError(
            f"the checkpoint's memory was written under {machine.accelerator}, and this daemon uses "
            f"{accelerator}; restart the daemon with TORPOR_MICROVM_ACCEL={machine.accelerator}",
            code="runtime_mismatch",
        )
    return machine


def require_kvm() -> None:
    """Raise unless /dev/kvm opens. That does not prove that it can run a guest."""
    try:
        os.close(os.open(KVM, os.O_RDWR))
    except PermissionError:
        why = f"you may not open {KVM}; run `sudo usermod -aG kvm $USER` and log in again"
    except OSError as error:
        why = (
            f"{KVM} cannot be opened ({error.strerror}); turn on virtualisation in the firmware or the cloud"
        )
    else:
        return
    raise SetupError(f"KVM is not usable: {why}. {INSTEAD}", code="kvm_unusable")
