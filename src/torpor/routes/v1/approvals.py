"""Asking a person, reading the question and deciding it."""

from __future__ import annotations

from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import BaseModel, Field

from torpor.core import permissions
from torpor.core.principal import Role
from torpor.features.approvals import asking, evidence, views
from torpor.features.approvals.asks import Ask, Comment
from torpor.features.approvals.decisions import ApprovalDecisions
from torpor.features.approvals.store import ApprovalStore
from torpor.features.approvals.views import ApprovalView, Exhibits
from torpor.features.processes.last_seen import Glimpse, LastSeen
from torpor.records import approvals
from torpor.records.approvals import ApprovalRecord, Status, table
from torpor.routes.access import Call, Decide, Read, Run
from torpor.routes.common import Body, Cursor, PageSize, Streamed, make_router, paged, while_connected

router = make_router("approvals")


class Deny(Body):
    comment: Comment | None = None


class Approve(Deny):
    always: bool = Field(default=False, description="For a held connection: add it to the egress rules.")


class ApprovalPage(BaseModel):
    items: list[ApprovalView]
    next: int | None = Field(description="Pass it as `after` for the next page. Null on the last.")


async def _find(call: Call, approval_id: str) -> ApprovalRecord:
    found = await call.host.use(ApprovalStore).get(approval_id, call.project_id)
    if call.who.role is Role.AGENT:
        await call.sandbox(found.sandbox_id)
    return found


def _shown(call: Call, approval: ApprovalRecord) -> ApprovalView:
    return views.view(call.host, approval, with_url=call.who.role is not Role.AGENT)


async def _view(call: Call, approval_id: str) -> ApprovalView:
    return _shown(call, await _find(call, approval_id))


@router.post("/sandboxes/{sandbox}/approvals")
async def ask_approval(call: Run, sandbox: str, body: Ask, request: Request) -> ApprovalView:
    """Ask a person for approval. The sandbox takes a checkpoint, and sleeps until they decide."""
    found, ask = await call.sandbox(sandbox), body.with_action_from(await request.body())
    return await _view(call, await call.once(str, lambda r: asking.ask(call.host, found.id, ask, receipt=r)))


@router.get("/approvals")
async def list_approvals(
    call: Read,
    status: Annotated[list[Status] | None, Query(description="By default, any.")] = None,
    sandbox: str | None = None,
    newest_first: bool = False,
    after: Cursor = 0,
    limit: PageSize = 100,
) -> ApprovalPage:
    """List approvals a page at a time, oldest first."""
    conditions = [table.c.project_id == call.project_id]
    conditions += [table.c.status.in_(status)] if status else []
    conditions += [table.c.number < after if newest_first else table.c.number > after] if after else []
    if sandbox is not None:
        conditions.append(table.c.sandbox_id == (await call.sandbox(sandbox)).id)
    rows = await call.host.records.read(
        lambda c: approvals.where(c, *conditions, limit=limit + 1, newest_first=newest_first)
    )
    found, last = paged(rows, limit)
    closed = await permissions.unusable(call.host.records, {each.sandbox_id for each in found})
    items = [_shown(call, each) for each in found if each.sandbox_id not in closed]
    return ApprovalPage(items=items, next=last.number if last else None)


@router.get("/approvals/{approval}")
async def get_approval(
    call: Read,
    approval: str,
    request: Request,
    wait: Annotated[float, Query(ge=0, le=300, description="Seconds to wait for it to be `settled`.")] = 0,
) -> ApprovalView:
    """Describe an approval. With `wait`, first wait up to that many seconds for it to settle."""
    found = await _find(call, approval)
    if wait:
        found = (
            await while_connected(request.receive, call.host.use(ApprovalDecisions).outcome(found, wait))
            or found
        )
    return _shown(call, found)


@router.get("/approvals/{approval}/exhibits")
async def get_exhibits(call: Read, approval: str) -> Exhibits:
    """Get what a reviewer is shown: the guarded files and the asker's recent output. This wakes nothing."""
    return await views.exhibits(call.host, await _find(call, approval), for_admin=call.who.role is Role.ADMIN)


@router.get(
    "/approvals/{approval}/file",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
async def read_guarded_file(
    call: Read,
    approval: str,
    path: str,
    whole: Annotated[bool, Query(description="Read a `truncated` file from the checkpoint.")] = False,
) -> Response:
    """Read the approval's copy of a guarded file, named by its path or by the end of it."""
    return Streamed(evidence.read(call.host, await _find(call, approval), path, whole=whole))


@router.get("/approvals/{approval}/changes", response_model=evidence.Changes)
async def list_changes(call: Read, approval: str) -> Response:
    """List the files that the sandbox had changed since its previous question or checkpoint.

    This wakes nothing.
    """
    found = await evidence.changes(call.host, await _find(call, approval))
    return Response(found.as_json(), media_type="application/json")


async def _decide(call: Call, approval: str, status: Status, body: Deny) -> ApprovalView:
    found, decide = await _find(call, approval), call.host.use(ApprovalDecisions).decide
    return await _view(
        call, await call.once(str, lambda r: decide(found, status, call.who.name, **vars(body), receipt=r))
    )


@router.post("/approvals/{approval}/approve")
async def approve(call: Decide, approval: str, body: Approve | None = None) -> ApprovalView:
    """Approve, and wake the sandbox.

    The first decision wins. The reply's status is `stale` if a guarded file has changed.
    """
    return await _decide(call, approval, Status.APPROVED, body or Approve())


@router.post("/approvals/{approval}/deny")
async def deny(call: Decide, approval: str, body: Deny | None = None) -> ApprovalView:
    """Say no, and wake the sandbox."""
    return await _decide(call, approval, Status.DENIED, body or Deny())


@router.get("/sandboxes/{sandbox}/glimpse")
async def get_glimpse(call: Read, sandbox: str) -> Glimpse:
    """List a sandbox's processes and their last output, without waking it.

    For a resting sandbox they are from when it went to rest. A reviewer gets neither commands nor output.
    """
    found = await call.host.use(LastSeen).of(await call.sandbox(sandbox))
    if call.who.role is not Role.REVIEWER:
        return found
    hidden = {"command": permissions.HIDDEN, "output": ""}
    return found.model_copy(
        update={"processes": [each.model_copy(update=hidden) for each in found.processes]}
    )
