"""Guests on gVisor, a Linux kernel in user space. It needs neither root nor KVM."""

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
