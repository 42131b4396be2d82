"""Each sandbox's way out: its gateway, its proxy and its rules."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from ipaddress import ip_network
from typing import Any

from torpor.channel import Stream
from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.lifecycle import updating
from torpor.core.slots import Slot
from torpor.errors import NotFoundError
from torpor.features.egress import adapters
from torpor.features.egress.denials import Denials
from torpor.features.egress.uplink import EgressSettings, Uplink
from torpor.features.egress.waking import Waker
from torpor.network.flows import Flow, Hooks, Observer
from torpor.network.gateway import Gateway
from torpor.network.outbound import Outbound
from torpor.network.rules import Policy, Target, Unlisted, parse_rules
from torpor.records.events import Filter
from torpor.records.sandboxes import RESTING, SandboxRecord, State
from torpor.records.spec import Spec

DENIED = "denied"  # in `Spec.extra`: ranges of addresses that `egress` does not open by name
_DENIALS_TOLD = 20


@dataclass
class SandboxEgress:
    """Exists while the sandbox has a guest, or a connection or request that has outlived its guest."""

    record: SandboxRecord
    outbound: Outbound
    gateway: Gateway | None = None
    users: int = 0
    last_traffic: float | None = None
    denials: Denials = field(default_factory=Denials)


def _policy(spec: Spec) -> Policy:
    denied = tuple(map(ip_network, spec.extra.get(DENIED, ())))
    return Policy(None if spec.egress is None else parse_rules(spec.egress), spec.unlisted, denied)


def _terms(spec: Spec) -> object:
    return spec.egress, spec.unlisted, spec.extra.get(DENIED)


def _spelt(rules: Sequence[str] | None) -> list[str] | None:
    return None if rules is None else [str(rule) for rule in parse_rules(rules)]


class Egress(Feature, Observer):
    uplink: Uplink

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.settings = EgressSettings.load()
        self.hooks = Hooks(observers=[self, Waker(host)], denied=self._denied)
        self.egress_states: dict[str, SandboxEgress] = {}

    async def start(self) -> None:
        self.uplink = await asyncio.to_thread(Uplink, self.settings, self.host.operator_key)
        if self.host.fleet is not None:
            self.host.fleet.guard(self.uplink.dialer)
        self.host.guest_methods["proxy"] = self._proxy
        self.host.guest_methods["denials"] = self._denials
        self.host.guest_methods["trust"] = lambda _, stream: adapters.send_trust(self.uplink, stream)

    async def admit(self, record: SandboxRecord, origin: Spec | None) -> Spec:
        return record.spec.changed(egress=_spelt(record.spec.egress))

    async def configure(self, record: SandboxRecord, config: dict[str, Any]) -> None:
        self.uplink.configure(config)

    def attached(self, slot: Slot, guest: Guest) -> None:
        egress_state = self._take(slot.record)
        egress_state.gateway = adapters.open_gateway(self.uplink, egress_state.outbound, guest)

    def detached(self, slot: Slot, guest: Guest) -> None:
        if (egress_state := self.egress_states.get(slot.id)) and egress_state.gateway:
            egress_state.gateway.cancel()
            egress_state.gateway = None
            self._leave(egress_state)

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if (egress_state := self.egress_states.get(after.id)) is None:
            return
        former, egress_state.record = egress_state.record.spec, after
        if _terms(former) != _terms(after.spec):
            egress_state.outbound.policy = _policy(after.spec)
            self.host.tasks.spawn(egress_state.outbound.apply())
        if egress_state.gateway and after.state in RESTING and after.saved:
            egress_state.gateway.reset_connections()  # the save has ended them in the guest
        if after.state is State.TERMINATED:
            egress_state.outbound.cut_all()

    def moved(self, flow: Flow, count: int, outward: bool) -> None:
        if egress_state := self.egress_states.get(flow.sandbox_id):
            egress_state.last_traffic = self.host.clock.steady()

    def last_traffic(self, sandbox_id: str) -> float | None:
        """When a byte last passed, either way, on a connection that the guest made. By `Clock.steady`."""
        egress_state = self.egress_states.get(sandbox_id)
        return egress_state.last_traffic if egress_state else None

    async def set_rules(
        self,
        sandbox_id: str,
        rules: Sequence[str] | None,
        unlisted: Unlisted = "deny",
        receipt: Receipt[SandboxRecord] = no_receipt,
        amend: Callable[[Spec], Spec] = lambda spec: spec,
    ) -> SandboxRecord:
        """None opens the internet again. Connections that are now forbidden have been cut on return."""
        fields = {"egress": _spelt(rules), "unlisted": unlisted}
        record = await updating.update(
            self.host, sandbox_id, fields, amend=amend, event="egress_changed", receipt=receipt
        )
        await self.refresh(sandbox_id)
        return record

    async def refresh(self, sandbox_id: str) -> None:
        """End the connections that are no longer allowed. Call it when one of `hooks.grants` has lapsed."""
        if egress_state := self.egress_states.get(sandbox_id):
            await egress_state.outbound.apply()

    @contextlib.contextmanager
    def using(self, record: SandboxRecord) -> Iterator[Outbound]:
        """The sandbox's way out, whether or not it has a guest. `record` must be current."""
        egress_state = self._take(record)
        try:
            yield egress_state.outbound
        finally:
            self._leave(egress_state)

    @contextlib.asynccontextmanager
    async def lend(self, guest: Guest, rules: Sequence[str] | None = None) -> AsyncIterator[None]:
        """Give a greeted guest that is no sandbox the network, with its variables and without secrets."""
        policy = Policy(None if rules is None else parse_rules(rules))
        outbound = Outbound(guest.instance.id, policy, self.uplink.dialer, Hooks())

        async def serve(stream: Stream) -> None:
            if stream.method == "proxy":
                return await adapters.serve_stream(self.uplink, outbound, stream)
            if stream.method == "trust":
                return await adapters.send_trust(self.uplink, stream)
            raise NotFoundError("this guest belongs to no sandbox", code="no_sandbox")

        config = dict(guest.config)
        self.uplink.configure(config)
        gateway = adapters.open_gateway(self.uplink, outbound, guest)
        guest.admit(serve)
        try:
            await guest.tell(config)
            yield
        finally:
            guest.admit(None)
            outbound.cut_all()
            await gateway.close()

    async def _proxy(self, record: SandboxRecord, stream: Stream) -> None:
        with self.using(record) as outbound, self.host.slots.pinned(record.id) as slot:
            await adapters.serve_stream(self.uplink, outbound, stream)
            stream.end()
            # The channel of a sandbox on disk, with the reply in it, is kept only while a stream is open.
            while slot.lock.locked() or slot.record.state in RESTING:
                async with slot.lock:
                    change, rests = slot.next_change(), slot.record.state in RESTING
                if not rests:
                    break
                await change.wait()

    def _take(self, record: SandboxRecord) -> SandboxEgress:
        if record.id not in self.egress_states:
            outbound = Outbound(record.id, _policy(record.spec), self.uplink.dialer, self.hooks)
            self.egress_states[record.id] = SandboxEgress(record, outbound)
        self.egress_states[record.id].users += 1
        return self.egress_states[record.id]

    def _leave(self, egress_state: SandboxEgress) -> None:
        egress_state.users -= 1
        if not egress_state.users:
            del self.egress_states[egress_state.record.id]

    async def _denials(self, record: SandboxRecord, stream: Stream) -> dict[str, Any]:
        only = Filter(kinds=("egress_denied",))
        found = await self.host.events.page(record.project_id, record.id, 0, _DENIALS_TOLD, only, last=True)
        return {"denials": [{"at": each.at, **each.data} for each in found]}

    def _denied(self, sandbox_id: str, target: Target, message: str) -> None:
        egress_state = self.egress_states.get(sandbox_id)
        if (
            egress_state
            and (dropped := egress_state.denials.admit(target, self.host.clock.steady())) is not None
        ):
            data = {"host": target.host, "port": target.port, "reason": message}
            data |= {"left_out": dropped} if dropped else {}
            self.host.events.note(egress_state.record.project_id, sandbox_id, "egress_denied", data)
