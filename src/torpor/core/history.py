"""Taking, finding and deleting checkpoints."""

from __future__ import annotations

import sqlalchemy as sa

from torpor.core import commits, resting, saving
from torpor.core.attaching import moving
from torpor.core.commits import Change, commit
from torpor.core.host import Host, operation
from torpor.core.launching import checkpoint_not_found
from torpor.core.moves import Move
from torpor.core.receipts import Receipt, no_receipt
from torpor.errors import ConflictError
from torpor.records import checkpoints, sandboxes
from torpor.records.checkpoints import CheckpointRecord, Kind, table
from torpor.records.database import freeing_space
from torpor.records.sandboxes import SandboxRecord, State


@operation
async def checkpoint(
    host: Host,
    sandbox_id: str,
    *,
    name: str | None = None,
    memory: bool = True,
    kind: Kind = Kind.MANUAL,
    receipt: Receipt[CheckpointRecord] = no_receipt,
) -> CheckpointRecord:
    async with moving(host, sandbox_id, Move.CHECKPOINT) as slot:
        await host.records.read(
            lambda connection: checkpoints.refuse_taken_name(connection, sandbox_id, name)
        )
        await resting.ensure_saved(host, slot)
        async with saving.draft(host, slot.record, kind, name, memory=memory) as new:
            made = await saving.capture(host, slot, new)
            # One that does not run goes on standing on the checkpoint that it will run from.
            # So does one that would recover from it, if the new one has no processes.
            moves_on = slot.record.state is State.RUNNING and (made.memory or not slot.record.spec.recover)
            head = made.id if moves_on else slot.record.checkpoint_id
            data = {"checkpoint": made.id, "name": name, "memory": made.memory}
            change = Change(slot, "checkpointed", data, adds=[made], checkpoint_id=head)
            await commit(host, change, receipt=lambda connection, _: receipt(connection, made))
    return await host.records.read(lambda connection: checkpoints.get(connection, made.id)) or made


async def of(host: Host, record: SandboxRecord) -> list[CheckpointRecord]:
    return await host.records.read(lambda connection: checkpoints.history(connection, record))


async def find(host: Host, project_id: str, reference: str) -> CheckpointRecord:
    """The project's checkpoint with this id, or its newest with this name."""
    conditions = table.c.project_id == project_id, table.c.kind.not_in(checkpoints.UNLISTED)

    def look(connection: sa.Connection) -> list[CheckpointRecord]:
        by_id = checkpoints.where(connection, table.c.id == reference, *conditions)
        return by_id or checkpoints.where(connection, table.c.name == reference, *conditions)

    if reference.isascii() and reference.isprintable() and (found := await host.records.read(look)):
        return found[-1]
    raise checkpoint_not_found(reference)


async def find_own(host: Host, record: SandboxRecord, reference: str) -> CheckpointRecord:
    """Like `find`, among the checkpoints that the sandbox took or descends from."""
    mine = await of(host, record)
    found = [each for each in mine if each.id == reference] or [
        each for each in mine if each.name == reference
    ]
    if found:
        return found[-1]
    foreign = await find(host, record.project_id, reference)
    raise ConflictError(
        f"checkpoint {foreign.id} is from another sandbox's history; create a new sandbox from it instead",
        code="checkpoint_foreign",
        sandbox_id=record.id,
    )


async def delete(
    host: Host, project_id: str, reference: str, receipt: Receipt[CheckpointRecord] = no_receipt
) -> CheckpointRecord:
    """Its files stay for as long as another sandbox's state stands on them."""
    target = await find(host, project_id, reference)
    standing = sandboxes.table.c.checkpoint_id == target.id, sandboxes.table.c.state != State.TERMINATED

    def write(connection: sa.Connection) -> list[CheckpointRecord]:
        if (now := checkpoints.get(connection, target.id)) is None or now.kind is Kind.DELETED:
            raise checkpoint_not_found(target.id)
        for sandbox in sandboxes.where(connection, *standing):
            if sandbox.saved:
                raise ConflictError(
                    f"checkpoint {target.id} holds the present state of sandbox {sandbox.id}, which is "
                    f"{sandbox.state}; let that run again or terminate it first",
                    code="checkpoint_in_use",
                    sandbox_id=sandbox.id,
                )
        checkpoints.update(connection, target.id, kind=Kind.DELETED, name=None)
        # Its owner has asked for the space, and so gives up coming back to it after a failure.
        for sandbox in sandboxes.where(connection, *standing, sandboxes.table.c.id == target.sandbox_id):
            if not sandbox.spec.recover and (host.fleet is None or sandbox.host == host.name):
                moved.append(sandbox.id)
        host.events.add(
            connection, target.project_id, target.sandbox_id, "checkpoint_deleted", {"checkpoint": target.id}
        )
        receipt(connection, target)
        return commits.collect(host, connection, table.c.id == target.id)

    async def run() -> None:
        await commits.remove_files(host, await host.records.write(write))
        for sandbox_id in moved:
            async with host.slots.locked(sandbox_id) as slot:
                now = await host.records.read(lambda connection: checkpoints.get(connection, target.id))
                if now and slot.record.checkpoint_id == target.id and not slot.record.saved:
                    await commit(host, Change(slot, None, checkpoint_id=now.parent_id), wait_for_files=True)

    moved: list[str] = []
    with freeing_space():
        await host.tasks.whole(run())
    return target
