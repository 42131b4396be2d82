"""Marks approvals as undone in a recovery, so that one which was delivered never runs its command twice."""

from __future__ import annotations

import asyncio

import sqlalchemy as sa

from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.ids import new_id
from torpor.errors import ConflictError, UnavailableError
from torpor.features.approvals.store import ApprovalStore
from torpor.features.recovery import unrecorded
from torpor.features.recovery.journal import perform
from torpor.records import approvals
from torpor.records.approvals import ApprovalKind, table
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.journal import EffectState, effects
from torpor.records.sandboxes import SandboxRecord

_ENDING_SECONDS = 30
_KILL = """
while found=$(grep -lszx "TORPOR_APPROVAL=$1" /proc/[0-9]*/environ | cut -d/ -f3); [ -n "$found" ]; do
    kill -9 $found
done
"""


def _inside(record: SandboxRecord) -> tuple[sa.ColumnElement[bool], ...]:
    """Select the approvals that were delivered to `torpor ask` in the sandbox's present generation."""
    return (
        table.c.sandbox_id == record.id,
        table.c.kind == ApprovalKind.INSIDE,
        table.c.generation == record.generation,
    )


def _running_at(moment: float) -> sa.ColumnElement[bool]:
    return (table.c.delivered_at < moment) & (table.c.finished_at.is_(None) | (table.c.finished_at >= moment))


async def _interrupt(guest: Guest, approval_ids: list[str]) -> None:
    try:
        await guest.channel.call("asks.interrupt", {"approvals": approval_ids})
    except ConflictError as error:
        if error.code != "agent_too_old":
            raise
        for each in approval_ids:  # its `torpor ask` cannot ask again, and exits as its command does
            spec = {"id": new_id("p"), "command": ["sh", "-c", _KILL, "sh", each], "user": "root"}
            await perform(guest.channel, "process.start", {"spec": spec, "follow": True}, None)


class ApprovalRewinds(Feature):
    def rewinding(
        self, connection: sa.Connection, record: SandboxRecord, checkpoint: CheckpointRecord | None
    ) -> None:
        moment, head = (checkpoint.created_at, checkpoint.id) if checkpoint else (0, "")
        # The second test needs no clock, and the host that took the checkpoint may have had another.
        later = (table.c.delivered_at >= moment) | (table.c.checkpoint_id == head)
        lost = approvals.where(connection, *_inside(record), ~table.c.undone, later)
        # A command that the checkpoint holds can go on from there, unless the sandbox has sent anything.
        sent = sa.exists().where(effects.c.sandbox_id == record.id, effects.c.use != EffectState.RESERVED)
        if held := approvals.where(connection, *_inside(record), _running_at(moment), ~later, sent):
            unrecorded.forbid_repeats(connection, record.id)  # it runs for a moment before it is ended
        elif approvals.unbound_yes_at(connection, record.id) is not None:
            unrecorded.forbid_repeats(connection, record.id)
        for approval in lost + held:
            ending = {"finished_at": approval.finished_at or self.host.clock.now(), "open_until": None}
            self.host.use(ApprovalStore).change(connection, approval, None, undone=True, **ending)
        let_through = table.c.sandbox_id == record.id, table.c.kind == ApprovalKind.CONNECTION
        connection.execute(
            table.update().where(*let_through, table.c.delivered_at >= moment), {"undone": True}
        )

    async def rewound(self, record: SandboxRecord, guest: Guest, checkpoint: CheckpointRecord | None) -> None:
        held = *_inside(record), table.c.undone, _running_at(checkpoint.created_at if checkpoint else 0)
        if found := await self.host.records.read(lambda connection: approvals.where(connection, *held)):
            try:
                async with asyncio.timeout(_ENDING_SECONDS):
                    await _interrupt(guest, [each.id for each in found])
            except TimeoutError:
                message = "its agent did not end an approved command that may have run"
                raise UnavailableError(message, code="agent_silent") from None
