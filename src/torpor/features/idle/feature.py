"""Puts idle sandboxes to sleep, tracks what keeps them awake, and serves the guest's `torpor sleep`."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from torpor.channel import Stream
from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host, operation
from torpor.core.idempotency import KEPT_SECONDS, Receipt
from torpor.core.lifecycle import resting
from torpor.core.scheduler import Scheduler, due_items
from torpor.core.slots import Slot
from torpor.errors import InvalidError, TorporError, UnavailableError
from torpor.features.activity import CommandActivity
from torpor.features.approvals.guest_asks import GuestAsks
from torpor.features.egress.feature import Egress
from torpor.features.idle import guest_sleep
from torpor.features.processes import commands
from torpor.records.sandboxes import SandboxRecord, State, Tier
from torpor.records.spec import Seconds
from torpor.runtime.base import Usage

BUSY_SHARE = 0.02  # of one CPU. Idle PostgreSQL and Redis together take about half of this.
_KERNEL_SHARE = 0.1  # of one CPU. gVisor's kernel takes less than this for servers that only tick.
_BURST_SECONDS = 0.1  # an idle server's chores, such as PostgreSQL's vacuum, take less
_TRIAL_SECONDS = 2.0  # after a wake for a job, in which that must show progress
_LONGEST_JOB_SLEEP = 6 * 3600
_INBOUND_SECONDS = 2
_SHORTEST_GAP, _LONGEST_GAP = 0.25, 10.0  # between samples
_WINDOW_SECONDS = 60  # the longest time that CPU use is averaged over
_ASKING_SECONDS = 5


class _Cpu(BaseModel):
    seconds: float = Field(ge=0, allow_inf_nan=False)  # since the guest was last asked
    pid: int | None = Field(ge=0, lt=1 << 31)
    command: str = Field(max_length=200)


class _Jobs(BaseModel):
    awake: str | None = Field(default=None, max_length=200)  # a command under `torpor awake`
    quiet_seconds: float | None = Field(default=None, ge=0, allow_inf_nan=False)  # None with no job


class _Sleep(BaseModel):
    key: str = Field(max_length=64, pattern=r"^[a-z0-9]+$")
    asked_at: float = Field(allow_inf_nan=False)
    tier: Tier
    wake_after: Seconds | None


@dataclass
class _IdleTracker:
    """The recent activity of one running sandbox. Times are by `Clock.steady`."""

    slot: Slot
    guest: Guest
    active_at: float
    sampled_at: float
    due: float = 0  # its next check
    recent: dict[str, float] = field(default_factory=dict)  # when each kind of activity was last seen
    host_cpu: Usage | None = None
    samples: deque[tuple[float, float]] = field(default_factory=deque)  # when each began, and its CPU time
    unasked_seconds: float = 0  # the CPU time of the samples since the guest was last asked
    computing: str | None = None
    awake: str | None = None  # as in `_Jobs`
    trial_since: float | None = None  # when it woke for a job, unless something has happened since


class IdleSleep(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._trackers: dict[str, _IdleTracker] = {}
        self._busy: dict[str, list[str]] = {}
        self._woken_for_job: set[str] = set()  # until their guests are attached
        self._scheduler = Scheduler(
            host,
            "the idle sleep of sandbox",
            due_items(self._next_checks),
            self._check,
            places=None,
            retry_delay=lambda error, previous: _LONGEST_GAP,
        )

    async def start(self) -> None:
        self.host.guest_methods["sleep"] = self._sleep_from_inside

    async def started(self) -> None:
        self._scheduler.start()

    def touch(self, sandbox_id: str, why: str | None = None) -> None:
        """Restart the sandbox's idle time, since something has just happened."""
        if tracker := self._trackers.get(sandbox_id):
            tracker.active_at = self.host.clock.steady()
            if why is not None:
                tracker.recent[why] = tracker.active_at

    @contextlib.contextmanager
    def busy(self, sandbox_id: str, why: str) -> Iterator[None]:
        """Keep the sandbox from idle sleep during the block."""
        reasons = self._busy.setdefault(sandbox_id, [])
        reasons.append(why)
        try:
            yield
        finally:
            reasons.remove(why)
            if not reasons:
                del self._busy[sandbox_id]
            self.touch(sandbox_id)

    def awake_because(self, slot: Slot) -> list[str]:
        reasons = list(dict.fromkeys(self._busy.get(slot.id, ())))
        if commands.pending(self.host, slot.id) > self.host.use(GuestAsks).execs_waiting(slot.id):
            reasons.append("a pending exec")
        if self.host.use(CommandActivity).awaited.get(slot.id, {}).keys() - self.host.use(GuestAsks).askers(
            slot.id
        ):
            reasons.append("a pending wait")
        if tracker := self._trackers.get(slot.id):
            self._catch_up(tracker)
            since = self.host.clock.steady() - (slot.record.spec.idle_timeout or 0)
            reasons += [tracker.computing] if tracker.computing else []
            reasons += [f"torpor awake -- {tracker.awake}"] if tracker.awake is not None else []
            reasons += [why for why, at in tracker.recent.items() if at > since]
        return reasons

    def is_attended(self, sandbox_id: str) -> bool:
        """Whether somebody is at one of its terminals, or is being served through a listener."""
        now, tracker = self.host.clock.steady(), self._trackers.get(sandbox_id)
        if tracker is None or sandbox_id in self._busy or self.host.use(CommandActivity).watchers[sandbox_id]:
            return True
        return now - tracker.recent.get("inbound traffic", -math.inf) < _INBOUND_SECONDS

    def _catch_up(self, tracker: _IdleTracker) -> None:
        """Update the tracker with the times of activity that other features keep."""
        host, sandbox_id = self.host, tracker.slot.id
        to_steady = host.clock.steady() - host.clock.now()
        if typed := commands.last_input(host, sandbox_id):
            tracker.recent["terminal input"] = min(typed + to_steady, tracker.slot.used_at)
        if sent := host.use(Egress).last_traffic(sandbox_id):
            tracker.recent["outbound traffic"] = sent
        ran = min((commands.last_exec(host, sandbox_id) or 0) + to_steady, host.clock.steady())
        tracker.active_at = max(tracker.active_at, tracker.slot.used_at, ran, *tracker.recent.values())

    def attached(self, slot: Slot, guest: Guest) -> None:
        self._trackers.pop(slot.id, None)
        self._follow(slot)

    def detached(self, slot: Slot, guest: Guest) -> None:
        self._trackers.pop(slot.id, None)

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if after.state is not State.RUNNING:
            self._woken_for_job.discard(after.id)
        elif before and before.wakes_for_job and (before.wake_at or 0) <= self.host.clock.now():
            self._woken_for_job.add(after.id)
        same = before and (before.state, before.spec.idle_timeout) == (after.state, after.spec.idle_timeout)
        if not same and (slot := self.host.slots.get(after.id)):
            self._follow(slot)

    def _follow(self, slot: Slot) -> None:
        if slot.guest is None or slot.record.state is not State.RUNNING:
            self._trackers.pop(slot.id, None)
            return
        now = self.host.clock.steady()
        tracker = self._trackers.setdefault(slot.id, _IdleTracker(slot, slot.guest, now, now))
        if slot.id in self._woken_for_job:
            self._woken_for_job.discard(slot.id)
            tracker.trial_since = now
        if slot.record.spec.idle_timeout:
            tracker.due = now + _SHORTEST_GAP
            self._scheduler.changed(slot.id, self.host.clock.now() + _SHORTEST_GAP)
        else:
            tracker.due, tracker.computing, tracker.host_cpu = math.inf, None, None

    def _next_checks(self) -> Iterator[tuple[str, float]]:
        from_steady = self.host.clock.now() - self.host.clock.steady()
        return ((sandbox_id, tracker.due + from_steady) for sandbox_id, tracker in self._trackers.items())

    async def _check(self, host: Host, sandbox_id: str) -> None:
        """Sample the sandbox's CPU use, put it to sleep if it is idle, and plan the next check."""
        if (tracker := self._trackers.get(sandbox_id)) is None:
            return
        gap = _LONGEST_GAP
        planned = tracker.due = host.clock.steady() + gap  # in case this check fails
        if timeout := tracker.slot.record.spec.idle_timeout:
            if await self._sample(tracker, timeout):
                await self._sleep_if_idle(tracker, timeout)
            left = tracker.active_at + _patience(tracker, timeout) - host.clock.steady()
            gap = max(_SHORTEST_GAP, min(timeout / 8, _LONGEST_GAP, left if left > 0 else math.inf))
        if tracker.due == planned:  # otherwise a change to the sandbox has planned it
            tracker.due = host.clock.steady() + gap

    async def _sleep_if_idle(self, tracker: _IdleTracker, timeout: float) -> None:
        """Put an idle sandbox to sleep. With a job, it wakes when that has waited twice as long."""
        if tracker.awake is None and not self.is_idle(tracker):
            return
        if (jobs := await _ask_jobs(tracker)) is None:
            return
        was_awake = tracker.awake is not None
        tracker.awake = jobs.awake and _printable(jobs.awake)
        if was_awake or jobs.awake is not None or (tracker.trial_since and jobs.quiet_seconds == 0):
            tracker.active_at, tracker.trial_since = self.host.clock.steady(), None
            return
        wake_after = None if jobs.quiet_seconds is None else jobs.quiet_seconds + timeout
        await _sleep_unless_used(self.host, tracker.slot.id, tracker, wake_after)

    async def _sample(self, tracker: _IdleTracker, timeout: float) -> bool:
        """Measure CPU use. False if this is the first reading, which says nothing yet."""
        before, began = tracker.host_cpu, tracker.sampled_at
        usage, now = tracker.guest.instance.usage(), self.host.clock.steady()
        tracker.host_cpu, tracker.sampled_at = usage, now
        if before is None:
            return False
        excused = min(usage.kernel_seconds - before.kernel_seconds, _KERNEL_SHARE * (now - began))
        used, name = max(0.0, usage.cpu_seconds - before.cpu_seconds - excused), None
        if used >= BUSY_SHARE * (now - began) / 2:
            used, name = await _ask_guest(tracker, used)
        else:
            tracker.unasked_seconds += used
        tracker.samples.append((began, used))
        window = min(timeout, _WINDOW_SECONDS)
        while len(tracker.samples) > 1 and tracker.samples[1][0] <= now - window:
            tracker.samples.popleft()
        total = sum(seconds for _, seconds in tracker.samples)
        burst = used >= max(_BURST_SECONDS, BUSY_SHARE * (now - began))
        steady = total >= max(_BURST_SECONDS, BUSY_SHARE * (now - tracker.samples[0][0]))
        if burst:
            tracker.active_at = now
        if burst or (steady and used >= BUSY_SHARE * (now - began)):
            tracker.computing = f"{name or 'a computation'} uses {used / (now - began):.0%} of a CPU"
        elif not steady:
            tracker.computing = None
        return True

    def is_idle(self, tracker: _IdleTracker) -> bool:
        slot, timeout = tracker.slot, tracker.slot.record.spec.idle_timeout
        if self._trackers.get(slot.id) is not tracker or not timeout:
            return False
        # Another feature's reason may have lasted until just now. This one's own have set the time.
        if any(feature.awake_because(slot) for feature in self.host.features if feature is not self):
            tracker.active_at = self.host.clock.steady()
        if self.awake_because(slot):
            return False
        return self.host.clock.steady() - tracker.active_at >= _patience(tracker, timeout)

    async def _sleep_from_inside(self, record: SandboxRecord, stream: Stream) -> dict[str, Any]:
        try:
            asked = _Sleep.model_validate(stream.params)
        except ValidationError as error:
            first = error.errors()[0]
            raise InvalidError(f"bad value for {first['loc'][0]}: {first['msg']}") from None

        async def work(receipt: Receipt[SandboxRecord]) -> SandboxRecord:
            return await guest_sleep.sleep(self.host, record, asked.tier, asked.wake_after, receipt)

        # The command repeats its call when it wakes from disk, and by then the receipt may have expired.
        if self.host.clock.now() - asked.asked_at < KEPT_SECONDS / 2:
            await self.host.receipts.once(
                record.project_id, f"guest:{asked.key}", "sleep", SandboxRecord, work
            )
        return {}


