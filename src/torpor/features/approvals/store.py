"""The one writer of approvals. Each change updates the row, adds its event and webhook, and wakes waiters."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from pydantic import Field

from torpor.core.feature import Feature
from torpor.core.host import Host
from torpor.errors import ConflictError, LimitError, NotFoundError
from torpor.features.approvals.pruning import LAPSED, prune
from torpor.records import approvals, checkpoints
from torpor.records.approvals import ApprovalKind, ApprovalRecord, Status, table
from torpor.records.database import after_commit
from torpor.records.sandboxes import SandboxRecord, State
from torpor.settings import Duration, Section

PENDING = table.c.status == Status.PENDING
_LAPSED_PER_PENDING = 10
_DOWN = (State.PAUSED, State.STOPPED, State.FAILED)

# Called inside the transaction, with the approval as it now is and the kind of the event.
Watcher = Callable[[sa.Connection, ApprovalRecord, str], None]


class ApprovalSettings(Section):
    approval_expiry: Duration | None = Field(default=None, gt=0)  # for an ask that gives none
    max_pending_approvals: int = Field(default=20, ge=1)  # in one sandbox
    approval_allow_time: Duration = Field(default=3600, gt=0)  # the longest that `--allow` stays open


class ApprovalStore(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.settings = ApprovalSettings.load()
        self.watchers: list[Watcher] = []
        self.on_change: list[Callable[[ApprovalRecord], None]] = []  # once it is durable
        self._changes: weakref.WeakValueDictionary[str, asyncio.Event] = weakref.WeakValueDictionary()

    def next_change(self, approval_id: str) -> asyncio.Event:
        """An event that the approval's next change sets. Take it before reading the row."""
        return self._changes.setdefault(approval_id, asyncio.Event())

    def announce(self, approval: ApprovalRecord) -> None:
        if changed := self._changes.pop(approval.id, None):
            changed.set()
        for callback in self.on_change:
            callback(approval)

    async def get(self, approval_id: str, project_id: str | None = None) -> ApprovalRecord:
        if approval_id.isascii() and approval_id.isalnum():
            found = await self.host.records.read(lambda c: approvals.get(c, approval_id))
            if found and project_id in (None, found.project_id):
                return found
        message = f"there is no approval {approval_id[:80]!r}; `torpor approvals` lists them"
        raise NotFoundError(message, code="approval_not_found")

    async def decided(self, approval_id: str) -> ApprovalRecord:
        while True:
            changed = self.next_change(approval_id)
            if (approval := await self.get(approval_id)).status is not Status.PENDING:
                return approval
            await changed.wait()

    def refuse_too_many(self, connection: sa.Connection, sandbox_id: str) -> None:
        """Limit a sandbox's pending approvals, and also those that lapsed within a day.

        A guest that lets its questions lapse at once could otherwise fill the disk with them.
        """
        most = self.settings.max_pending_approvals
        lately = table.c.created_at > self.host.clock.now() - 86400
        for which, limit, what, advice in (
            (PENDING, most, "pending", "have some decided first"),
            (LAPSED & lately, _LAPSED_PER_PENDING * most, "that lapsed within a day", "ask again later"),
        ):
            count = sa.select(sa.func.count()).where(table.c.sandbox_id == sandbox_id, which)
            if (connection.scalar(count) or 0) >= limit:
                message = f"it has {limit} approvals {what}, which is the limit; {advice}"
                raise LimitError(message, code="too_many_approvals", sandbox_id=sandbox_id)

    def _prune(self, connection: sa.Connection, sandbox_id: str) -> None:
        prune(connection, sandbox_id, _LAPSED_PER_PENDING * self.settings.max_pending_approvals)

    def add(
        self, connection: sa.Connection, approval: ApprovalRecord, exhibits: dict[int, bytes]
    ) -> ApprovalRecord:
        self.refuse_too_many(connection, approval.sandbox_id)
        self._prune(connection, approval.sandbox_id)
        approval = approvals.insert(connection, approval, exhibits)
        data = {name: getattr(approval, name) for name in ("question", "command", "allow", "may_have_run")}
        data |= {"guard": [guard.path for guard in approval.guards], "previous": approval.previous_id}
        self._publish(connection, approval, "asked", data)
        return approval

    def change(
        self, connection: sa.Connection, approval: ApprovalRecord, event: str | None, **values: Any
    ) -> ApprovalRecord:
        changed = approvals.update(connection, approval, **values)
        if changed is None:
            message = f"approval {approval.id} has just changed; try again"
            raise ConflictError(message, code="approval_changed", retryable=True)
        shown = ("comment", "decided_by", "always", "reason", "exit_code")
        self._publish(connection, changed, event, {k: values[k] for k in shown if values.get(k) is not None})
        return changed

    def cancel(self, connection: sa.Connection, reason: str, *conditions: sa.ColumnElement[bool]) -> None:
        for approval in approvals.where(connection, *conditions):
            values = {"status": Status.CANCELLED, "reason": reason, "due_at": None, "unchecked": False}
            ended_at = approval.decided_at or self.host.clock.now()
            self.change(connection, approval, "approval_cancelled", decided_at=ended_at, **values)

    def _publish(
        self, connection: sa.Connection, approval: ApprovalRecord, event: str | None, data: dict[str, Any]
    ) -> None:
        if event is not None:
            data = {"approval": approval.id, **data}
            self.host.events.add(connection, approval.project_id, approval.sandbox_id, event, data)
            for watcher in self.watchers:
                watcher(connection, approval, event)
        after_commit(connection, lambda: self.announce(approval))

    def row_updated(self, connection: sa.Connection, before: SandboxRecord, after: SandboxRecord) -> None:
        own, moved = table.c.sandbox_id == after.id, after.state is not before.state
        replaced = after.generation != before.generation
        if replaced or (moved and after.state in (State.STOPPED, State.FAILED, State.TERMINATED)):
            for approval in approvals.where(connection, own, table.c.open_until.is_not(None)):
                self.change(connection, approval, None, open_until=None)
            held = table.c.kind == ApprovalKind.CONNECTION
            self.cancel(connection, "the connection has gone", own, PENDING, held)
        if replaced:
            self._replaced(connection, before, after)
        if moved and after.state is State.TERMINATED:
            self.cancel(connection, "its sandbox was terminated", own, PENDING | table.c.unchecked)
            self._prune(connection, after.id)
        elif moved and after.state is State.STOPPED:
            unnamed = table.c.kind == ApprovalKind.INSIDE, table.c.key.is_(None)
            self.cancel(connection, "the process that asked was stopped", own, PENDING, *unnamed)
        elif moved and before.state in _DOWN and after.state is State.RUNNING:
            for approval in approvals.where(connection, own, table.c.unchecked):
                self.change(connection, approval, None, due_at=0)

    def _replaced(self, connection: sa.Connection, before: SandboxRecord, after: SandboxRecord) -> None:
        """Mark as undone the deliveries that the sandbox's new state knows nothing of."""
        inside = table.c.sandbox_id == after.id, table.c.kind == ApprovalKind.INSIDE
        heads = {
            after.checkpoint_id,
            before.checkpoint_id if before.state is State.FAILED else after.checkpoint_id,
        }
        points = [checkpoints.get(connection, head or "") for head in heads]
        if any(point and point.kind is checkpoints.CheckpointKind.PROMOTE for point in points):
            self.cancel(connection, "a fork was promoted in its sandbox's place", *inside, PENDING)
            lost: sa.ColumnElement[bool] = sa.true()
        else:
            lost = table.c.delivered_at >= min(point.created_at if point else 0 for point in points)
        connection.execute(table.update().where(*inside, lost), {"undone": True})
