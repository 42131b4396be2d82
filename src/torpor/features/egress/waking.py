"""Wakes a sleeping sandbox when a server sends it something."""

from __future__ import annotations

import asyncio

from torpor.core.guest import REST_HOLD
from torpor.core.host import Host
from torpor.core.lifecycle import resting
from torpor.network.flows import Flow, FlowObserver
from torpor.records.sandboxes import State

# A server that drops an idle TLS connection sends one small record first. That is worth no wake.
_GOODBYE_BYTES, _GOODBYE_SECONDS = 128, 0.25


class Waker(FlowObserver):
    def __init__(self, host: Host) -> None:
        self._host = host
        self._waking: set[str] = set()
        self._unsure: dict[Flow, asyncio.TimerHandle] = {}

    async def delivering(self, flow: Flow) -> None:
        if flow.awaiting:
            self._wake(flow)

    def moved(self, flow: Flow, count: int, outward: bool) -> None:
        if outward or not self._asleep(flow):
            return
        if count > _GOODBYE_BYTES or flow in self._unsure:
            self._wake(flow)
        else:
            self._unsure[flow] = asyncio.get_running_loop().call_later(_GOODBYE_SECONDS, self._wake, flow)

    def ending(self, flow: Flow) -> None:
        self._forget(flow)
        if flow.awaiting:
            self._wake(flow)

    closed = ending

    def _forget(self, flow: Flow) -> None:
        if timer := self._unsure.pop(flow, None):
            timer.cancel()

    def _asleep(self, flow: Flow) -> bool:
        """Whether the flow's sandbox is asleep, or is falling asleep and already frozen."""
        slot = self._host.slots.get(flow.sandbox_id)
        if slot is None or not flow.proxied:
            return False
        falling = slot.record.state is State.RUNNING and slot.guest and REST_HOLD in slot.guest.holds
        return slot.record.state is State.SLEEPING or bool(falling)

    def _wake(self, flow: Flow) -> None:
        self._forget(flow)
        if self._asleep(flow) and flow.sandbox_id not in self._waking:
            self._waking.add(flow.sandbox_id)
            task = self._host.tasks.spawn(resting.wake(self._host, flow.sandbox_id, "reply"))
            task.add_done_callback(lambda _: self._waking.discard(flow.sandbox_id))
