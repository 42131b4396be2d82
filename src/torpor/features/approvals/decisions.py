"""Records an approval's decision or expiry, and wakes its sandbox."""

from __future__ import annotations

import asyncio
import contextlib
import logging

import sqlalchemy as sa

from torpor import faults
from torpor.core.feature import Feature
from torpor.core.host import Host
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.lifecycle import calls, resting, updating
from torpor.core.tasks import Job
from torpor.errors import ConflictError, InvalidError, TorporError
from torpor.features.approvals import guards
from torpor.features.approvals.store import ApprovalStore
from torpor.network.rules import Target, rules_for
from torpor.records import approvals
from torpor.records.approvals import ApprovalKind, ApprovalRecord, Status, table
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import Spec

_AT_ONCE = 16
_RETRY_SECONDS = 10
_DELIVERY_SECONDS = 0.5
_WAKING_SECONDS = 30  # how long a decision's caller waits for it to take effect

log = logging.getLogger(__name__)


class ApprovalDecisions(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._job: Job | None = None
        self._busy: dict[str, asyncio.Task[None]] = {}

    async def started(self) -> None:
        job = self._job = self.host.tasks.job(self._begin_due)
        self.host.use(ApprovalStore).on_change.append(
            lambda approval: None if approval.due_at is None else job.run_by(approval.due_at)
        )

    async def arrived(self, record: SandboxRecord) -> None:
        if self._job is not None:
            self._job.run_by()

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
        await asyncio.wait([self._begin(approval.id)], timeout=_WAKING_SECONDS)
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

    async def _begin_due(self) -> float | None:
        now, busy = self.host.clock.now(), list(self._busy)
        mine = self.host.cluster.owns(table.c.sandbox_id)
        query = sa.select(table.c.id).where(table.c.due_at <= now, mine, table.c.id.not_in(busy))
        later = sa.select(sa.func.min(table.c.due_at)).where(table.c.due_at > now, mine)
        due, moment = await self.host.records.read(
            lambda c: (list(c.scalars(query.limit(max(0, _AT_ONCE - len(busy))))), c.scalar(later))
        )
        for approval_id in due:
            self._begin(approval_id)
        return None if moment is None else float(moment)

    def _begin(self, approval_id: str) -> asyncio.Task[None]:
        if approval_id not in self._busy:
            self._busy[approval_id] = self.host.tasks.spawn(self._meet(approval_id))
        return self._busy[approval_id]

    async def _meet(self, approval_id: str) -> None:
        next_look = self.host.clock.now() + _RETRY_SECONDS  # if even the failure cannot be written
        try:
            await _follow_up(self.host, approval_id)
            next_look = 0
        except TorporError as error:
            log.warning("approval %s has not reached its sandbox yet: %s", approval_id, error)
            owed = table.update().where(table.c.id == approval_id, table.c.status != Status.PENDING)
            again = {"due_at": self.host.clock.now() + _RETRY_SECONDS * (1 if error.retryable else 30)}
            await self.host.records.write(lambda connection: connection.execute(owed, again).close())
        finally:
            del self._busy[approval_id]
            if self._job is not None:
                self._job.run_by(next_look)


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

    def expire(connection: sa.Connection) -> ApprovalRecord:
        found = approvals.get(connection, approval_id) or approval
        if found.status is Status.PENDING and _overdue(found, now := host.clock.now()):
            return store.change(connection, found, "approval_expired", status=Status.EXPIRED, decided_at=now)
        return found

    if (approval := await store.get(approval_id)).status is Status.PENDING:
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
        # Its delivery compares the files too, and the agent's next line is waiting for that one.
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
