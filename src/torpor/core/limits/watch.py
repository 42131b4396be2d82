"""Keeps one running guest to its CPU, memory and process limits.

Memory is polled even with cgroups: to the host's kernel a guest is one program, so its killer would end
all of it. The cgroup only stalls a guest that has outrun the polling.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
from typing import Any

from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.slots import Slot
from torpor.errors import TorporError
from torpor.records.sandboxes import State
from torpor.runtime.base import Usage
from torpor.units import MIB, format_size

_THROTTLED = "throttled"
_FASTEST, _BUSY, _SLOWEST = 0.02, 0.1, 0.5  # seconds between two looks
_GROWTH = 2048 * MIB  # a second: about as fast as a guest can take memory
_OVERHEAD = 384 * MIB  # the runtime's own memory
_BURST_SECONDS = 0.1  # CPU time that a guest may use at full speed after a lull
_LONGEST_FREEZE = 1.0
_PATIENCE = 10.0


def ceiling(memory_mb: int) -> int:
    """Where the host's kernel stalls a guest. It leaves room for the page cache that a save fills."""
    return 2 * memory_mb * MIB + _OVERHEAD


class Watch:
    def __init__(self, host: Host, slot: Slot, guest: Guest, max_processes: int) -> None:
        self._host, self._slot, self._guest, self._max_processes = host, slot, guest, max_processes
        self._ceiling = 0  # the one that the host's kernel was last given
        self._kernel_stalls = self._throttles = False
        self._credit = _BURST_SECONDS
        self._counted_at = self._hopeless_until = 0.0
        self._beyond_since: float | None = None

    async def run(self) -> None:
        """Ends when the sandbox does not run any more."""
        cpus = self._slot.record.spec.cpus
        self._throttles = cpus < len(os.sched_getaffinity(0)) and not self._guest.limit_cpu(cpus)
        await self._set_ceiling(ceiling(self._slot.record.spec.memory_mb))
        steady, before, then, wait = self._host.clock.steady, None, 0.0, _BUSY
        while True:
            await asyncio.sleep(
                wait - steady() % wait
            )  # in step with the other guests, to wake the daemon less
            if not self._running():
                return
            usage, now = self._guest.instance.usage(), steady()
            # What a held guest uses is the host's own work, such as a save.
            held = bool(self._guest.holds)
            spent = 0 if held or before is None else max(0, usage.cpu_seconds - before)
            busy = spent > 0.02 * (now - then)
            self._credit = min(_BURST_SECONDS, self._credit + cpus * (now - then) - spent)
            before, then = None if held else usage.cpu_seconds, now
            with contextlib.suppress(TorporError):  # it has died, which its channel reports
                await self._enforce(usage, busy)
            wait = self._interval(usage, busy)

    def _running(self) -> bool:
        slot = self._slot
        return slot.guest is self._guest and self._guest.death is None and slot.record.state is State.RUNNING

    def _interval(self, usage: Usage, busy: bool) -> float:
        left = (self._slot.record.spec.memory_mb * MIB - usage.guest_bytes) / _GROWTH
        longest = _BUSY if busy else _SLOWEST
        shortest = _FASTEST if busy else _BUSY
        return min(longest, max(shortest, math.ceil(left / _BUSY) * _BUSY if left > _BUSY else 0))

    async def _enforce(self, usage: Usage, busy: bool) -> None:
        most = ceiling(self._slot.record.spec.memory_mb)
        if usage.stalled:  # the agent, or a save, is stalled too
            await self._set_ceiling(min(max(self._ceiling, most) + 128 * MIB, 2 * most))
        if self._guest.holds:
            return
        if usage.stalled or self._over(usage):
            await self._relieve(usage)
        else:
            self._beyond_since = None
            await self._set_ceiling(most)
        now = self._host.clock.steady()
        if busy and usage.processes > self._max_processes and now > self._counted_at + _BUSY:
            if victim := await self._ask("limits.cap_processes"):
                self._note("process_limit", victim, "processes", max_processes=self._max_processes)
            self._counted_at = self._host.clock.steady()
        if self._throttles and self._credit < 0 and self._running():
            await self._host.tasks.whole(self._freeze(-self._credit / self._slot.record.spec.cpus))

    async def _freeze(self, seconds: float) -> None:
        await self._guest.hold(_THROTTLED)
        try:
            await asyncio.sleep(min(seconds, _LONGEST_FREEZE))
        finally:
            await self._guest.release(_THROTTLED)

    async def _set_ceiling(self, size: int) -> None:
        if size != self._ceiling and (self._kernel_stalls or not self._ceiling):
            if await asyncio.to_thread(self._guest.instance.limit_memory, size):
                self._kernel_stalls, self._ceiling = True, size
            self._ceiling = self._ceiling or size

    def _over(self, usage: Usage) -> bool:
        memory_mb = self._slot.record.spec.memory_mb
        return usage.guest_bytes > memory_mb * MIB or usage.memory_bytes > ceiling(memory_mb)

    async def _relieve(self, usage: Usage) -> None:
        now, memory_mb = self._host.clock.steady(), self._slot.record.spec.memory_mb
        beyond = usage.stalled or usage.memory_bytes > ceiling(memory_mb)
        self._beyond_since = (self._beyond_since or now) if beyond else None
        if self._beyond_since and now > self._beyond_since + 3 * _PATIENCE:
            why = (
                f"it holds {format_size(usage.memory_bytes)} with memory_mb={memory_mb}, and no kill frees it"
            )
            return self._guest.declare_dead(f"out of memory: {why}")
        if now < self._hopeless_until and not beyond:
            return
        if victim := await self._ask("limits.kill_largest"):
            self._note("out_of_memory", victim, "bytes", memory_mb=memory_mb)
        if not victim or not await self._freed(usage):
            # Files in memory hold it. Leave time for a command that removes them.
            self._hopeless_until = self._host.clock.steady() + 2

    async def _freed(self, before: Usage) -> bool:
        """A killed process gives its memory back bit by bit, and no other must die for it meanwhile."""
        last, still = before.memory_bytes, 0
        for _ in range(round(_PATIENCE / _FASTEST)):
            await asyncio.sleep(_FASTEST)
            usage = self._guest.instance.usage()
            if not self._over(usage):
                return True
            still, last = 0 if usage.memory_bytes < last else still + 1, usage.memory_bytes
            if still > 25:
                break
        return last != before.memory_bytes

    async def _ask(self, method: str) -> dict[str, Any]:
        """A guest that goes on growing instead of answering is not waited for."""
        call = asyncio.ensure_future(self._guest.channel.call(method))
        try:
            for _ in range(round(_PATIENCE / _BUSY)):
                if (await asyncio.wait([call], timeout=_BUSY))[0]:
                    return call.result() or {}
                usage, most = self._guest.instance.usage(), ceiling(self._slot.record.spec.memory_mb)
                if usage.stalled:
                    await self._set_ceiling(min(self._ceiling + 128 * MIB, 2 * most))
                elif usage.memory_bytes > 2 * most:
                    why = f"it reached {format_size(usage.memory_bytes)} and its agent was silent"
                    self._guest.declare_dead(f"out of memory: {why}")
                    break
        except TorporError:
            pass
        finally:
            call.cancel()
        return {}

    def _note(self, kind: str, victim: dict[str, Any], measure: str, **limit: int) -> None:
        numbers = {key: victim.get(key) for key in ("pid", measure)}
        data = {key: value for key, value in numbers.items() if type(value) is int and 0 <= value < 1 << 62}
        command = "".join(char for char in str(victim.get("command"))[:64] if char.isprintable())
        self._host.events.note(
            self._slot.record.project_id, self._slot.id, kind, data | limit | {"command": command}
        )