def _patience(tracker: _IdleTracker, timeout: float) -> float:
    """For how long it must be idle. That is short after a wake for a job, unless something has happened."""
    if tracker.trial_since is not None and tracker.active_at > tracker.trial_since:
        tracker.trial_since = None
    return timeout if tracker.trial_since is None else min(timeout, _TRIAL_SECONDS)


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


async def _ask_jobs(tracker: _IdleTracker) -> _Jobs | None:
    """Ask what is unfinished, which an older guest agent cannot say. None if it is too slow to answer."""
    try:
        async with asyncio.timeout(_ASKING_SECONDS):
            return _Jobs.model_validate(await tracker.guest.channel.call("jobs"))
    except (TimeoutError, UnavailableError):
        return None
    except (TorporError, ValidationError):
        return _Jobs()


async def _ask_guest(tracker: _IdleTracker, on_host: float) -> tuple[float, str | None]:
    """Return the guest's own figure for its CPU time, and its busiest process.

    The host's figure includes the runtime's own work. The guest can only lower it, and name a process.
    """
    if tracker.guest.holds or tracker.slot.lock.locked():
        return 0, None
    try:
        async with asyncio.timeout(_ASKING_SECONDS):
            reply = _Cpu.model_validate(await tracker.guest.channel.call("cpu"))
    except (TimeoutError, TorporError, ValidationError):
        return on_host, None
    command, seconds = _printable(reply.command), max(0.0, reply.seconds - tracker.unasked_seconds)
    tracker.unasked_seconds = 0
    return min(on_host, seconds), None if reply.pid is None else f"{command} (pid {reply.pid})"


@operation
async def _sleep_unless_used(
    host: Host, sandbox_id: str, tracker: _IdleTracker, wake_after: float | None
) -> None:
    async with host.slots.locked(sandbox_id) as slot:
        if host.use(IdleSleep).is_idle(tracker) and tracker.guest.death is None:
            wake_at = None if wake_after is None else host.clock.now() + min(wake_after, _LONGEST_JOB_SLEEP)
            await resting.rest(
                host,
                slot,
                State.SLEEPING,
                wait=False,
                wake_at=wake_at,
                for_job=wake_at is not None,
                data={"why": "idle"},
            )
