"""Guests on gVisor, a Linux kernel in user space. It needs neither root nor KVM.

instance, bundle          one sandbox, and the OCI bundle that describes it
commands, direct          the two drivers: runsc's commands, and calls on its `control` socket
volumes, placeholders     files held open on volumes, across a save and a restore; `deleted` helps
stall                     holds a guest's programs still while its files are saved
idle_stop, timer_slack    cut the CPU time that idle kernels take
cpu                       the CPU features that a guest sees
self_test                 what a build must pass before new sandboxes get it
"""

from __future__ import annotations

import functools
from pathlib import Path

from torpor import durable
from torpor.runtime.base import Runtime
from torpor.runtime.enclosed import EnclosedRuntime
from torpor.runtime.gvisor import cpu, self_test
from torpor.runtime.gvisor.direct import PAGES, STATE
from torpor.runtime.gvisor.instance import GvisorInstance
from torpor.toolchain import Artifact, Effort, Progress
from torpor.toolchain.cache import silent
from torpor.toolchain.runsc import builds, choice

WAY_OUT = "run `torpor setup --upgrade` where gVisor's releases or TORPOR_RUNSC_MIRROR can be reached"

_LARGE_STATE_BYTES = 8 << 20


class Gvisor(EnclosedRuntime, Runtime):
    name = "gvisor"
    mounts_layers = True
    checked_late = frozenset({PAGES})
    instance = GvisorInstance

    def cores_to_restore(self, folder: Path) -> float:
        """A large state takes one to decode and one to collect garbage. Sharing them slows each restore."""
        is_large = (state := folder / STATE).exists() and state.stat().st_size > _LARGE_STATE_BYTES
        return 2 if is_large else super().cores_to_restore(folder)

    @functools.cached_property
    def _portable(self) -> bool:
        return cpu.wanted()

    def variant(self) -> str:
        return cpu.PORTABLE if self._portable else ""

    def flaws(self, version: str) -> str | None:
        known = builds.flaws(version)
        return known and f"it runs on {known}; {WAY_OUT}, then stop and start the sandbox"

    def obtain(self, progress: Progress | None) -> Artifact:
        return self.choose(progress or silent).artifact

    def choose(self, progress: Progress, effort: Effort = Effort.USUAL) -> choice.Choice:
        test = functools.partial(self_test.run, cache=self.cache, folder=self.folder, progress=progress)
        return choice.choose(self.cache, test, progress, effort)

    def is_same_program(self, own: Path, digest: str) -> bool:
        # An export of format 1 names the executable alone.
        alone = not (own / builds.SIDECARS).exists() and durable.digest(builds.executable(own)) == digest
        return alone or super().is_same_program(own, digest)
