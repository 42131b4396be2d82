"""Metrics for Prometheus, for the key's project.

In a fleet each figure comes from one host, so that a sum over the hosts is the project's.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from fastapi import Response

from torpor.core.event_limits import DROPPED
from torpor.core.host import Host
from torpor.core.principal import DEFAULT_PROJECT, Role
from torpor.features.listeners.feature import Listeners
from torpor.features.usage import reports
from torpor.records import events, hosts, listeners, sandboxes
from torpor.records.sandboxes import State, Tier
from torpor.routes.access import Read
from torpor.routes.common import make_router

if TYPE_CHECKING:
    from prometheus_client import Metric

router = make_router("metrics")
router.prefix = ""  # where Prometheus looks unless it is told otherwise

_COUNTERS = {
    "active_seconds": "Time that sandboxes have run, less the time frozen.",
    "resting_seconds": "Time that sandboxes have spent sleeping or paused.",
    "frozen_seconds": "Time that running sandboxes have spent frozen.",
    "cpu_seconds": "CPU time that sandboxes have used.",
    "cost": "What sandboxes have cost at the configured prices.",
    "saved": "What the resting time would have cost awake.",
}
# The host that reports project-wide figures. Unlike the fleet's leader it may be draining, so there is one
# for as long as any host answers.
_REPORTING = hosts.PRESENT & (hosts.table.c.expires_at > hosts.NOW)
_LEADER = sa.select(sa.func.min(hosts.table.c.name)).where(_REPORTING)


class _Collected:
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = list(families)

    def collect(self) -> list[Metric]:
        return self._families


def _count(
    connection: sa.Connection, project_id: str, among: sa.ColumnElement[bool], *columns: sa.Column[Any]
) -> dict[tuple[Any, ...], int]:
    query = sa.select(*columns, sa.func.count()).where(columns[0].table.c.project_id == project_id, among)
    return {tuple(row[:-1]): row[-1] for row in connection.execute(query.group_by(*columns))}


def _of_sandboxes(connection: sa.Connection, host: Host, project_id: str, leads: bool) -> Iterator[Metric]:
    """Metrics of this host's sandboxes. The leader also counts those whose host is gone."""
    from prometheus_client.core import GaugeMetricFamily

    own, columns = host.cluster.owns(), sandboxes.table.c
    if host.cluster.shared and leads:
        own |= ~sa.exists().where(hosts.table.c.name == columns.host, _REPORTING)
    counts = _count(connection, project_id, own, columns.state, columns.tier)
    by_state = GaugeMetricFamily("torpor_sandboxes", "Sandboxes in each state.", labels=["state"])
    for state in State:
        by_state.add_metric([state], sum(count for key, count in counts.items() if key[0] == state))
    by_tier = GaugeMetricFamily(
        "torpor_resting_sandboxes", "Resting sandboxes in each tier.", labels=["tier"]
    )
    for tier in Tier:
        by_tier.add_metric([tier], sum(counts.get((state, tier), 0) for state in sandboxes.RESTING))
    yield from (by_state, by_tier)
    theirs = listeners.table.c.sandbox_id.in_(sa.select(columns.id).where(own))
    opened = sum(_count(connection, project_id, theirs, listeners.table.c.tcp).values())
    yield GaugeMetricFamily("torpor_listeners", "Open listeners.", opened)


def _of_project(connection: sa.Connection, project_id: str, used: reports.Usage) -> Iterator[Metric]:
    """Project-wide metrics. One host reports them, since a counter would fall when a sandbox migrates."""
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    by_kind = CounterMetricFamily("torpor_events", "Events of each kind.", labels=["kind"])
    columns = events.table.c
    counts = _count(connection, project_id, sa.true(), columns.kind)
    written = Counter({kind: count for (kind,), count in counts.items()})
    for dropped in connection.scalars(
        sa.select(columns.data).where(columns.project_id == project_id, columns.kind == DROPPED)
    ):
        written.update(dropped)  # a counter never falls
    for kind, count in written.items():
        by_kind.add_metric([kind], count)
    yield by_kind
    yield GaugeMetricFamily("torpor_stored_bytes", "Bytes in checkpoints.", used.stored_bytes)
    for name, meaning in _COUNTERS.items():
        yield CounterMetricFamily(f"torpor_{name}", meaning, getattr(used, name))


def _of_daemon(host: Host) -> Iterator[Metric]:
    from prometheus_client import PROCESS_COLLECTOR
    from prometheus_client.core import GaugeMetricFamily

    yield GaugeMetricFamily(
        "torpor_guests", "Guests that hold memory on this host.", len(host.slots.living())
    )
    visits = host.use(Listeners).ports.open_visits()
    yield GaugeMetricFamily("torpor_inbound_connections", "Inbound requests and connections open.", visits)
    yield from PROCESS_COLLECTOR.collect()


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(call: Read) -> Response:
    """Get the project's metrics for Prometheus. An admin of the default project also gets the daemon's."""
    from prometheus_client import generate_latest

    host, project_id = call.host, call.project_id
    leads = not host.cluster.shared or await host.records.read(lambda c: c.scalar(_LEADER)) == host.name
    families = await host.records.read(lambda c: list(_of_sandboxes(c, host, project_id, leads)))
    if leads:
        used = await reports.total(host, reports.Query(project_id))
        families += await host.records.read(lambda c: list(_of_project(c, project_id, used)))
    operator = call.who.role is Role.ADMIN and project_id == DEFAULT_PROJECT
    collected: Any = _Collected(itertools.chain(families, _of_daemon(host) if operator else ()))
    return Response(generate_latest(collected), media_type="text/plain; version=0.0.4; charset=utf-8")
