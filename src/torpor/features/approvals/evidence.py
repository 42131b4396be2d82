"""What a reviewer can look up beyond an approval's own copies: the changed files, and a large file whole.

Both come from the approval's checkpoint, or from the sandbox as it is if there is none. Neither wakes it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import AsyncGenerator

import sqlalchemy as sa
from pydantic import BaseModel, Field

from torpor.core.host import Host
from torpor.errors import ConflictError, NotFoundError, TorporError
from torpor.features.approvals import guards
from torpor.features.files import diff, guest_files
from torpor.records import approvals, checkpoints
from torpor.records.approvals import ApprovalRecord, Guard
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.sandboxes import SandboxRecord

MAX_CHANGES = 1000


class Baseline(BaseModel):
    id: str
    name: str | None
    kind: CheckpointKind
    created_at: float


class Changes(BaseModel):
    """The files that a sandbox had changed when it asked."""

    since: Baseline | None = Field(description="Its checkpoint before that. Null stands for its creation.")
    until_now: bool = Field(description="The question has no checkpoint, so the list runs to the present.")
    items: list[diff.Difference]
    truncated: bool = Field(description=f"More than {MAX_CHANGES:,} have changed.")

    def as_json(self) -> str:
        """Pydantic cannot write a name that is not UTF-8."""
        return json.dumps(self.model_dump())


async def _moment(host: Host, approval: ApprovalRecord) -> tuple[SandboxRecord, CheckpointRecord | None]:
    """The sandbox that asked, and the question's checkpoint if it has one."""
    record = await host.find(approval.project_id, approval.sandbox_id)
    return record, await host.records.read(lambda c: checkpoints.get(c, approval.checkpoint_id or ""))


def _baseline(connection: sa.Connection, start: str | None, asked_at: float) -> CheckpointRecord | None:
    """The nearest lasting checkpoint from before the question, going up the tree from `start`."""
    while start and (point := checkpoints.get(connection, start)):
        if point.kind not in checkpoints.TRANSIENT and point.created_at <= asked_at:
            return point
        start = point.parent_id
    return None


async def changes(host: Host, approval: ApprovalRecord) -> Changes:
    """List what the sandbox changed between its previous question or checkpoint and this question."""
    record, asked = await _moment(host, approval)
    start = asked.parent_id if asked else record.checkpoint_id
    since = await host.records.read(lambda connection: _baseline(connection, start, approval.created_at))
    items: list[diff.Difference] = []
    async with host.locks[f"changes/{record.id}"]:  # each list takes two guests, and a link may ask for it
        until = asked.id if asked else await diff.standing_on(host, record.id)
        async with contextlib.aclosing(
            diff.between(host, record, since.id if since else None, until)
        ) as found:
            while len(items) <= MAX_CHANGES and (item := await anext(found, None)):
                items.append(item)
    return Changes(
        since=Baseline.model_validate(vars(since)) if since else None,
        until_now=asked is None,
        items=items[:MAX_CHANGES],
        truncated=len(items) > MAX_CHANGES,
    )


def _position(approval: ApprovalRecord, path: str) -> int:
    paths = [guard.path for guard in approval.guards]
    matches = {path} & set(paths) or {each for each in paths if each.endswith(f"/{path}")}
    if len(matches) != 1:
        message = f"approval {approval.id} guards no single file {path[:200]!r}; its `guards` lists the paths"
        raise NotFoundError(message, code="guard_not_found")
    return paths.index(matches.pop())


async def read(
    host: Host, approval: ApprovalRecord, path: str, *, whole: bool
) -> AsyncGenerator[bytes, None]:
    """Yield the approval's copy of a guarded file. With `whole`, yield all of a file that was cut short."""
    guard = approval.guards[position := _position(approval, path)]
    kept = await host.records.read(lambda connection: approvals.exhibits(connection, approval.id))
    if whole and (guard.truncated or not kept):
        async with contextlib.aclosing(_read_original(host, approval, guard)) as pieces:
            async for piece in pieces:
                yield piece
    elif kept:
        yield kept[position]
    else:
        message = f"approval {approval.id} has lapsed, and its copies have given way to those of later ones"
        raise NotFoundError(message, code="guard_not_found")


async def _read_original(host: Host, approval: ApprovalRecord, guard: Guard) -> AsyncGenerator[bytes, None]:
    """Yield the file from the sandbox. Its last piece comes only if it is the file that was asked about."""
    record, asked = await _moment(host, approval)
    async with (
        host.locks[f"download/{approval.id}"],
        diff.opened(host, record, asked.id if asked else await diff.standing_on(host, record.id)) as channel,
    ):
        if await guards.find_change(channel, [guard]):
            raise _unavailable(guard)
        digest, size, last = hashlib.sha256(), 0, b""
        stream = channel.open("files.read", {"path": guard.path, "offset": 0, "length": guard.size})
        async with contextlib.aclosing(guest_files.contents(record.id, stream)) as items:
            async for item in items:
                if isinstance(item, bytes):
                    if (size := size + len(item)) > guard.size:
                        raise _unavailable(guard)
                    if last:
                        yield last
                    digest.update(last := item)
        if digest.hexdigest() != guard.sha256:
            raise _unavailable(guard)
        yield last


def _unavailable(guard: Guard) -> TorporError:
    return ConflictError(
        f"the whole of {guard.path!r} cannot be read as it was, since it has changed or is on a volume; "
        "only the approval's own copy is left",
        code="guard_unavailable",
    )
