"""Freezes a guest that does nothing but wait for a reply through the proxy.

This is no change of state: the record does not change. The meter leaves frozen time out by itself.
"""

from __future__ import annotations

import asyncio
import contextlib

from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.slots import Slot
from torpor.errors import TorporError
from torpor.features.egress.feature import Egress
from torpor.network.flows import Flow, FlowObserver
from torpor.network.outbound import Outbound
from torpor.records.sandboxes import SandboxRecord, State

_WAITING_HOLD = "waiting"
_CALM_SECONDS = 0.25  # with no traffic and hardly any CPU, before the first freeze
_CALM_CPU = 0.1  # of one core. It is counted in ticks of 10 ms, so the guest agent's answer is final.
_FROZEN_SECONDS = 0.235  # with the freeze and the thaw themselves, a round takes 250 ms
_LONGEST_BACKOFF = 1.0
_ASKINGS = 4  # before a guest counts as computing. Each takes about 15 ms.


class _Freezer:
    """Freezes and thaws one guest, from a request through the proxy until no reply is awaited."""

    def __init__(self, host: Host, slot: Slot, guest: Guest, outbound: Outbound) -> None:
        self._host, self._slot, self._guest, self._outbound = host, slot, guest, outbound
        self._stirred = asyncio.Event()
        self.freezing = False

    def stir(self) -> None:
        self._stirred.set()

    async def run(self) -> None:
        channel = self._guest.channel
        channel.on_send = self.stir  # whatever is sent to the guest, it must be running to receive
        try:
            await asyncio.sleep(0.02)  # most replies are here by now, and then nothing need be measured
            pause = 0.0
            while self._awaits_reply():
                if await self._is_calm() and await self._freeze_while_idle():
                    pause = 0.0
                elif not self._stirred.is_set():  # it computes, and looking at it costs both sides
                    await asyncio.sleep(pause := min(pause + 0.1, _LONGEST_BACKOFF))
        finally:
            if channel.on_send == self.stir:
                channel.on_send = None

    def _awaits_reply(self) -> bool:
        waits = any(flow.proxied and flow.awaiting for flow in self._outbound.flows)
        return waits and self._slot.guest is self._guest and self._slot.record.state is State.RUNNING

    def _may_freeze(self) -> bool:
        return self._awaits_reply() and not self._stirred.is_set() and not self._slot.lock.locked()

    async def _is_calm(self) -> bool:
        self._stirred.clear()
        await asyncio.sleep(_CALM_SECONDS / 2)
        if self._stirred.is_set():
            return False
        before = self._guest.reading().cpu_seconds
        await asyncio.sleep(_CALM_SECONDS / 2)
        return (
            self._may_freeze() and self._guest.reading().cpu_seconds - before <= _CALM_CPU * _CALM_SECONDS / 2
        )

    async def _freeze_while_idle(self) -> bool:
        """Freeze the guest in rounds for as long as it is idle. Returns whether it froze at all."""
        try:
            while await self._is_idle() and self._may_freeze():
                self.freezing = True
                # Cancelling a freeze or a thaw halfway would leave nobody knowing which state holds.
                await self._host.tasks.shielded(self._one_round())
            return self.freezing
        finally:
            self.freezing = False

    async def _one_round(self) -> None:
        with contextlib.suppress(TorporError):  # it has died, which the channel reports
            try:
                await self._guest.hold(_WAITING_HOLD)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stirred.wait(), _FROZEN_SECONDS)
            finally:
                await self._guest.release(_WAITING_HOLD)

    async def _is_idle(self) -> bool:
        """Lets overdue timers run, and tells whether every thread has gone back to waiting."""
        with contextlib.suppress(TorporError):
            for _ in range(_ASKINGS):
                if not self._may_freeze():
                    break
                with self._guest.channel.open("idle") as stream:
                    self._stirred.clear()  # that was our own frame
                    if (await stream.result()).get("idle") is True:
                        return True
        return False


class WaitingGuestFreezer(Feature, FlowObserver):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._freezers: dict[str, tuple[_Freezer, asyncio.Task[None]]] = {}

    async def start(self) -> None:
        if self.host.use(Egress).settings.freeze_waiting:
            self.host.use(Egress).hooks.observers.append(self)

    def waits(self, sandbox_id: str) -> bool:
        """Whether the guest is being kept frozen. The CPU that it uses meanwhile is that of the thaws."""
        return sandbox_id in self._freezers and self._freezers[sandbox_id][0].freezing

    def moved(self, flow: Flow, count: int, outward: bool) -> None:
        if flow.sandbox_id in self._freezers:
            self._freezers[flow.sandbox_id][0].stir()
        elif flow.proxied:
            self._begin(flow.sandbox_id)

    def opened(self, flow: Flow) -> None:
        if flow.sandbox_id in self._freezers:
            self._freezers[flow.sandbox_id][0].stir()

    ending = opened

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if after.id in self._freezers:
            self._freezers[after.id][0].stir()
        elif after.state is State.RUNNING and self.host.use(Egress).settings.freeze_waiting:
            # It may have woken with a request still open. Its guest is attached a moment from now.
            asyncio.get_running_loop().call_later(_CALM_SECONDS, self._begin_if_waiting, after.id)

    def detached(self, slot: Slot, guest: Guest) -> None:
        if slot.id in self._freezers:
            freezer, task = self._freezers.pop(slot.id)
            freezer.stir()
            task.cancel()

    def _begin_if_waiting(self, sandbox_id: str) -> None:
        egress = self.host.use(Egress).sandboxes.get(sandbox_id)
        if (
            egress
            and sandbox_id not in self._freezers
            and any(flow.awaiting for flow in egress.outbound.flows)
        ):
            self._begin(sandbox_id)

    def _begin(self, sandbox_id: str) -> None:
        slot, egress = self.host.slots.get(sandbox_id), self.host.use(Egress).sandboxes.get(sandbox_id)
        if slot is None or slot.guest is None or egress is None or slot.record.state is not State.RUNNING:
            return
        freezer = _Freezer(self.host, slot, slot.guest, egress.outbound)
        self._freezers[sandbox_id] = freezer, self.host.tasks.spawn(self._run(sandbox_id, freezer))

    async def _run(self, sandbox_id: str, freezer: _Freezer) -> None:
        try:
            await freezer.run()
        finally:
            if sandbox_id in self._freezers and self._freezers[sandbox_id][0] is freezer:
                del self._freezers[sandbox_id]
