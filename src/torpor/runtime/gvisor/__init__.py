"""Guests on gVisor, a Linux kernel in user space. It needs neither root nor KVM.

instance, bundle          one sandbox, and the OCI bundle that describes it
commands, direct          the two drivers: runsc's commands, and calls on its `control` socket
volumes, placeholders     files held open on volumes, across a save and a restore
stall                     holds a guest's programs still while its files are saved
idle_stop, timer_slack    cut the CPU time that idle kernels take
"""

from __future__ import annotations

from torpor.runtime.base import Runtime
from torpor.runtime.enclosed import EnclosedRuntime
from torpor.runtime.gvisor.direct import PAGES
from torpor.runtime.gvisor.instance import GvisorInstance
from torpor.toolchain import Artifact, Progress, ensure_runsc


class Gvisor(EnclosedRuntime, Runtime):
    name = "gvisor"
    checked_late = frozenset({PAGES})
    instance = GvisorInstance

    def obtain(self, progress: Progress | None) -> Artifact:
        return ensure_runsc(self.cache, progress)
