"""This host's lease: taking it, renewing it, and fencing its guests when it cannot.

The database times the lease from when a renewal arrives, and the host from before it was sent. So the host
always believes in an earlier end than the others do, whatever the wall clocks say.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import hmac
import logging
import math
from collections.abc import Collection

import sqlalchemy as sa

from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.errors import ConflictError, InvalidError, TorporError, UnavailableError
from torpor.features.egress.feature import Egress
from torpor.records import copies, hosts
from torpor.records.hosts import GONE, HostRecord, HostState, table
from torpor.records.postgres import SharedRecords

_HOLD = "lease"
_TRUSTED_SHARE = 0.8  # the rest is for freezing, and for clocks that run at different rates
_RENEWALS = 5  # in the length of one lease

log = logging.getLogger(__name__)

_HOST = sa.bindparam("me", type_=sa.String)
_OURS = table.c.name == _HOST, table.c.epoch == sa.bindparam("lease"), hosts.PRESENT
_RENEW = table.update().where(*_OURS).values(expires_at=hosts.NOW + sa.bindparam("seconds", type_=sa.Double))
_LOOK = sa.select(
    hosts.LEADER,
    sa.select(sa.func.min(table.c.expires_at) - hosts.NOW).where(hosts.PRESENT).scalar_subquery(),
    sa.exists().where(hosts.arrivals.c.host == _HOST),
    sa.exists().where(copies.table.c.host == _HOST, copies.table.c.drop_at < hosts.NOW),
)


@dataclasses.dataclass(frozen=True)
class Renewal:
    """What a renewal learns about the fleet. Its cost does not grow with the number of sandboxes."""

    leader: str | None
    next_lapse: float  # seconds until the first lease in the fleet ends
    arrivals: bool
    drops: bool
    stranded: bool  # only the leader asks
    peers: set[tuple[str, int]]  # the name and epoch of each host that was asked about and is present


class Lease:
    def __init__(self, host: Host, records: SharedRecords, seconds: float) -> None:
        self._host, self._records, self.seconds = host, records, seconds
        self.state = HostState.JOINING
        self.fenced = False
        self._trusted_until = 0.0
        self._renewed_at = -math.inf
        self._unbroken_since = math.inf
        self._timer: asyncio.TimerHandle | None = None

    @property
    def interval(self) -> float:
        return self.seconds / _RENEWALS

    @property
    def holds(self) -> bool:
        """Whether the lease is still valid.

        It reads the clock, since a suspended daemon's timer fires late.
        """
        return self._host.clock.steady() < self._trusted_until

    @property
    def may_judge(self) -> bool:
        """Whether this host may declare others lost: it has renewed without a break for a whole lease."""
        now = self._host.clock.steady()
        return now - self._unbroken_since >= self.seconds and now - self._renewed_at < self.seconds / 2

    async def take(self, own: HostRecord) -> None:
        key_check = hmac.digest(self._host.operator_key, b"torpor fleet 1", "sha256").hex()

        def join(connection: sa.Connection) -> int | None:
            connection.execute(sa.text("LOCK TABLE fleet IN EXCLUSIVE MODE"))
            if (known := connection.scalar(sa.select(hosts.fleet.c.key_check))) is None:
                connection.execute(hosts.fleet.insert(), {"id": 1, "key_check": key_check})
            elif known != key_check:
                message = (
                    "this fleet has a different operator key; set TORPOR_OPERATOR_KEY as on its other hosts"
                )
                raise InvalidError(message, code="operator_key_mismatch")
            former = hosts.get(connection, own.name, lock=True)
            if former and former.state not in GONE and former.home_id != own.home_id:
                if former.lease_left > 0:
                    raise ConflictError(
                        f"duplicate host name: {own.name!r} is in use by the host at {former.address}; set "
                        f"another TORPOR_HOST_NAME, or if it is gone, wait {former.lease_left:.0f} s",
                        code="host_name_taken",
                    )
                if not hosts.where(connection, table.c.name == own.name, hosts.lapsed(self.seconds)):
                    return None
            epoch = former.epoch + 1 if former else 1
            hosts.put(connection, dataclasses.replace(own, epoch=epoch, lease_left=self.seconds))
            return epoch

        while True:
            sent_at = self._host.clock.steady()
            if (epoch := await self._records.lease_transaction(join)) is not None:
                break
            await asyncio.sleep(self.interval)
        self._records.epoch = epoch
        self._renewed(sent_at)

    async def renew(self, free_bytes: int, peers: Collection[str]) -> Renewal | None:
        """Renew the lease. Returns None if the fleet has declared this host lost."""
        name, sent_at = self._host.name, self._host.clock.steady()
        values = {"me": name, "lease": self._records.epoch, "seconds": self.seconds, "state": self.state}
        values |= {"free_bytes": free_bytes, "guests": len(self._host.slots.living())}

        def work(connection: sa.Connection) -> Renewal | None:
            if not connection.execute(_RENEW, values).rowcount:
                self._records.refuse_if_behind(connection)  # such a database may not end this host's guests
                return None
            leader, next_lapse, arrivals, drops = connection.execute(_LOOK, {"me": name}).one()
            stranded = leader == name and connection.scalar(hosts.stranded().limit(1)) is not None
            present = hosts.present(connection, peers) if peers else set()
            return Renewal(leader, next_lapse, arrivals, drops, stranded, present)

        try:
            renewal = await self._records.lease_transaction(work)
        except UnavailableError:
            self._unbroken_since = math.inf
            raise
        if renewal is not None:
            self._renewed(sent_at)
        return renewal

    async def release(self) -> None:
        """End the lease now, so that the other hosts need not wait for it to lapse."""
        own = table.c.name == self._host.name, table.c.epoch == self._records.epoch
        with contextlib.suppress(UnavailableError):
            await self._records.lease_transaction(
                lambda connection: hosts.end(connection, HostState.STOPPED, *own)
            )

    def stop(self) -> None:
        self._trusted_until = 0
        if self._timer is not None:
            self._timer.cancel()

    def _renewed(self, sent_at: float) -> None:
        now = self._host.clock.steady()
        broken = now - self._renewed_at > self.seconds / 2
        self._unbroken_since = now if broken else min(now, self._unbroken_since)
        self.stop()
        self._renewed_at, self._trusted_until = now, sent_at + self.seconds * _TRUSTED_SHARE
        self._timer = asyncio.get_running_loop().call_later(max(0, self._trusted_until - now), self._fence)
        if self.fenced and self.holds:
            log.warning("the lease is renewed, and the guests go on")
            self._set_fenced(False)

    def _fence(self) -> None:
        if not self.fenced:
            log.warning("the lease cannot be renewed, so the guests are frozen and their connections closed")
            for egress_state in list(self._host.use(Egress).sandboxes.values()):
                egress_state.outbound.cut_all("its host has lost touch with the fleet")
            self._set_fenced(True)

    def _set_fenced(self, fenced: bool) -> None:
        self.fenced = fenced
        for _, guest in self._host.slots.living():
            self._host.tasks.spawn(self.apply(guest))

    async def apply(self, guest: Guest) -> None:
        with contextlib.suppress(TorporError):  # it has died, which the channel reports
            await (guest.hold(_HOLD) if self.fenced else guest.release(_HOLD))
