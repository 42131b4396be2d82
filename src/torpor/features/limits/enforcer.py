"""Keeps one running guest to its CPU, memory and process limits.

Memory is polled even with cgroups: to the host's kernel a guest is one program, so its killer would end
all of it. The cgroup only stalls a guest that has outrun the polling.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from typing import Any

from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.slots import Slot
from torpor.errors import TorporError
from torpor.features.limits.silence import SilenceDetector
from torpor.records.sandboxes import State
from torpor.runtime.base import Usage
from torpor.units import MIB, format_size

_THROTTLED = "throttled"
_FASTEST, _BUSY, _QUIET = 0.02, 0.1, 1.0  # seconds between two polls
_BUSY_SHARE = 0.05  # of a CPU. With less, a guest takes memory slowly.
_ALERT_SECONDS = 0.5  # after a call or some work, before a guest counts as quiet
_GROWTH = 2048 * MIB  # a second: about as fast as a guest can take memory
_OVERHEAD = 768 * MIB  # the runtime's own memory, and what a guest can take between two polls
_BURST_SECONDS = 0.1  # CPU time that a guest may use at full speed after a lull
# A save takes up to so many CPUs. It gets that for so long, and this share of one in the long run.
_SAVE_CPUS, _SAVE_SECONDS, _SAVE_SHARE = 1.5, 60.0, 0.25
_LONGEST_FREEZE = 1.0
_TIMEOUT_SECONDS = 10.0
_RETURN_SECONDS = 5.0  # by when memory that was freed has begun to come back
_CEILING_STEP = 128 * MIB


def ceiling(memory_mb: int) -> int:
    """The memory at which the host's kernel stalls a guest.

    It leaves room for the page cache of its files.
    """
    return 2 * memory_mb * MIB + _OVERHEAD


class LimitEnforcer:
    def __init__(self, host: Host, slot: Slot, guest: Guest, max_processes: int) -> None:
        self._host, self._slot, self._guest, self._max_processes = host, slot, guest, max_processes
        self._throttles = False
        self._processes, self._uncounted = 0, False  # whether it may have forked since the last count
        self._credit, self._save_credit = _BURST_SECONDS, _SAVE_SECONDS
        self._counted_at = self._reported_at = self._ceiling_stays_until = 0.0
        self._beyond_since: float | None = None
        self._excess: tuple[float, int] | None = None  # past the limit: when it last shrank, and to what
        self._stalled_since: float | None = None
        self._moving: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Poll the guest and enforce its limits until the sandbox stops running."""
        cpus, steady = self._limit_cpu(), self._host.clock.steady
        before, then, wait = None, 0.0, _BUSY
        stirred_at, silence = steady(), SilenceDetector(self._guest, self._host.clock)
        while True:
            if await self._called_within(wait):
                stirred_at = steady()
            if not self._running():
                return
            if cpus != self._slot.record.spec.cpus:
                cpus = self._limit_cpu()
            silence.check()
            usage, now = self._guest.instance.usage(), steady()
            # What a held guest uses is the host's own work, such as a save.
            held = bool(self._guest.holds)
            spent = 0.0 if held or before is None else max(0, usage.cpu_seconds - before)
            busy = spent > _BUSY_SHARE * (now - then)
            spent -= self._excused(spent, then, now)
            self._credit = min(_BURST_SECONDS, self._credit + cpus * (now - then) - spent)
            before, then = None if held else usage.cpu_seconds, now
            with contextlib.suppress(TorporError):  # it has died, which its channel reports
                await self._enforce(usage, busy)
            if busy or usage.stalled or self._excess:
                stirred_at = steady()
            wait = self._interval(usage, busy, alert=steady() < stirred_at + _ALERT_SECONDS)

    def _limit_cpu(self) -> float:
        """Put the sandbox's limit on CPUs into force, and return it."""
        cpus = self._slot.record.spec.cpus
        binds = cpus < len(os.sched_getaffinity(0))
        self._throttles = not self._guest.limit_cpu(cpus if binds else None) and binds
        return cpus

    def _excused(self, spent: float, then: float, now: float) -> float:
        """The CPU time that may be a background save's. A freeze for that would interrupt system calls."""
        self._save_credit = min(_SAVE_SECONDS, self._save_credit + _SAVE_SHARE * (now - then))
        excused = (
            min(spent, _SAVE_CPUS * (now - then), self._save_credit) if self._guest.copied_at > then else 0
        )
        self._save_credit -= excused
        return excused

    def _interval(self, usage: Usage, busy: bool, *, alert: bool) -> float:
        memory_mb = self._slot.record.spec.memory_mb
        if busy and memory_mb * MIB - usage.guest_bytes < _GROWTH * _BUSY:
            return _FASTEST
        if alert:
            return _BUSY
        # It must not get to the ceiling unseen: there, cgroup v1 fails the runtime's own system calls.
        return _QUIET if ceiling(memory_mb) - usage.memory_bytes > _GROWTH * _QUIET else _QUIET / 2

    async def _called_within(self, wait: float) -> bool:
        """Wait for the next poll, and return whether the guest was called meanwhile.

        A call may start a program, so it ends a quiet guest's long wait.
        """
        sent = self._guest.channel.sent
        # In step with the other guests, to wake the daemon less. A timer may fire a little early.
        delay = wait - (self._host.clock.steady() + 0.002) % wait + 0.002
        if wait > _BUSY:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await sent.wait()
            delay = _BUSY if sent.is_set() else 0
        await asyncio.sleep(delay)
        called = sent.is_set()
        sent.clear()
        return called

    def _running(self) -> bool:
        slot = self._slot
        return slot.guest is self._guest and self._guest.death is None and slot.record.state is State.RUNNING

    async def _enforce(self, usage: Usage, busy: bool) -> None:
        now = self._host.clock.steady()
        self._stalled_since = (self._stalled_since or now) if usage.stalled else None
        if usage.stalled:  # the guest agent is stalled too, and a freeze would wait for it
            self._unstall()
        if self._guest.holds:
            return
        if self._over(usage) or self._stuck():
            await self._relieve(usage)
        else:
            self._beyond_since = self._excess = None
            if now > self._ceiling_stays_until:
                self._move_ceiling(ceiling(self._slot.record.spec.memory_mb))
        self._uncounted |= busy or usage.processes != self._processes
        self._processes = usage.processes
        if self._uncounted and usage.processes > self._max_processes and now > self._counted_at + _BUSY:
            self._uncounted = False
            if victim := await self._ask("limits.cap_processes"):
                self._note("process_limit", victim, "processes", max_processes=self._max_processes)
            self._counted_at = self._host.clock.steady()
        if self._throttles and self._credit < 0 and self._running():
            await self._host.tasks.shielded(self._freeze(-self._credit / self._slot.record.spec.cpus))

    async def _freeze(self, seconds: float) -> None:
        try:
            await self._guest.hold(_THROTTLED)
            await asyncio.sleep(min(seconds, _LONGEST_FREEZE))
        finally:
            await self._guest.release(_THROTTLED)

    def _unstall(self) -> None:
        """Raise a stalled guest's ceiling by a step, or at the top put it back.

        Files that are not yet written out can stall a guest as well, and lowering the ceiling drops those.
        """
        usual = ceiling(self._slot.record.spec.memory_mb)
        higher = max(self._guest.ceiling or 0, usual) + _CEILING_STEP
        self._ceiling_stays_until = self._host.clock.steady() + 1
        self._move_ceiling(higher if higher <= 2 * usual else usual)

    def _move_ceiling(self, size: int) -> None:
        """Set the ceiling in the background, since the kernel may take seconds to drop caches."""

        async def move() -> None:
            if not await self._guest.limit_memory(size):
                self._ceiling_stays_until = self._host.clock.steady() + _TIMEOUT_SECONDS

        if size != self._guest.ceiling and (self._moving is None or self._moving.done()):
            self._moving = self._host.tasks.spawn(move())

    def _stuck(self) -> bool:
        return (
            self._stalled_since is not None
            and self._host.clock.steady() > self._stalled_since + _TIMEOUT_SECONDS
        )

    def _over(self, usage: Usage) -> bool:
        memory_mb = self._slot.record.spec.memory_mb
        return usage.guest_bytes > memory_mb * MIB or usage.memory_bytes > ceiling(memory_mb)

    async def _relieve(self, usage: Usage) -> None:
        now, memory_mb = self._host.clock.steady(), self._slot.record.spec.memory_mb
        beyond = self._stuck() or usage.memory_bytes > ceiling(memory_mb)
        self._beyond_since = (self._beyond_since or now) if beyond else None
        if self._beyond_since and now > self._beyond_since + 3 * _TIMEOUT_SECONDS:
            why = (
                f"it holds {format_size(usage.memory_bytes)} with memory_mb={memory_mb}, and no kill frees it"
            )
            return self._guest.declare_dead(f"out of memory: {why}")
        # A process that has ended gives its memory back bit by bit, and no other must die for that. So the
        # guest agent checks that living ones hold it, unless it stays or grows: then files in memory do.
        if self._excess is None or usage.memory_bytes < self._excess[1] - MIB:
            self._excess = now, usage.memory_bytes
        since, lowest = self._excess
        sure = now > since + _RETURN_SECONDS or usage.memory_bytes > lowest + memory_mb * MIB
        if victim := await self._ask("limits.kill_largest", {"unless_under": 0 if sure else memory_mb * MIB}):
            self._note("out_of_memory", victim, "bytes", memory_mb=memory_mb)
        if victim or sure:
            self._excess = None

    async def _ask(self, method: str, params: dict[str, Any] | None = None) -> dict[str, Any]:
        """Call the guest agent, and return {} if it fails.

        A guest that grows and does not answer is declared dead.
        """
        call = asyncio.ensure_future(self._guest.channel.call(method, params))
        try:
            for _ in range(round(_TIMEOUT_SECONDS / _BUSY)):
                if (await asyncio.wait([call], timeout=_BUSY))[0]:
                    return call.result() or {}
                usage, most = self._guest.instance.usage(), ceiling(self._slot.record.spec.memory_mb)
                if usage.stalled:
                    self._unstall()
                elif usage.memory_bytes > 2 * most:
                    why = f"it reached {format_size(usage.memory_bytes)} and its agent was silent"
                    self._guest.declare_dead(f"out of memory: {why}")
                    break
        except TorporError:
            pass
        finally:
            call.cancel()
        return {}

    def killed(self, victim: dict[str, Any]) -> None:
        """Report a process that the guest's own kernel killed for its memory, at most once a second."""
        if (now := self._host.clock.steady()) > self._reported_at + 1:
            self._reported_at = now
            self._note("out_of_memory", victim, "bytes", memory_mb=self._slot.record.spec.memory_mb)

    def _note(self, kind: str, victim: dict[str, Any], measure: str, **limit: int) -> None:
        numbers = {key: victim.get(key) for key in ("pid", measure)}
        data = {key: value for key, value in numbers.items() if type(value) is int and 0 <= value < 1 << 62}
        command = "".join(char for char in str(victim.get("command"))[:64] if char.isprintable())
        self._host.events.note(
            self._slot.record.project_id, self._slot.id, kind, data | limit | {"command": command}
        )
