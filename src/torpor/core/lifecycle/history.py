"""Taking, finding and deleting checkpoints."""

from __future__ import annotations

import sqlalchemy as sa

from torpor.core import permissions, principal
from torpor.core.host import Host, operation
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.ids import looks_like_id
from torpor.core.lifecycle import commits, readying, resting, saving
from torpor.core.lifecycle.attaching import locked_for
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.lifecycle.launching import checkpoint_not_found
from torpor.core.moves import Move
from torpor.errors import ConflictError, InvalidError, NotFoundError
from torpor.records import checkpoints, sandboxes
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord, table
from torpor.records.database import freeing_space
from torpor.records.sandboxes import SandboxRecord, State


@operation
async def checkpoint(
    host: Host,
    sandbox_id: str,
    *,
    name: str | None = None,
    memory: bool = True,
    kind: CheckpointKind = CheckpointKind.MANUAL,
    receipt: Receipt[CheckpointRecord] = no_receipt,
) -> CheckpointRecord:
    async with locked_for(host, sandbox_id, Move.CHECKPOINT) as slot:
        if name is not None:
            await require_name(host, slot.record.project_id, name)
        await host.records.read(
            lambda connection: checkpoints.refuse_taken_name(connection, sandbox_id, name)
        )
        await resting.ensure_saved(host, slot)
        async with saving.draft(host, slot.record, kind, name, memory=memory) as new:
            made = await saving.capture(host, slot, new)
            # A sandbox that is not running keeps the head that it will resume from.
            # So does one with `recover`, if the new checkpoint has no memory to recover from.
            moves_on = slot.record.state is State.RUNNING and (made.memory or not slot.record.spec.recover)
            head = made.id if moves_on else slot.record.checkpoint_id
            data = {"checkpoint": made.id, "name": name, "memory": made.memory}
            change = Change(slot, "checkpointed", data, adds=[made], checkpoint_id=head)
            await commit(host, change, receipt=lambda connection, _: receipt(connection, made))
        with host.ready.recycling():
            await readying.prepare_start(host, made)
    return await host.records.read(lambda connection: checkpoints.get(connection, made.id)) or made


async def of(host: Host, record: SandboxRecord) -> list[CheckpointRecord]:
    return await host.records.read(lambda connection: checkpoints.history(connection, record))


async def require_name(host: Host, project_id: str, name: str) -> None:
    """Refuse a name under which a new checkpoint could be mistaken for another."""
    if looks_like_id("cp", name):
        raise InvalidError(f"{name!r} has the form of a checkpoint's id; choose another", code="invalid_name")
    if principal.agent():
        named = table.c.project_id == project_id, table.c.name == name, checkpoints.SHARED_NAME
        for each in await host.records.read(lambda connection: checkpoints.where(connection, *named)):
            principal.require_agent_made(each.agent_id, f"a checkpoint named {name!r}", "take the name from")


async def _matching(
    host: Host, project_id: str, reference: str, owner: str | None = None
) -> list[CheckpointRecord]:
    """The checkpoint with this id, or else all with this name. With `owner`, only that sandbox's."""
    among = [table.c.project_id == project_id, table.c.kind.not_in(checkpoints.UNLISTED)]
    among += [table.c.sandbox_id == owner] if owner else []
    named = (table.c.name == reference) & (sa.true() if owner else checkpoints.SHARED_NAME)

    def look(connection: sa.Connection) -> list[CheckpointRecord]:
        by_id = checkpoints.where(connection, table.c.id == reference, *among)
        return by_id or checkpoints.where(connection, named, *among)

    if reference.isascii() and reference.isprintable() and (found := await host.records.read(look)):
        return found
    if owner:
        message = f"it has no checkpoint {reference[:80]!r} of its own; `torpor history` shows whose each is"
        raise NotFoundError(message, code="checkpoint_not_found", sandbox_id=owner)
    raise checkpoint_not_found(reference)


async def _choose(host: Host, namesakes: list[CheckpointRecord]) -> CheckpointRecord:
    """Choose among checkpoints of one name, and check that the caller may use the choice.

    The newest wins, but a guest's never hides one that a key made, nor an agent's an admin's.
    """
    found = max(
        namesakes,
        key=lambda each: (each.kind is not CheckpointKind.GUEST, each.agent_id is None, each.number),
    )
    await permissions.require_usable(host.records, found)
    return found


async def find(host: Host, project_id: str, reference: str) -> CheckpointRecord:
    """The project's checkpoint with this id, or its newest with this name."""
    return await _choose(host, await _matching(host, project_id, reference))


async def find_own(host: Host, record: SandboxRecord, reference: str) -> CheckpointRecord:
    """Like `find`, among the checkpoints that the sandbox took or descends from."""
    line = await of(host, record)
    named = [each for each in line if each.kind is not CheckpointKind.GUEST or each.sandbox_id == record.id]
    if found := [each for each in line if each.id == reference] or [
        each for each in named if each.name == reference
    ]:
        return await _choose(host, found)
    foreign = await find(host, record.project_id, reference)
    raise ConflictError(
        f"checkpoint {foreign.id} is from another sandbox's history; create a new sandbox from it instead",
        code="checkpoint_foreign",
        sandbox_id=record.id,
    )


async def delete(
    host: Host,
    project_id: str,
    reference: str,
    receipt: Receipt[CheckpointRecord] = no_receipt,
    *,
    owner: str | None = None,
) -> CheckpointRecord:
    """Delete a checkpoint. Its files stay while another sandbox depends on them.

    With `owner`, the reference names only that sandbox's checkpoints.
    """
    if len(found := await _matching(host, project_id, reference, owner)) > 1:
        ids = ", ".join(each.id for each in found[-9:])
        message = f"several checkpoints are named {reference}; give the sandbox too, or an id: {ids}"
        raise ConflictError(message, code="ambiguous_name")
    target = await _choose(host, found)
    principal.require_agent_made(target.agent_id, f"checkpoint {target.id}", "delete")
    standing = sandboxes.table.c.checkpoint_id == target.id, sandboxes.table.c.state != State.TERMINATED

    def write(connection: sa.Connection) -> list[CheckpointRecord]:
        if (now := checkpoints.get(connection, target.id)) is None or now.kind is CheckpointKind.DELETED:
            raise checkpoint_not_found(target.id)
        for sandbox in sandboxes.where(connection, *standing):
            if sandbox.saved:
                raise ConflictError(
                    f"checkpoint {target.id} holds the present state of sandbox {sandbox.id}, which is "
                    f"{sandbox.state}; let that run again or terminate it first",
                    code="checkpoint_in_use",
                    sandbox_id=sandbox.id,
                )
        checkpoints.update(connection, target.id, kind=CheckpointKind.DELETED, name=None)
        # Its owner has asked for the space, and so gives up coming back to it after a failure.
        for sandbox in sandboxes.where(connection, *standing, sandboxes.table.c.id == target.sandbox_id):
            if not sandbox.spec.recover and (not host.cluster.shared or sandbox.host == host.name):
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
        await host.tasks.shielded(run())
    return target
