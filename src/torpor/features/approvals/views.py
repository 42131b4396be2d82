"""The views of an approval that callers, its link's page and webhooks get."""

from __future__ import annotations

import dataclasses
from typing import Any

from pydantic import BaseModel, Field

from torpor.core.host import Host
from torpor.features.approvals import decisions, links
from torpor.records import approvals, sandboxes
from torpor.records.approvals import ApprovalKind, ApprovalRecord, Guard, Status


class ApprovalView(BaseModel):
    id: str
    sandbox_id: str
    kind: ApprovalKind
    status: Status
    settled: bool = Field(
        description="False while it is pending, or its guarded files have yet to be compared."
    )
    question: str
    action: Any
    command: list[str] | None
    cwd: str | None
    allow: list[str]
    guards: list[Guard]
    key: str | None
    url: str | None = Field(description="Its holder can decide. Null for a key that may not.")
    asked_by: str
    comment: str | None
    decided_by: str | None
    always: bool
    reason: str | None = Field(description="Why it is stale or cancelled.")
    note: str | None = Field(description="What a reviewer should know about a question that is asked again.")
    may_have_run: bool
    previous_id: str | None
    from_sandbox_id: str | None
    checkpoint_id: str | None
    exit_code: int | None
    created_at: float
    expires_at: float | None
    decided_at: float | None
    delivered_at: float | None


def _note(approval: ApprovalRecord) -> str | None:
    if approval.previous_id is None:
        return None
    place = f", and came here from sandbox {approval.from_sandbox_id}" if approval.from_sandbox_id else ""
    warning = "; it may already have run" if approval.may_have_run else ""
    return f"Repeats approval {approval.previous_id}{place}{warning}"


def view(host: Host, approval: ApprovalRecord, *, with_url: bool = False) -> ApprovalView:
    url = links.url(host, approval.id) if with_url else None
    extra = {"url": url, "note": _note(approval), "settled": decisions.is_settled(approval)}
    return ApprovalView.model_validate(vars(approval) | extra)


class ShownFile(BaseModel):
    path: str
    size: int
    sha256: str
    truncated: bool
    text: str | None = Field(description="Null if it is not text.")


class Exhibits(BaseModel):
    """What a reviewer reads, as it was when the question was asked."""

    sandbox_name: str | None
    files: list[ShownFile]
    output: str = Field(description="The last output of the process that asked.")


def _as_text(content: bytes) -> str | None:
    return None if b"\0" in content[:8192] else content.decode("utf-8-sig", errors="replace")


async def exhibits(host: Host, approval: ApprovalRecord, *, for_admin: bool = False) -> Exhibits:
    kept, sandbox = await host.records.read(
        lambda c: (approvals.exhibits(c, approval.id), sandboxes.get(c, approval.sandbox_id))
    )
    # A question that lapsed long ago may have lost its copies.
    guards = [dataclasses.replace(guard, truncated=guard.truncated or not kept) for guard in approval.guards]
    output = kept.get(approvals.OUTPUT, kept.get(approvals.MIXED_OUTPUT, b"") if for_admin else b"")
    return Exhibits(
        sandbox_name=sandbox.name if sandbox else None,
        files=[ShownFile(**vars(guard), text=_as_text(kept.get(n, b""))) for n, guard in enumerate(guards)],
        output=output.decode(),
    )
