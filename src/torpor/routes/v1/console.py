"""What the console needs beyond the other routes. None of it wakes a sandbox."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any

import sqlalchemy as sa
from fastapi import Query, WebSocket, WebSocketDisconnect
from pydantic import BaseModel, Field

from torpor.core.moves import ALLOWED, Move
from torpor.features.auth.keys import Keys
from torpor.features.auth.sign_ins import CODE_SECONDS, SignIns
from torpor.features.serving import Serving
from torpor.records import approvals, checkpoints, events, sandboxes
from torpor.records import search as searching
from torpor.records.approvals import Status
from torpor.records.events import EventRecord
from torpor.records.sandboxes import SandboxRecord, State
from torpor.routes.access import Decide, Read
from torpor.routes.common import Cursor, PageSize, Search, accept, make_router, paged, while_connected
from torpor.routes.redaction import events_for
from torpor.routes.views import CheckpointView, SandboxView, checkpoint_view, sandbox_view

router = make_router("console")


class SignIn(BaseModel):
    url: str = Field(description="It signs one browser in, once, with the caller's role.")
    code: str
    expires_in: float


class Overview(BaseModel):
    states: dict[str, int] = Field(description="How many sandboxes are in each.")
    pending: int
    last_event: int


class Decision(BaseModel):
    id: str
    sandbox_id: str
    sandbox_name: str | None
    question: str
    status: Status
    comment: str | None
    decided_by: str | None
    decided_at: float


class DecisionPage(BaseModel):
    items: list[Decision]
    next: str | None = Field(description="Pass it as `after` for the next page. Null on the last.")


class Family(BaseModel):
    sandboxes: list[SandboxView] = Field(description="Itself, its source, and a page of the forks of either.")
    checkpoints: list[CheckpointView]
    own: list[str] = Field(description="The checkpoints that it can roll back to.")
    promotable: list[str] = Field(description="Those of the sandboxes that can be promoted.")
    forks: int = Field(description="How many forks all the pages hold.")
    next: int | None = Field(description="Pass it as `after` for older forks. Null on the last page.")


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
        pending = approval.project_id == call.project_id, approval.status == Status.PENDING
        last = sa.select(sa.func.max(event.id)).where(event.project_id == call.project_id)
        return Overview(
            states=dict(connection.execute(states.group_by(box.state)).all()),
            pending=connection.scalar(sa.select(sa.func.count()).where(*pending)) or 0,
            last_event=connection.scalar(last) or 0,
        )

    return await call.host.records.read(read)


@router.websocket("/console/live")
async def follow_changes(call: Decide, socket: WebSocket, after: Cursor = 0) -> None:
    """Send the id of the project's latest event whenever there is a new one.

    It is a WebSocket because a browser has only six plain connections to a server, for all of its tabs.
    """

    async def tell() -> None:
        async with contextlib.aclosing(
            call.host.events.pages(call.project_id, None, after, follow=True)
        ) as pages:
            async for page in pages:
                await socket.send_json({"last_event": page[-1].id})

    await accept(socket)
    with contextlib.suppress(WebSocketDisconnect):
        await while_connected(socket.receive, tell())


@router.get("/console/decisions")
async def list_decisions(
    call: Decide,
    search: Search = "",
    status: Status | None = None,
    sandbox: str | None = None,
    after: Annotated[str | None, Query(pattern=r"^[0-9]{1,12}\.[0-9]{1,20}_[0-9]{1,18}$")] = None,
    limit: PageSize = 100,
) -> DecisionPage:
    """List the approvals that have ended, a page at a time, the latest to end first."""
    asked, box = approvals.table.c, sandboxes.table.c
    conditions = [asked.project_id == call.project_id, *searching.of_approvals(search, call.project_id)]
    conditions += [asked.status == status] if status else []
    if sandbox is not None:
        conditions.append(asked.sandbox_id == (await call.sandbox(sandbox)).id)
    moment, _, number = (after or "").partition("_")
    before = (float(moment), int(number)) if after else None

    def read(connection: sa.Connection) -> DecisionPage:
        found, last = paged(approvals.ended(connection, *conditions, before=before, limit=limit + 1), limit)
        askers = sa.select(box.id, box.name).where(box.id.in_({each.sandbox_id for each in found}))
        names = dict(connection.execute(askers).all())
        return DecisionPage(
            items=[Decision(**vars(each), sandbox_name=names.get(each.sandbox_id)) for each in found],
            next=f"{last.decided_at}_{last.number}" if last else None,
        )

    return await call.host.records.read(read)


@router.get("/console/labels")
async def list_label_keys(call: Decide) -> list[str]:
    """List up to 100 keys of the project's labels, the most used first."""
    label = sandboxes.label_table.c
    keys = sa.select(label.key).where(label.project_id == call.project_id).group_by(label.key)
    keys = keys.order_by(sa.func.count().desc(), label.key).limit(100)
    return await call.host.records.read(lambda connection: list(connection.scalars(keys)))


@router.get("/sandboxes/{sandbox}/family")
async def get_family(
    call: Read, sandbox: str, after: Cursor = 0, limit: Annotated[int, Query(ge=1, le=50)] = 50
) -> Family:
    """Get a sandbox's source, a page of the forks of either, and the checkpoints of them all."""
    record, box = await call.sandbox(sandbox), sandboxes.table.c
    living = box.state != State.TERMINATED
    forked = box.source_id.in_([record.id, record.source_id or record.id]), box.id != record.id, living

    def read(connection: sa.Connection) -> tuple[list[SandboxRecord], dict[str, Any]]:
        newest = sa.select(box.number).where(*forked, box.number < after if after else sa.true())
        numbers = connection.scalars(newest.order_by(box.number.desc()).limit(limit + 1)).all()
        page, last = paged(numbers, limit)
        shown = (box.id == (record.source_id or "")) | box.number.in_(page)
        members = [record, *sandboxes.where(connection, shown, living)]
        sources = box.id.in_({each.source_id for each in members if each.source_id}), living
        takers = set(connection.scalars(sa.select(box.id).where(*sources)))
        histories = [checkpoints.history(connection, each) for each in members]
        points = {point.number: point for history in histories for point in history}
        return members, {
            "checkpoints": [checkpoint_view(points[number]) for number in sorted(points)],
            "own": [point.id for point in histories[0]],
            "promotable": [
                each.id
                for each in members
                if each.source_id in takers and each.state in ALLOWED[Move.PROMOTE]
            ],
            "forks": connection.scalar(sa.select(sa.func.count()).where(*forked)),
            "next": last,
        }

    members, rest = await call.host.records.read(read)
    return Family(sandboxes=[sandbox_view(call.host, each) for each in members], **rest)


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
