"""Enforces approvals on the network, where a guest cannot get round them.

It opens the destinations of `--allow` while an approved command runs, and holds a connection to an unlisted
destination until a person decides.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.slots import Slot
from torpor.core.tasks import Job
from torpor.errors import LimitError
from torpor.features.approvals import asking
from torpor.features.approvals.asks import Ask
from torpor.features.approvals.store import PENDING, ApprovalStore
from torpor.features.egress.feature import Egress
from torpor.network.rules import Rule, Target, rules_for
from torpor.records import approvals
from torpor.records.approvals import ApprovalKind, ApprovalRecord, Status, table

_UNUSED = sa.and_(table.c.status == Status.APPROVED, table.c.delivered_at.is_(None), ~table.c.always)
_ONCE_SECONDS = 3600  # how long "allow once" waits for a connection that was cut to be made again


class ConnectionApprovals(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._open: dict[str, dict[str, ApprovalRecord]] = {}  # by sandbox and approval
        self._known: set[str] = set()  # the sandboxes for which `_open` has been read from the records
        self._job: Job | None = None

    async def start(self) -> None:
        hooks = self.host.use(Egress).hooks
        hooks.grants.append(self._granted)
        hooks.decide = self._hold
        self.host.use(ApprovalStore).on_change.append(self._note)
        self._job = self.host.tasks.job(self._close_overdue)

    def detached(self, slot: Slot, guest: Guest) -> None:
        self._known.discard(slot.id)

    async def refresh(self, sandbox_id: str) -> None:
        """End the connections that are no longer allowed, now that a destination has closed."""
        await self.host.use(Egress).refresh(sandbox_id)

    def _note(self, approval: ApprovalRecord) -> None:
        if approval.open_until is not None and self._job is not None:
            self._open.setdefault(approval.sandbox_id, {})[approval.id] = approval
            self._job.run_by(approval.open_until)
        elif (mine := self._open.get(approval.sandbox_id)) is not None:
            mine.pop(approval.id, None)
            if not mine:
                del self._open[approval.sandbox_id]

    async def _granted(self, sandbox_id: str) -> Sequence[Rule]:
        if sandbox_id not in self._known:
            still = table.c.sandbox_id == sandbox_id, table.c.open_until > self.host.clock.now()
            # As a write, so that it cannot pass one that closes the destination.
            if await self.host.records.read(lambda c: approvals.latest(c, *still)):
                for approval in await self.host.records.write(lambda c: approvals.where(c, *still)):
                    self._note(approval)
            self._known.add(sandbox_id)
        mine = self._open.get(sandbox_id, {}).values()
        return [
            rule for approval in mine for each in approval.allow for rule in rules_for(Target.parse(each))
        ]

    async def _close_overdue(self) -> float | None:
        for approval in [each for mine in self._open.values() for each in mine.values()]:
            if (approval.open_until or 0) <= self.host.clock.now():
                del self._open[approval.sandbox_id][approval.id]
                await self.refresh(approval.sandbox_id)
        ends = [each.open_until or 0 for mine in self._open.values() for each in mine.values()]
        return min(ends, default=None)

    async def _hold(self, sandbox_id: str, target: Target) -> bool:
        store = self.host.use(ApprovalStore)
        try:
            approval = await self.host.tasks.shielded(self._join(sandbox_id, str(target)))
        except LimitError:
            return False
        if approval is None or (approval := await store.decided(approval.id)).status is not Status.APPROVED:
            return False

        def use(connection: sa.Connection) -> None:
            if unused := approvals.latest(connection, table.c.id == approval.id, _UNUSED):
                store.change(connection, unused, "approval_delivered", delivered_at=self.host.clock.now())

        await self.host.records.write(use)
        return True

    async def _join(self, sandbox_id: str, target: str) -> ApprovalRecord | None:
        """Find the open approval for this destination, or make one. Repeated connections share it."""
        host = self.host
        same = (
            table.c.sandbox_id == sandbox_id,
            table.c.kind == ApprovalKind.CONNECTION,
            table.c.key == target,
        )
        usable = PENDING | (_UNUSED & (table.c.decided_at > host.clock.now() - _ONCE_SECONDS))
        async with host.locks[f"ask/{sandbox_id}"]:
            if found := await host.records.read(lambda c: approvals.latest(c, *same, usable)):
                return found
            if (slot := host.slots.get(sandbox_id)) is None:
                return None
            ask = Ask(question=f"Allow a connection to {target}?")
            last = await host.records.read(lambda c: approvals.latest(c, *same))
            fields: dict[str, Any] = {"key": target, "allow": [target]}
            if last and last.undone:
                fields |= {"previous_id": last.id, "may_have_run": True}
            new = await asking.draft(host, slot.record, ApprovalKind.CONNECTION, ask, **fields)
            async with host.slots.locked(sandbox_id) as slot:
                return await asking.put(host, new) if slot.record.instance_id else None
