"""Records an approval's decision or expiry, and wakes its sandbox."""

from __future__ import annotations

import asyncio
import contextlib

import sqlalchemy as sa

from torpor import faults
from torpor.core.feature import Feature
from torpor.core.host import Host
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.lifecycle import calls, resting, updating
from torpor.core.scheduler import LONGEST_RETRY_SECONDS, RETRY_SECONDS, Scheduler, due_rows
from torpor.errors import ConflictError, InvalidError, TorporError
from torpor.features.approvals import guards
from torpor.features.approvals.store import ApprovalStore
from torpor.network.rules import Target, rules_for
from torpor.records import approvals
from torpor.records.approvals import ApprovalKind, ApprovalRecord, Status, table
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import Spec

_DELIVERY_SECONDS = 0.5
_WAKING_SECONDS = 30  # how long a decision's caller waits for it to take effect


class ApprovalDecisions(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        source = due_rows(host, table.c.due_at, table.c.sandbox_id)
        self._scheduler = Scheduler(
            host, "the follow-up of approval", source, _follow_up, retry_delay=_retry_delay
        )

    async def started(self) -> None:
        self._scheduler.start()
        self.host.use(ApprovalStore).on_change.append(
            lambda approval: self._scheduler.changed(approval.id, approval.due_at)
        )

    async def arrived(self, record: SandboxRecord) -> None:
        self._scheduler.poll_by()

    async def decide(
        self,
        approval: ApprovalRecord,
        status: Status,
        by: str,
        comment: str | None = None,
        *,
        always: bool = False,
        receipt: Receipt[str] = no_receipt,
    ) -> str:
        """Record a decision, and wait for it to take effect. Returns the approval's id.

        The first decision wins, and repeating it changes nothing.
        """
        host = self.host
        if always and approval.kind is not ApprovalKind.CONNECTION:
            raise InvalidError("only a held connection can be allowed always; approve this one without it")

        def write(connection: sa.Connection) -> None:
            now, found = host.clock.now(), approvals.get(connection, approval.id) or approval
            if found.status is Status.PENDING and not _overdue(found, now):
                unchecked = status is Status.APPROVED and bool(found.guards)
                values = {"status": status, "comment": comment or None, "decided_by": by, "decided_at": now}
                host.use(ApprovalStore).change(
                    connection, found, status.value, **values, always=always, unchecked=unchecked, due_at=now
                )
            elif found.status is not status or (always and not found.always):
                raise _finished(found)
            receipt(connection, approval.id)

        await host.records.write(write)
        faults.point("approval-decided")
        await asyncio.wait([self._scheduler.run_now(approval.id)], timeout=_WAKING_SECONDS)
        return approval.id

    async def outcome(self, approval: ApprovalRecord, seconds: float) -> ApprovalRecord:
        """Wait up to `seconds` for the approval to be settled, and return it as it then is."""
        store = self.host.use(ApprovalStore)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not is_settled(approval):
                    changed = store.next_change(approval.id)
                    if not is_settled(approval := await store.get(approval.id)):
                        await changed.wait()
        return approval


def _retry_delay(error: Exception, previous: float) -> float:
    """Retry soon and without backing off, since someone has decided, unless that is unlikely to help."""
    return LONGEST_RETRY_SECONDS if isinstance(error, TorporError) and not error.retryable else RETRY_SECONDS


def is_settled(approval: ApprovalRecord) -> bool:
    """Whether the approval has an answer that can be acted on.

    A caller outside acts on `approved`, so that counts only once the guarded files have been compared.
    """
    checking = approval.unchecked and (approval.kind is ApprovalKind.OUTSIDE or approval.due_at is not None)
    return approval.status is not Status.PENDING and not checking


def _overdue(approval: ApprovalRecord, now: float) -> bool:
    return approval.expires_at is not None and approval.expires_at <= now


def _finished(approval: ApprovalRecord) -> ConflictError:
    status = Status.EXPIRED if approval.status is Status.PENDING else approval.status
    decided = status in (Status.APPROVED, Status.DENIED)
    how = f"was already {status} by {approval.decided_by}" if decided else f"is {status}"
    why = f" ({approval.reason})" if approval.reason else ""
    return ConflictError(
        f"approval {approval.id} {how}{why}, and that is final; the agent has to ask again",
        code="approval_decided" if decided else f"approval_{status}",
        sandbox_id=approval.sandbox_id,
    )


def _allowing(destination: str, spec: Spec) -> Spec:
    rules = map(str, rules_for(Target.parse(destination)))
    return spec if spec.egress is None else spec.changed(egress=list(dict.fromkeys([*spec.egress, *rules])))


def mark_stale(
    store: ApprovalStore, connection: sa.Connection, approval: ApprovalRecord, why: str
) -> ApprovalRecord:
    return store.change(
        connection, approval, "approval_stale", status=Status.STALE, reason=why, unchecked=False
    )


async def _follow_up(host: Host, approval_id: str) -> None:
    """Expire an overdue approval, or apply its decision: widen egress, wake the sandbox, check guards.

    `due_at` is cleared last, so that the next daemon finishes the work after a crash.
    """
    store = host.use(ApprovalStore)
    if (stored := await host.records.read(lambda c: approvals.get(c, approval_id))) is None:
        return  # another host has finished and pruned it while a retry waited
    approval = stored

    def expire(connection: sa.Connection) -> ApprovalRecord:
        found = approvals.get(connection, approval_id) or approval
        if found.status is Status.PENDING and _overdue(found, now := host.clock.now()):
            return store.change(connection, found, "approval_expired", status=Status.EXPIRED, decided_at=now)
        return found

    if approval.status is Status.PENDING:
        approval = await host.records.write(expire)
    if approval.status is Status.PENDING or approval.due_at is None:
        return
    record = await host.find(approval.project_id, approval.sandbox_id)
    if approval.always and record.state is not State.TERMINATED:
        rule = approval.allow[0]
        await updating.update(
            host,
            record.id,
            {"allowed": rule},
            amend=lambda spec: _allowing(rule, spec),
            event="egress_widened",
        )
    changed = store.next_change(approval_id)
    record = await resting.wake(host, record.id, "approval")
    if approval.status is Status.APPROVED and approval.kind is ApprovalKind.INSIDE and approval.key is None:
        # Its delivery compares the files too, and the program that asked is waiting for that.
        await host.clock.wait(changed, host.clock.now() + _DELIVERY_SECONDS * (record.state is State.RUNNING))
        approval = await store.get(approval_id)
    checked, change = approval.unchecked and record.state is State.RUNNING, None
    if checked:
        change = await guards.find_change(await calls.channel(host, record.id, "approval"), approval.guards)

    def finish(connection: sa.Connection) -> None:
        found = approvals.get(connection, approval_id) or approval
        if change and found.unchecked:
            found = mark_stale(store, connection, found, change)
        store.change(connection, found, None, due_at=None, unchecked=found.unchecked and not checked)

    await host.records.write(finish)
