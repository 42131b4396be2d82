"""Finding the host that should answer a call, and reaching it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from torpor.features.fleet.link import PeerConnection, UnreachableError
from torpor.records import approvals, checkpoints, hosts, sandboxes, volumes
from torpor.records.hosts import GONE, HostRecord

if TYPE_CHECKING:
    from torpor.features.fleet.feature import Fleet

Query = Callable[[], sa.ColumnElement[Any]]  # makes an expression for a host's name

_REMEMBERED_SECONDS = 5  # a host that no longer has the sandbox passes the call on
_MAX_REMEMBERED = 4096
_RETRY_SECONDS = 0.2
_box = sandboxes.table.c


def _owner(*conditions: sa.ColumnElement[bool]) -> sa.ColumnElement[Any]:
    return sa.select(_box.host).where(*conditions, hosts.UNENDED).limit(1).scalar_subquery()


def of_sandbox(reference: str, project_id: str | None = None) -> sa.ColumnElement[Any]:
    """The host that owns this sandbox. Without the project, only an id finds it."""
    if project_id is None:
        return _owner(_box.id == reference)
    own = _box.project_id == project_id
    return sa.func.coalesce(_owner(own, _box.id == reference), _owner(own, _box.name == reference))


def of_approval(approval_id: str) -> sa.ColumnElement[Any]:
    return _owner(_box.id == approvals.table.c.sandbox_id, approvals.table.c.id == approval_id)


def of_checkpoint(reference: str, project_id: str) -> sa.ColumnElement[Any]:
    point = checkpoints.table.c
    either = (point.id == reference) | ((point.name == reference) & checkpoints.SHARED_NAME)
    found = sa.select(point.sandbox_id).where(point.project_id == project_id, either)
    return _owner(_box.id == found.order_by(point.id != reference).limit(1).scalar_subquery())


def of_volume(name: str, project_id: str) -> sa.ColumnElement[Any]:
    volume = volumes.table.c
    return (
        sa.select(volume.host).where(volume.project_id == project_id, volume.name == name).scalar_subquery()
    )


def of_volume_id(volume_id: str) -> sa.ColumnElement[Any]:
    return sa.select(volumes.table.c.host).where(volumes.table.c.id == volume_id).scalar_subquery()


class Routing:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._host = fleet, fleet.host
        self._remembered: dict[object, tuple[HostRecord, float]] = {}

    async def _find(self, query: Query, key: object) -> HostRecord | None:
        now = self._host.clock.steady()
        if (known := self._remembered.get(key)) and known[1] > now:
            return known[0]
        found = await self._host.records.read(lambda connection: hosts.get(connection, query()))
        if (
            key is not None
            and found is not None
            and found.name != self._host.name
            and found.state not in GONE
        ):
            if len(self._remembered) >= _MAX_REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = found, now + _REMEMBERED_SECONDS
        return found

    @contextlib.asynccontextmanager
    async def reach(
        self, query: Query, key: object = None, *, wait: bool = True
    ) -> AsyncIterator[PeerConnection | None]:
        """Connect to the host that the query names.

        Yields None if this host is to answer. `key` caches the query.

        For a host that does not answer, this waits until it is back or the fleet has declared it lost.
        Without `wait`, this host answers in its place.
        """
        deadline = self._host.clock.steady() + 2.5 * self._fleet.lease.seconds + 5
        async with contextlib.AsyncExitStack() as stack:
            wire, reassigned = None, False
            while (peer := await self._find(query, key)) and peer.name != self._host.name:
                if peer.state in GONE:
                    if reassigned:
                        break
                    await self._fleet.migration.reassign()
                    reassigned = True
                    continue
                try:
                    wire = await stack.enter_async_context(self._fleet.link.to(peer))
                    break
                except UnreachableError:
                    self._remembered.pop(key, None)
                    if not wait:
                        break
                    if self._host.clock.steady() > deadline:
                        raise
                    await asyncio.sleep(_RETRY_SECONDS)
            try:
                yield wire
            except OSError:
                self._remembered.pop(key, None)
                raise
