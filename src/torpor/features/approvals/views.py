"""The views of an approval that callers, its link's page and webhooks get."""

from __future__ import annotations

import codecs
from typing import Any

from pydantic import BaseModel, Field

from torpor.core.host import Host
from torpor.features.approvals import actions, decisions, links
from torpor.records import approvals, sandboxes
from torpor.records.approvals import ApprovalKind, ApprovalRecord, Guard, Status

_FEW_ODD_BYTES = 4096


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
    action_text: str | None = Field(
        description="The action as JSON text, with each number as it was written."
    )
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
    if approval.action_text is None and approval.action is not None:
        extra["action_text"] = actions.text_of(approval.action)
    return ApprovalView.model_validate(vars(approval) | extra)


class ShownFile(BaseModel):
    path: str
    size: int
    sha256: str
    truncated: bool
    kept: int = Field(description="How many of its bytes the approval holds.")
    text: str | None = Field(description="Those bytes. Null if too many of them are not text.")
    escaped: bool = Field(description="Some bytes are not UTF-8, and `text` has `\\xNN` for each.")


class Exhibits(BaseModel):
    """What a reviewer reads, as it was when the question was asked."""

    sandbox_name: str | None
    files: list[ShownFile]
    output: str = Field(description="The last output of the process that asked.")


def _shown(guard: Guard, content: bytes) -> ShownFile:
    """A few NULs or stray bytes do not make a file binary, or one of them could hide a script."""
    whole = len(content) >= guard.size  # if not, it may end within a character
    text, used = codecs.utf_8_decode(content, "backslashreplace", whole)
    stray = used - len(content.decode(errors="ignore").encode())
    readable = stray + content.count(0) <= max(_FEW_ODD_BYTES, len(content) // 10)
    shown = {"truncated": not whole, "kept": len(content), "escaped": stray > 0}
    return ShownFile(**vars(guard) | shown, text=text if readable else None)


async def exhibits(host: Host, approval: ApprovalRecord, *, for_admin: bool = False) -> Exhibits:
    kept, sandbox = await host.records.read(
        lambda c: (approvals.exhibits(c, approval.id), sandboxes.get(c, approval.sandbox_id))
    )
    output = kept.get(approvals.OUTPUT, kept.get(approvals.MIXED_OUTPUT, b"") if for_admin else b"")
    return Exhibits(
        sandbox_name=sandbox.name if sandbox else None,
        # A question that lapsed long ago may have lost its copies.
        files=[_shown(guard, kept.get(n, b"")) for n, guard in enumerate(approval.guards)],
        output=output.decode(),
    )
