"""Gives a guest a freezer and a gatherer, from its first outbound bytes until no reply is expected."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.slots import Slot
from torpor.features.egress.feature import Egress
from torpor.features.idle.feature import IdleSleep
from torpor.features.waiting.freezer import Budget, Freezer
from torpor.features.waiting.gathering import Gatherer
from torpor.network.flows import Flow, FlowObserver
from torpor.records.sandboxes import SandboxRecord, State
from torpor.settings import Section

_ATTACHED_SECONDS = 0.25


class WaitingSettings(Section):
    freeze_waiting: bool = True


@dataclass
class _Waiter:
    freezer: Freezer
    gatherer: Gatherer
    task: asyncio.Task[None]


class Waiting(Feature, FlowObserver):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._by_default = WaitingSettings.load().freeze_waiting
        self._waiters: dict[str, _Waiter] = {}
        self._budget = Budget(host.clock)

    async def start(self) -> None:
        self.host.use(Egress).hooks.observers.insert(0, self)  # the others must see a piece when it goes

    async def delivering(self, flow: Flow) -> None:
        if waiter := self._waiters.get(flow.sandbox_id):
            await waiter.gatherer.wait()

    def moved(self, flow: Flow, count: int, outward: bool) -> None:
        if (waiter := self._waiters.get(flow.sandbox_id)) is None:
            return self._begin(flow.sandbox_id)
        waiter.freezer.stir()
        if outward:
            waiter.gatherer.sent()
        else:
            waiter.gatherer.received(count)

    def opened(self, flow: Flow) -> None:
        if waiter := self._waiters.get(flow.sandbox_id):
            waiter.freezer.stir()

    ending = opened

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if waiter := self._waiters.get(after.id):
            waiter.freezer.stir()
        if before is not None and after.state is State.RUNNING:
            # It may have woken with a request still open. Its guest is attached a moment from now.
            asyncio.get_running_loop().call_later(_ATTACHED_SECONDS, self._begin, after.id)

    def detached(self, slot: Slot, guest: Guest) -> None:
        if waiter := self._waiters.pop(slot.id, None):
            waiter.freezer.stir()
            waiter.task.cancel()

    def _waits(self, slot: Slot, guest: Guest) -> bool:
        """Whether a guest may be frozen, and expects a reply. Where the daemon cannot tell, it does."""
        chosen, egress = slot.record.spec.freeze_waiting, self.host.use(Egress).sandboxes.get(slot.id)
        if not (self._by_default if chosen is None else chosen) or egress is None:
            return False
        expects = any(flow.awaiting or not flow.parsed for flow in egress.outbound.flows)
        return expects and slot.guest is guest and slot.record.state is State.RUNNING

    def _begin(self, sandbox_id: str) -> None:
        slot, clock = self.host.slots.get(sandbox_id), self.host.clock
        if sandbox_id in self._waiters or not (slot and slot.guest and self._waits(slot, slot.guest)):
            return
        freezer = Freezer(slot.guest, clock, self._budget)
        gatherer = Gatherer(slot.guest, clock, lambda: self.host.use(IdleSleep).is_attended(sandbox_id))
        task = self.host.tasks.spawn(self._run(slot, slot.guest, freezer))
        self._waiters[sandbox_id] = _Waiter(freezer, gatherer, task)

    async def _run(self, slot: Slot, guest: Guest, freezer: Freezer) -> None:
        channel = guest.channel
        channel.on_send = freezer.stir
        try:
            await freezer.run(lambda: self._waits(slot, guest), lambda: not slot.lock.locked())
        finally:
            if channel.on_send == freezer.stir:
                channel.on_send = None
            if (waiter := self._waiters.get(slot.id)) and waiter.freezer is freezer:
                del self._waiters[slot.id]
