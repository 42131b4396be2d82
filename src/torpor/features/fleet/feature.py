"""This host's membership of its fleet: joining, renewing its lease, the leader's chores, and leaving."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import logging
import os
import socket
from collections.abc import Callable, Coroutine
from typing import Any

import sqlalchemy as sa

import torpor
from torpor import config
from torpor.core import open_records
from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.lifecycle import resting
from torpor.core.lifecycle.launching import checkpoint_not_found
from torpor.core.settings import FleetSettings
from torpor.core.slots import Slot
from torpor.errors import InvalidError, TorporError, UnavailableError
from torpor.features.approvals.webhooks import Webhooks
from torpor.features.auth.keys import Keys
from torpor.features.fleet.cluster import FleetCluster
from torpor.features.fleet.ingress_relay import IngressRelay
from torpor.features.fleet.lease import Lease, Renewal
from torpor.features.fleet.link import Head, PeerLink
from torpor.features.fleet.migration import Migration
from torpor.features.fleet.placement import Placement
from torpor.features.fleet.replication import Replicator, own_cpu
from torpor.features.fleet.routing import Routing
from torpor.features.secrets.feature import Secrets
from torpor.features.serving import Serving, split_address
from torpor.features.storage.feature import Storage
from torpor.records import checkpoints
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.hosts import HostRecord, HostState
from torpor.records.postgres import SharedRecords
from torpor.records.sandboxes import SandboxRecord, State

_CHORES_SECONDS = 60
_DISOWN_SECONDS = 3600

log = logging.getLogger(__name__)


class Fleet(Feature):
    own: HostRecord

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        assert isinstance(host.records, SharedRecords)
        self.records, self.settings = host.records, FleetSettings.load()
        self.lease = Lease(host, self.records, self.settings.lease)
        self.link, self.replicator = PeerLink(host), Replicator(host)
        self.placement, self.migration = Placement(self), Migration(self)
        self.routing, self.ingress_relay = Routing(self), IngressRelay(self)
        self.leads = False  # whether this is the host that does the fleet's chores
        self.leaving = False
        self.rejoins = False
        self.on_given_up: Callable[[], None] = lambda: None
        self._beating: asyncio.Task[None] | None = None
        self._renewing = asyncio.Lock()
        self._chores: dict[str, asyncio.Task[None]] = {}
        self._chores_at = self._disown_at = 0.0
        host.cluster = FleetCluster(self)
        self.link.on_message("nudge", self._nudged)
        self.link.on_message(
            "secret", lambda to: host.use(Secrets).tell_own_guests(to["project"], to["name"])
        )

    async def start(self) -> None:
        host, transfers = self.host, self.host.use(Storage).transfers
        if transfers.settings.archive_url is None:
            message = (
                "a fleet needs shared storage; set TORPOR_ARCHIVE_URL to an s3:// bucket or a shared folder"
            )
            raise InvalidError(message, code="invalid_setting")
        await transfers.check()
        serving = host.use(Serving).settings
        self.own = HostRecord(
            name=host.name,
            home_id=open_records.home_id(host.home),
            epoch=0,
            state=HostState.JOINING,
            address=self.link.bind(*await self._link_address()),
            url=serving.listen and f"{serving.scheme}://{serving.listen}",
            version=torpor.__version__,
            runtimes=self._runtimes(),
            cpu=own_cpu(),
        )
        await self.lease.take(self.own)
        # Not among the host's tasks, since it must go on while those finish.
        self._beating = asyncio.create_task(self._beat())
        await self.replicator.take_stock()

    async def set_state(self, state: HostState) -> None:
        self.lease.state = state
        await self._renew()

    async def close(self) -> None:
        self.link.close()
        if self._beating is not None:
            self._beating.cancel()
        self.lease.stop()
        if self.leaving and not self.host.slots.living():  # else the next daemon may yet adopt them
            await self.lease.release()

    async def _link_address(self) -> tuple[str, int]:
        if (given := self.settings.link_address) is not None:
            try:
                return split_address(given if given.rpartition("]")[2].count(":") else f"{given.strip()}:0")
            except ValueError as error:
                raise InvalidError(
                    f"bad setting TORPOR_LINK_ADDRESS: {error}", code="invalid_setting"
                ) from None
        with contextlib.suppress(ValueError):
            listen = ipaddress.ip_address(split_address(self.host.use(Serving).settings.listen or "")[0])
            if not (listen.is_loopback or listen.is_unspecified):
                return str(listen), 0
        return await self.records.lease_transaction(_own_end), 0

    def _runtimes(self) -> list[str]:
        asked = self.settings.runtimes
        if names := asked.replace(",", " ").split() if isinstance(asked, str) else asked:
            return [self.host.runtime(name.lower()).name for name in names]
        virtualises = os.access("/dev/kvm", os.W_OK) or config.text("microvm_accel") == "tcg"
        return [name for name in self.host.runtimes if name != "microvm" or virtualises]

    async def _beat(self) -> None:
        while not self.rejoins:
            wait = self.lease.interval
            try:
                if (renewal := await self._renew()) is not None and self.lease.may_judge:
                    wait = min(wait, max(renewal.next_lapse + 0.01, wait / 10))
            except Exception as error:
                log.warning(
                    "the lease was not renewed: %s", error, exc_info=not isinstance(error, TorporError)
                )
                wait /= 4
            await asyncio.sleep(wait)

    async def _renew(self) -> Renewal | None:
        async with self._renewing:
            asked = self.link.peers
            renewal = await self.lease.renew(self.placement.free_bytes(), {name for name, _ in asked})
        if renewal is None:
            await self._given_up()
            return None
        self.link.keep_only(renewal.peers | (self.link.peers - asked))
        if self.lease.state is HostState.JOINING or self.leaving:
            return renewal
        self.leads = renewal.leader == self.host.name
        for due, work in (
            (renewal.arrivals, self.migration.take_in_all),
            (renewal.next_lapse < 0 and self.lease.may_judge, self.migration.expire_lapsed),
            (renewal.stranded, self.migration.reassign),
            (renewal.drops, self.replicator.drop_due),
            (True, self.host.use(Keys).cut_revoked),
            (self.leads and self.host.clock.steady() > self._chores_at, self._lead),
        ):
            if due:
                self._begin(work)
        return renewal

    def _begin(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if (former := self._chores.get(work.__name__)) is None or former.done():
            self._chores[work.__name__] = self.host.tasks.spawn(work())

    async def _lead(self) -> None:
        """Do the leader's chores.

        Each is safe to run twice at once, so a moment with two leaders does no harm.
        """
        now = self.host.clock.steady()
        self._chores_at = now + min(_CHORES_SECONDS, 4 * self.lease.seconds)
        self.host.use(Webhooks).look_again()
        self.host.use(Storage).look_again()
        if now > self._disown_at:
            self._disown_at = now + _DISOWN_SECONDS
            await self.replicator.disown()

    async def _given_up(self) -> None:
        log.warning("the fleet has given this host up, so it discards its guests and joins again")
        self.rejoins = not self.leaving
        self.lease.stop()
        self.records.give_up()
        await asyncio.gather(*(guest.kill() for _, guest in self.host.slots.living()), return_exceptions=True)
        self.on_given_up()
        if self.lease.state is HostState.JOINING or self.leaving:
            raise UnavailableError("the fleet has given this host up", code="daemon_stopping")

    async def _nudged(self, head: Head) -> None:
        if head["sandbox"] is None:
            await self.migration.take_in_all()
        elif (await self.migration.take_in(head["sandbox"])).migrating:
            await resting.wake(self.host, head["sandbox"], "move")

    async def before_start(
        self, record: SandboxRecord, checkpoint: CheckpointRecord | None, count: int
    ) -> None:
        await self.placement.before_start(record, checkpoint, count)

    async def fetch_checkpoint(self, checkpoint: CheckpointRecord) -> None:
        await self.replicator.fetch(checkpoint)
        self.host.use(Storage).look_again()

    async def fetch_artifact(self, project_id: str, digest: str) -> None:
        await self.replicator.fetch_artifact(project_id, digest)

    def attached(self, slot: Slot, guest: Guest) -> None:
        if self.lease.fenced:
            self.host.tasks.spawn(self.lease.apply(guest))

    def created(self, connection: sa.Connection, record: SandboxRecord) -> None:
        """Refuse a fork whose checkpoint another host has collected. A pin holds only on this host."""
        copied = record.checkpoint_id and record.source_id
        if copied and checkpoints.get(connection, record.checkpoint_id or "") is None:
            raise checkpoint_not_found(record.checkpoint_id or "")

    def row_updated(self, connection: sa.Connection, before: SandboxRecord, after: SandboxRecord) -> None:
        if after.state is State.TERMINATED:
            self.replicator.ended(connection, after.id)

    def checkpoint_added(self, connection: sa.Connection, checkpoint: CheckpointRecord) -> None:
        self.replicator.added(connection, checkpoint)

    def checkpoint_removed(self, connection: sa.Connection, checkpoint: CheckpointRecord) -> None:
        self.replicator.removed(connection, checkpoint)


def _own_end(connection: sa.Connection) -> str:
    """The address from which this host reaches the database, which the other hosts most likely reach too."""
    driver: Any = connection.connection.driver_connection
    with socket.socket(fileno=os.dup(driver.fileno())) as end:
        return "127.0.0.1" if end.family == socket.AF_UNIX else str(end.getsockname()[0])
