"""Gives each sandbox its outbound network: a gateway, a proxy and rules."""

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
from torpor.features.egress.denials import DenialLimiter
from torpor.features.egress.uplink import EgressSettings, Uplink
from torpor.features.egress.waking import Waker
from torpor.network.flows import EgressHooks, Flow, FlowObserver
from torpor.network.gateway import Gateway
from torpor.network.outbound import Outbound
from torpor.network.rules import Policy, Target, Unlisted, parse_rules
from torpor.records.events import Filter
from torpor.records.sandboxes import RESTING, SandboxRecord, State
from torpor.records.spec import Spec

DENIED = "denied"  # in `Spec.extra`: ranges of addresses that `egress` does not open by name
_DENIALS_SHOWN = 20


@dataclass
class SandboxEgress:
    """One sandbox's outbound state. It lasts while there is a guest, or an open connection or request."""

    record: SandboxRecord
    outbound: Outbound
    gateway: Gateway | None = None
    users: int = 0
    last_traffic: float | None = None
    denials: DenialLimiter = field(default_factory=DenialLimiter)


def _policy(spec: Spec) -> Policy:
    denied = tuple(map(ip_network, spec.extra.get(DENIED, ())))
    return Policy(None if spec.egress is None else parse_rules(spec.egress), spec.unlisted, denied)


def _policy_fields(spec: Spec) -> object:
    return spec.egress, spec.unlisted, spec.extra.get(DENIED)


def _normalised(rules: Sequence[str] | None) -> list[str] | None:
    return None if rules is None else [str(rule) for rule in parse_rules(rules)]


class Egress(Feature, FlowObserver):
    uplink: Uplink

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.settings = EgressSettings.load()
        self.hooks = EgressHooks(observers=[self, Waker(host)], denied=self._denied)
        self.sandboxes: dict[str, SandboxEgress] = {}

    async def start(self) -> None:
        self.uplink = await asyncio.to_thread(Uplink, self.settings, self.host.operator_key)
        self.uplink.dialer.may_send = self.host.cluster.may_send
        self.host.guest_methods["proxy"] = self._proxy
        self.host.guest_methods["denials"] = self._denials
        self.host.guest_methods["trust"] = lambda _, stream: adapters.send_trust(self.uplink, stream)

    async def admit(self, record: SandboxRecord, origin: Spec | None) -> Spec:
        return record.spec.changed(egress=_normalised(record.spec.egress))

    async def configure(self, record: SandboxRecord, config: dict[str, Any]) -> None:
        self.uplink.configure(config)

    def attached(self, slot: Slot, guest: Guest) -> None:
        egress = self._take(slot.record)
        egress.gateway = adapters.open_gateway(self.uplink, egress.outbound, guest)

    def detached(self, slot: Slot, guest: Guest) -> None:
        if (egress := self.sandboxes.get(slot.id)) and egress.gateway:
            egress.gateway.cancel()
            egress.gateway = None
            self._leave(egress)

    async def saving_memory(self, slot: Slot, guest: Guest) -> None:
        if guest.instance.reset_before_save and (egress := self.sandboxes.get(slot.id)) and egress.gateway:
            egress.gateway.reset_at_once()

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if (egress := self.sandboxes.get(after.id)) is None:
            return
        former, egress.record = egress.record.spec, after
        if _policy_fields(former) != _policy_fields(after.spec):
            egress.outbound.policy = _policy(after.spec)
            self.host.tasks.spawn(egress.outbound.apply())
        if egress.gateway and after.state in RESTING and after.saved:
            egress.gateway.reset_connections()  # the save has ended them in the guest
        if after.state is State.TERMINATED:
            egress.outbound.cut_all()

    def moved(self, flow: Flow, count: int, outward: bool) -> None:
        if egress := self.sandboxes.get(flow.sandbox_id):
            egress.last_traffic = self.host.clock.steady()

    def last_traffic(self, sandbox_id: str) -> float | None:
        """When a byte last passed, either way, on a connection that the guest made. By `Clock.steady`."""
        egress = self.sandboxes.get(sandbox_id)
        return egress.last_traffic if egress else None

    async def set_rules(
        self,
        sandbox_id: str,
        rules: Sequence[str] | None,
        unlisted: Unlisted = "deny",
        receipt: Receipt[SandboxRecord] = no_receipt,
        amend: Callable[[Spec], Spec] = lambda spec: spec,
    ) -> SandboxRecord:
        """Replace a sandbox's rules, and cut the connections that they forbid.

        None opens the internet again.
        """
        fields = {"egress": _normalised(rules), "unlisted": unlisted}
        record = await updating.update(
            self.host, sandbox_id, fields, amend=amend, event="egress_changed", receipt=receipt
        )
        await self.refresh(sandbox_id)
        return record

    async def refresh(self, sandbox_id: str) -> None:
        """End the connections that are no longer allowed. Call it when one of `hooks.grants` has lapsed."""
        if egress := self.sandboxes.get(sandbox_id):
            await egress.outbound.apply()

    @contextlib.contextmanager
    def using(self, record: SandboxRecord) -> Iterator[Outbound]:
        """Hold the sandbox's `Outbound`, whether or not it has a guest. `record` must be current."""
        egress = self._take(record)
        try:
            yield egress.outbound
        finally:
            self._leave(egress)

    @contextlib.asynccontextmanager
    async def lend(self, guest: Guest, rules: Sequence[str] | None = None) -> AsyncIterator[None]:
        """Give the network to a guest that is no sandbox, with proxy variables but no secrets.

        The guest must have had its handshake.
        """
        policy = Policy(None if rules is None else parse_rules(rules))
        outbound = Outbound(guest.instance.id, policy, self.uplink.dialer, EgressHooks())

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
        if record.id not in self.sandboxes:
            outbound = Outbound(record.id, _policy(record.spec), self.uplink.dialer, self.hooks)
            self.sandboxes[record.id] = SandboxEgress(record, outbound)
        self.sandboxes[record.id].users += 1
        return self.sandboxes[record.id]

    def _leave(self, egress: SandboxEgress) -> None:
        egress.users -= 1
        if not egress.users:
            del self.sandboxes[egress.record.id]

    async def _denials(self, record: SandboxRecord, stream: Stream) -> dict[str, Any]:
        only = Filter(kinds=("egress_denied",))
        found = await self.host.events.page(record.project_id, record.id, 0, _DENIALS_SHOWN, only, last=True)
        return {"denials": [{"at": each.at, **each.data} for each in found]}

    def _denied(self, sandbox_id: str, target: Target, message: str) -> None:
        egress = self.sandboxes.get(sandbox_id)
        if egress and (dropped := egress.denials.admit(target, self.host.clock.steady())) is not None:
            data = {"host": target.host, "port": target.port, "reason": message}
            data |= {"left_out": dropped} if dropped else {}
            self.host.events.note(egress.record.project_id, sandbox_id, "egress_denied", data)
