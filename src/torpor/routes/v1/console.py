"""What the console needs beyond the other routes. None of it wakes a sandbox."""

from __future__ import annotations

import sqlalchemy as sa
from pydantic import BaseModel, Field

from torpor.features.auth.keys import Keys
from torpor.features.auth.sign_ins import CODE_SECONDS, SignIns
from torpor.features.serving import Serving
from torpor.records import approvals, checkpoints, events, sandboxes
from torpor.records.events import EventRecord
from torpor.records.sandboxes import State
from torpor.routes.access import Decide, Read
from torpor.routes.common import Cursor, PageSize, make_router
from torpor.routes.redaction import events_for
from torpor.routes.views import CheckpointView, SandboxView, checkpoint_view, sandbox_view

router = make_router("console")

_RELATIVES = 50


class SignIn(BaseModel):
    url: str = Field(description="It signs one browser in, once, with the caller's role.")
    code: str
    expires_in: float


class Overview(BaseModel):
    states: dict[str, int] = Field(description="How many sandboxes are in each.")
    pending: int
    last_event: int


class Family(BaseModel):
    sandboxes: list[SandboxView] = Field(description="Itself, its source, and up to 50 forks of either.")
    checkpoints: list[CheckpointView]
    own: list[str] = Field(description="The checkpoints that it can roll back to.")


@router.post("/console/sign-in")
async def sign_in(call: Decide) -> SignIn:
    """Make a single-use link that signs a browser in to the console."""
    code = await call.host.use(SignIns).offer(call.who)
    return SignIn(
        url=f"{call.host.use(Serving).url()}/console/#code={code}", code=code, expires_in=CODE_SECONDS
    )


@router.post("/console/sign-out", status_code=204)
async def sign_out(call: Decide) -> None:
    """End the session that makes this call, with its open streams and terminals."""
    await call.host.use(Keys).end_session(call.who)


@router.get("/console/overview")
async def get_overview(call: Decide) -> Overview:
    """Count the sandboxes in each state and the pending approvals."""

    def read(connection: sa.Connection) -> Overview:
        box, approval, event = sandboxes.table.c, approvals.table.c, events.table.c
        states = sa.select(box.state, sa.func.count()).where(box.project_id == call.project_id)
        pending = approval.project_id == call.project_id, approval.status == approvals.Status.PENDING
        last = sa.select(sa.func.max(event.id)).where(event.project_id == call.project_id)
        return Overview(
            states=dict(connection.execute(states.group_by(box.state)).all()),
            pending=connection.scalar(sa.select(sa.func.count()).where(*pending)) or 0,
            last_event=connection.scalar(last) or 0,
        )

    return await call.host.records.read(read)


@router.get("/sandboxes/{sandbox}/family")
async def get_family(call: Read, sandbox: str) -> Family:
    """Get a sandbox's source and forks, and the checkpoints of them all."""
    record, box = await call.sandbox(sandbox), sandboxes.table.c
    line = [record.id, record.source_id or record.id]
    related = box.source_id.in_(line) | box.id.in_(line), box.id != record.id, box.state != State.TERMINATED

    def read(
        connection: sa.Connection,
    ) -> tuple[list[sandboxes.SandboxRecord], list[list[checkpoints.CheckpointRecord]]]:
        members = [record, *sandboxes.where(connection, *related, limit=_RELATIVES)]
        return members, [checkpoints.history(connection, each) for each in members]

    members, histories = await call.host.records.read(read)
    points = {point.number: point for history in histories for point in history}
    return Family(
        sandboxes=[sandbox_view(call.host, each) for each in members],
        checkpoints=[checkpoint_view(points[number]) for number in sorted(points)],
        own=[point.id for point in histories[0]],
    )


@router.get("/sandboxes/{sandbox}/latest-events")
async def list_latest_events(
    call: Read, sandbox: str, before: Cursor = 0, limit: PageSize = 100
) -> list[EventRecord]:
    """List a sandbox's events, newest first."""
    event = events.table.c
    query = events.table.select().where(event.sandbox_id == (await call.sandbox(sandbox)).id)
    query = (query.where(event.id < before) if before else query).order_by(event.id.desc()).limit(limit)
    await call.host.records.flush()
    found = await call.host.records.read(lambda c: [EventRecord(**row._asdict()) for row in c.execute(query)])
    return await events_for(call, found)
