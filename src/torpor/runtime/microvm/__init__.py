"""Guests in QEMU virtual machines, each with a Linux kernel of its own.

instance            one QEMU, seen from the daemon
machine             settings, QEMU's command line, and what a checkpoint records of them
starting, saving    the files that QEMU starts on, and the writing of a checkpoint
bases, qcow2        memory and disk as a shared base and its changes, and the disks' format
jail                the script that confines QEMU and starts its helper
file_server         the helper's server for volumes
json_pipe           calls to QEMU's monitor, and to `VmInit` in the guest
"""

from __future__ import annotations

from torpor.runtime.base import Runtime
from torpor.runtime.enclosed import EnclosedRuntime
from torpor.runtime.microvm import machine
from torpor.runtime.microvm.instance import MicrovmInstance
from torpor.toolchain import Artifact, Progress
from torpor.toolchain.qemu import ensure_qemu

EMULATED = (
    "this microVM is emulated (TORPOR_MICROVM_ACCEL=tcg), which is for tests and is no security boundary"
)


class Microvm(EnclosedRuntime, Runtime):
    name = "microvm"
    fixed_memory = True
    instance = MicrovmInstance

    def variant(self) -> str:
        if (accelerator := machine.MicrovmSettings.load().microvm_accel) == "kvm":
            machine.require_kvm()
        return accelerator

    def warning(self, variant: str) -> str | None:
        return EMULATED if variant == "tcg" else None

    def obtain(self, progress: Progress | None) -> Artifact:
        return ensure_qemu(self.cache, progress)
