"""A fleet's hosts, and each project's quota."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import sqlalchemy as sa
from fastapi import Query
from pydantic import BaseModel, Field

import torpor
from torpor.core.principal import DEFAULT_PROJECT, Role
from torpor.errors import ConflictError, ForbiddenError, NotFoundError
from torpor.features.limits import quotas
from torpor.features.limits.feature import Limits
from torpor.features.limits.quotas import Amounts, Quotas
from torpor.features.serving import Serving
from torpor.records import hosts, sandboxes
from torpor.records.hosts import HostState
from torpor.records.spec import Name
from torpor.routes.access import Call, Operator, Read
from torpor.routes.common import Body, make_router

if TYPE_CHECKING:
    from torpor.features.fleet.feature import Fleet

router = make_router("hosts")

Amount = Annotated[int, Field(ge=0, le=1 << 62)]


class HostView(BaseModel):
    name: str
    state: HostState
    url: str | None
    version: str
    runtimes: list[str]
    free_bytes: int
    guests: int
    sandboxes: int = Field(description="All that it owns, resting ones too.")
    lease_left: float | None = Field(description="Seconds. Null on a single host.")


class Moved(BaseModel):
    sandbox_id: str
    host: str


class Stuck(BaseModel):
    sandbox_id: str
    code: str
    reason: str


class Drained(BaseModel):
    host: str
    state: HostState
    moved: list[Moved] = []
    stuck: list[Stuck] = []


class SetQuota(Body):
    """Only the fields that are given change. Null goes back to the daemon's setting."""

    project: Name | None = None
    running: Amount | None = None
    memory_bytes: Amount | None = None
    stored_bytes: Amount | None = None


class QuotaView(BaseModel):
    project: str
    quota: Amounts
    used: Amounts


@router.get("/hosts")
async def list_hosts(call: Operator) -> list[HostView]:
    """List the fleet's hosts, or this host alone."""
    host, box = call.host, sandboxes.table.c
    query = sa.select(box.host, sa.func.count()).where(hosts.UNENDED).group_by(box.host)
    counts = dict(await host.records.read(lambda connection: connection.execute(query).all()))
    if host.cluster.shared:
        found = sorted(await host.records.read(hosts.where), key=lambda each: each.name)
        return [HostView(**vars(each), sandboxes=counts.get(each.name, 0)) for each in found]
    only = HostView(
        name=host.name,
        state=HostState.UP,
        url=host.use(Serving).listen_url,
        version=torpor.__version__,
        runtimes=list(host.runtimes),
        free_bytes=max(0, host.use(Limits).admission.free()),
        guests=len(host.slots.living()),
        sandboxes=sum(counts.values()),
        lease_left=None,
    )
    return [only]


async def _fleet_of(call: Call, name: str) -> Fleet:
    """The fleet, if `name` is this host. A call for another living host has been forwarded there already."""
    if call.host.cluster.shared and name == call.host.name:
        from torpor.features.fleet.feature import Fleet

        return call.host.use(Fleet)
    if name == call.host.name:
        raise ConflictError("a single host has nowhere to move sandboxes to", code="not_a_fleet")
    if call.host.cluster.shared and (found := await call.host.records.read(lambda c: hosts.get(c, name))):
        raise ConflictError(
            f"host {name} is {found.state}, and the others have its sandboxes", code="host_gone"
        )
    raise NotFoundError(f"there is no host {name[:80]!r}; `torpor hosts` lists them", code="host_not_found")


@router.post("/hosts/{host}/drain")
async def drain_host(call: Operator, host: str) -> Drained:
    """Migrate a host's sandboxes to other hosts. It takes no more until it is undrained or restarted."""
    fleet = await _fleet_of(call, host)
    from torpor.features.fleet import draining

    went, stay = await call.host.tasks.shielded(draining.drain(fleet))
    return Drained(
        host=host,
        state=fleet.lease.state,
        moved=[Moved(sandbox_id=each, host=to) for each, to in went.items()],
        stuck=[Stuck(sandbox_id=each, code=error.code, reason=error.message) for each, error in stay.items()],
    )


@router.delete("/hosts/{host}/drain")
async def undrain_host(call: Operator, host: str) -> Drained:
    """Let a drained host take sandboxes again."""
    if not (fleet := await _fleet_of(call, host)).leaving:
        await fleet.set_state(HostState.UP)
    return Drained(host=host, state=fleet.lease.state)


def _quota_view(call: Call, connection: sa.Connection, project: str) -> QuotaView:
    count, memory = quotas.running(connection, project)
    used = Amounts(running=count, memory_bytes=memory, stored_bytes=quotas.stored(connection, project))
    return QuotaView(project=project, quota=call.host.use(Quotas).of(connection, project), used=used)


@router.get("/quota")
async def get_quota(call: Read, project: Annotated[Name | None, Query()] = None) -> QuotaView:
    """Show a project's quota, and how much of it is used."""
    if project not in (None, call.project_id) and (call.project_id, call.who.role) != (
        DEFAULT_PROJECT,
        Role.ADMIN,
    ):
        raise ForbiddenError(f"another project's quota takes an admin key of the project {DEFAULT_PROJECT}")
    return await call.host.records.read(lambda c: _quota_view(call, c, project or call.project_id))


@router.patch("/quota")
async def set_quota(call: Operator, body: SetQuota) -> QuotaView:
    """Change a project's quota. What already runs or is stored stays."""
    project = body.project or call.project_id

    def write(connection: sa.Connection) -> QuotaView:
        call.host.use(Quotas).set(
            connection, project, body.model_dump(exclude_unset=True, exclude={"project"})
        )
        return _quota_view(call, connection, project)

    return await call.host.records.write(write)
