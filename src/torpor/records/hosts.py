"""A fleet's hosts and their leases. Every time here is the database's own."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from torpor.records import sandboxes
from torpor.records.schema import metadata


class HostState(enum.StrEnum):
    JOINING = "joining"
    UP = "up"
    DRAINING = "draining"  # it takes no more sandboxes
    STOPPED = "stopped"
    LOST = "lost"


GONE = (HostState.STOPPED, HostState.LOST)

# One row, written by the first host.
fleet = sa.Table(
    "fleet",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("key_check", sa.String, nullable=False),
)
table = sa.Table(
    "hosts",
    metadata,
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("home_id", sa.String, nullable=False),
    sa.Column("epoch", sa.BigInteger, nullable=False),
    sa.Column("state", sa.String, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
    sa.Column("address", sa.String, nullable=False),  # where other hosts reach its `PeerLink`
    sa.Column("url", sa.String),
    sa.Column("version", sa.String, nullable=False),
    sa.Column("runtimes", sa.JSON, nullable=False),
    sa.Column("cpu", sa.JSON, nullable=False),
    sa.Column("free_bytes", sa.BigInteger, nullable=False),
    sa.Column("guests", sa.Integer, nullable=False),
)
# Kept apart from `hosts`, so that a renewal never waits for a write.
fences = sa.Table(
    "fences",
    metadata,
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("epoch", sa.BigInteger, nullable=False),
    sa.Column("last_write", sa.String),
)
# Sandboxes that have been given to a host, which has yet to take them in.
arrivals = sa.Table(
    "arrivals",
    metadata,
    sa.Column("sandbox_id", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("host", sa.String, nullable=False, index=True),
    sa.Column("origin", sa.String, nullable=False),
)


def _seconds(moment: sa.ColumnElement[Any]) -> sa.ColumnElement[float]:
    return sa.cast(sa.extract("epoch", moment), sa.Double)


def _is(*states: HostState) -> sa.ColumnElement[bool]:
    """A condition on a host's state.

    The values are literals, so that a prepared statement can use a partial index.
    """
    return table.c.state.in_([sa.literal_column(f"'{state}'") for state in states])


NOW = _seconds(sa.func.now())
PRESENT = ~_is(*GONE)
TAKING = _is(HostState.UP) & (table.c.expires_at > NOW)
LEADER = sa.select(sa.func.min(table.c.name)).where(TAKING).correlate(None).scalar_subquery()
UNENDED = sandboxes.table.c.state != sa.literal_column("'terminated'")


@dataclasses.dataclass(frozen=True)
class HostRecord:
    name: str
    home_id: str
    epoch: int
    state: HostState
    address: str
    url: str | None
    version: str
    runtimes: list[str]
    cpu: list[str]  # its architecture and its instruction sets
    free_bytes: int = 0
    guests: int = 0
    lease_left: float = 0  # seconds, when it was read


def where(
    connection: sa.Connection,
    *conditions: sa.ColumnElement[bool],
    limit: int | None = None,
    lock: bool = False,
) -> list[HostRecord]:
    """The hosts that meet the conditions, those with the most free memory first."""
    columns = [column for column in table.c if column.name != "expires_at"]
    query = sa.select(*columns, (table.c.expires_at - NOW).label("lease_left")).where(*conditions)
    query = query.order_by(table.c.free_bytes.desc()).limit(limit)
    rows = connection.execute(query.with_for_update() if lock else query)
    return [dataclasses.replace(HostRecord(**row._asdict()), state=HostState(row.state)) for row in rows]


def get(
    connection: sa.Connection, name: str | sa.ColumnElement[Any], *, lock: bool = False
) -> HostRecord | None:
    return next(iter(where(connection, table.c.name == name, lock=lock)), None)


def put(connection: sa.Connection, record: HostRecord) -> None:
    """Begin a lease. Writes under any earlier epoch are refused from here on."""
    row = {key: value for key, value in vars(record).items() if key != "lease_left"}
    connection.execute(table.delete().where(table.c.name == record.name))
    connection.execute(table.insert().values(**row, expires_at=NOW + record.lease_left))
    fence = fences.update().where(fences.c.name == record.name).values(epoch=record.epoch)
    if not connection.execute(fence).rowcount:
        connection.execute(fences.insert().values(name=record.name, epoch=record.epoch))


def end(connection: sa.Connection, state: HostState, *conditions: sa.ColumnElement[bool]) -> list[str]:
    """End these hosts' leases. Their writes that are under way finish first, and no other begins."""
    query = table.update().where(PRESENT, *conditions).values(state=state, guests=0)
    names = list(connection.scalars(query.returning(table.c.name)))
    connection.execute(fences.update().where(fences.c.name.in_(names)).values(epoch=-1))
    return names


def lapsed(lease: float) -> sa.ColumnElement[bool]:
    """The condition that a host's lease has run out.

    None does in the database's first `lease` seconds, since nobody could renew while it was down.
    """
    return (table.c.expires_at < NOW) & (_seconds(sa.func.pg_postmaster_start_time()) < NOW - lease)


def present(connection: sa.Connection, names: Collection[str]) -> set[tuple[str, int]]:
    query = sa.select(table.c.name, table.c.epoch).where(table.c.name.in_(names), PRESENT)
    return set(connection.execute(query))


def stranded() -> sa.Select[Any]:
    """The gone hosts that still have sandboxes."""
    theirs = sa.exists().where(sandboxes.table.c.host == table.c.name, UNENDED)
    return sa.select(table.c.name).where(_is(*GONE), theirs)


def add_arrival(connection: sa.Connection, record: sandboxes.SandboxRecord, origin: str) -> None:
    """Record that a sandbox is migrating from the host `origin` to `record.host`."""
    connection.execute(arrivals.delete().where(arrivals.c.sandbox_id == record.id))
    row = {"sandbox_id": record.id, "project_id": record.project_id, "host": record.host, "origin": origin}
    connection.execute(arrivals.insert(), row)
