"""Watches every running guest's limits, and admits guests by the host's free memory."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from torpor.channel import Stream
from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.slots import Slot
from torpor.core.tasks import Job
from torpor.errors import LimitError
from torpor.features.limits.admission import FRESH_GUEST, MemoryAdmission, needed
from torpor.features.limits.enforcer import LimitEnforcer
from torpor.features.limits.settings import LimitSettings
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import SandboxRecord, State, Tier
from torpor.records.spec import Spec
from torpor.runtime import host_disk
from torpor.runtime.cgroups import CgroupSettings
from torpor.units import MIB, format_size

_PRESSURE_SECONDS = 2


class Limits(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        CgroupSettings.load()  # a bad value stops the daemon now, and not each create
        self.settings = LimitSettings.load()
        self.admission = MemoryAdmission(host, self.settings)
        self._tasks: dict[Guest, asyncio.Task[None]] = {}
        self._enforcers: weakref.WeakValueDictionary[str, LimitEnforcer] = weakref.WeakValueDictionary()
        host.guest_methods["out_of_memory"] = self._out_of_memory
        self._pressure: Job | None = None
        host.pool.has_room = lambda: self.admission.free() > 2 * FRESH_GUEST

    async def started(self) -> None:
        self._pressure = self.host.tasks.job(self._ease_pressure)

    async def amend(self, record: SandboxRecord, former: Spec) -> Spec:
        """Refuse a disk that is too small for a running sandbox. For any other, its start finds that out."""
        disk_mb, slot = record.spec.disk_mb, self.host.slots.get(record.id)
        guest = slot.guest if slot and record.state is State.RUNNING else None
        if disk_mb < min(former.disk_mb, record.build.disk_mb) and guest and guest.channel.connected:
            used = (await guest.call("disk")).get("used")
            if type(used) is int and disk_mb * MIB < used <= record.build.disk_mb * MIB:
                message = f"its files take {format_size(used)}; remove some, or give a larger disk_mb"
                raise LimitError(message, code="disk_full")
        return record.spec

    async def before_start(
        self, record: SandboxRecord, checkpoint: CheckpointRecord | None, count: int
    ) -> None:
        # Each fork is admitted by itself, so the first ones could evict others for a fork that then fails.
        if count > 1 and self.admission.resting():
            self.admission.require_possible(count * needed(record.spec, checkpoint))

    async def make_room(
        self,
        record: SandboxRecord,
        checkpoint: CheckpointRecord | None,
        verify: Callable[[], Awaitable[None]],
    ) -> None:
        await self.admission.admit(record, checkpoint, verify)

    async def configure(self, record: SandboxRecord, config: dict[str, Any]) -> None:
        config.update(max_processes=self.settings.max_processes, memory_mb=record.spec.memory_mb)
        config["host_disk"] = {"in_memory": host_disk.in_memory(self.host.home), "root": not os.geteuid()}

    def attached(self, slot: Slot, guest: Guest) -> None:
        self.admission.arrived(slot.id)
        self._enforce(slot, guest)

    def detached(self, slot: Slot, guest: Guest) -> None:
        if task := self._tasks.pop(guest, None):
            task.cancel()

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if (slot := self.host.slots.get(after.id)) and slot.guest:
            self._enforce(slot, slot.guest)
        if after.tier is Tier.MEMORY and self._pressure is not None:
            self._pressure.run_by(self.host.clock.now() + _PRESSURE_SECONDS)

    def _enforce(self, slot: Slot, guest: Guest) -> None:
        if slot.record.state is State.RUNNING and (guest not in self._tasks or self._tasks[guest].done()):
            enforcer = self._enforcers[slot.id] = LimitEnforcer(
                self.host, slot, guest, self.settings.max_processes
            )
            self._tasks[guest] = self.host.tasks.spawn(enforcer.run())

    async def _out_of_memory(self, record: SandboxRecord, stream: Stream) -> None:
        if enforcer := self._enforcers.get(record.id):
            enforcer.killed(stream.params)

    async def _ease_pressure(self) -> float | None:
        """Move resting sandboxes to disk if memory is short. Running guests grow even when none starts."""
        if not self.admission.resting():
            return None
        await self.admission.clear(0)
        return self.host.clock.now() + _PRESSURE_SECONDS
