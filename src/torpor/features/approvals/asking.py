"""Records a question, in the transaction that puts its sandbox to sleep."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import sqlalchemy as sa

from torpor import faults
from torpor.core import principal
from torpor.core.host import Host, operation
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.ids import new_id
from torpor.core.lifecycle import calls, commits, resting
from torpor.core.lifecycle.attaching import locked_for
from torpor.core.moves import Move
from torpor.core.slots import Slot
from torpor.features.approvals import guards
from torpor.features.approvals.asks import Ask
from torpor.features.approvals.store import ApprovalStore
from torpor.records import approvals, checkpoints
from torpor.records.approvals import ApprovalKind, ApprovalRecord
from torpor.records.database import after_commit
from torpor.records.sandboxes import SandboxRecord, State
from torpor.units import MIB

KEPT_CHECKPOINTS = 5  # an agent may ask hundreds of times, and each holds all of its memory


@dataclasses.dataclass(frozen=True)
class Draft:
    """An approval that is not yet on record, with the files and output that its reviewer will see."""

    approval: ApprovalRecord
    exhibits: dict[int, bytes]


async def draft(
    host: Host, record: SandboxRecord, kind: ApprovalKind, ask: Ask, output: str = "", **fields: Any
) -> Draft:
    """Prepare an approval, with copies of its guarded files. The sandbox is woken only if there are any."""
    store, who = host.use(ApprovalStore), principal.current.get()
    await host.records.read(lambda connection: store.refuse_too_many(connection, record.id))
    copies = await guards.copy(await calls.channel(host, record.id, "ask"), ask.guard) if ask.guard else []
    now, expires_in = host.clock.now(), ask.expires_in or store.settings.approval_expiry
    expires_at = None if expires_in is None else now + expires_in
    approval = ApprovalRecord(
        id=new_id("ap"),
        project_id=record.project_id,
        sandbox_id=record.id,
        kind=kind,
        question=ask.question,
        action=ask.action,
        action_text=ask.action_text,
        binding=ask.binding(),
        guards=[guard for guard, _ in copies],
        asked_by=who.name if who else "guest",
        created_at=now,
        expires_at=expires_at,
        due_at=expires_at,
        **fields,
    )
    exhibits = {position: content for position, (_, content) in enumerate(copies)}
    return Draft(approval, exhibits | {approvals.OUTPUT: output.encode()})


async def put(host: Host, new: Draft) -> ApprovalRecord:
    """Record the question, and leave the sandbox as it is. The caller holds the sandbox's lock."""
    return await host.records.write(lambda c: host.use(ApprovalStore).add(c, new.approval, new.exhibits))


async def sleep_on(
    host: Host, slot: Slot, what: Draft | ApprovalRecord, receipt: Receipt[str] = no_receipt
) -> None:
    """Take a checkpoint and put the sandbox to sleep for an approval. The caller holds its lock.

    If that fails, a draft leaves no trace.
    """
    approval = what.approval if isinstance(what, Draft) else what

    def first(connection: sa.Connection) -> None:
        if isinstance(what, Draft):
            host.use(ApprovalStore).add(connection, what.approval, what.exhibits)

    def last(connection: sa.Connection, record: SandboxRecord) -> None:
        point = {"checkpoint_id": record.checkpoint_id}
        connection.execute(approvals.table.update().where(approvals.table.c.id == approval.id), point)
        _keep_checkpoint(host, connection, record)
        receipt(connection, approval.id)

    data = {"why": "approval", "approval": approval.id}
    await resting.rest(
        host,
        slot,
        State.SLEEPING,
        wake_at=slot.record.wake_at,
        for_job=slot.record.wakes_for_job,
        data=data,
        first=first,
        receipt=last,
    )
    faults.point("approval-asked")


def _keep_checkpoint(host: Host, connection: sa.Connection, record: SandboxRecord) -> None:
    table = checkpoints.table
    head = table.c.id == record.checkpoint_id, table.c.kind == checkpoints.CheckpointKind.PAUSE
    connection.execute(table.update().where(*head), {"kind": checkpoints.CheckpointKind.ASK})
    mine = checkpoints.where(
        connection, table.c.sandbox_id == record.id, table.c.kind == checkpoints.CheckpointKind.ASK
    )
    # The newest stays whatever its size, and those before it while together they fit in `disk_mb`.
    sizes = itertools.accumulate(each.held_bytes for each in reversed(mine[-KEPT_CHECKPOINTS:-1]))
    kept = 1 + sum(size <= record.spec.disk_mb * MIB for size in sizes)
    if len(mine) > kept:
        old = table.c.id.in_([each.id for each in mine[:-kept]])
        connection.execute(table.update().where(old), {"kind": checkpoints.CheckpointKind.AUTO})
        gone = commits.collect(host, connection, old)

        def remove() -> None:
            host.tasks.spawn(commits.remove_files(host, gone))

        after_commit(connection, remove)


@operation
async def ask(host: Host, sandbox_id: str, question: Ask, *, receipt: Receipt[str] = no_receipt) -> str:
    """Ask a question through the API, and put the sandbox to sleep. Returns the approval's id."""
    async with locked_for(host, sandbox_id, Move.SLEEP) as slot:
        record = slot.record
    new = await draft(host, record, ApprovalKind.OUTSIDE, question)
    async with locked_for(host, sandbox_id, Move.SLEEP) as slot:
        await sleep_on(host, slot, new, receipt)
    return new.approval.id
