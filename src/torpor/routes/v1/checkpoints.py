"""Taking, listing and deleting checkpoints."""

from __future__ import annotations

from pydantic import Field

from torpor.core.lifecycle import history
from torpor.records import checkpoints
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.spec import Name
from torpor.routes.access import Read, Run
from torpor.routes.common import Body, make_router
from torpor.routes.views import CheckpointView, checkpoint_view

router = make_router("checkpoints")


class TakeCheckpoint(Body):
    name: Name | None = Field(default=None, description="A named checkpoint outlives its sandbox.")
    memory: bool = True


@router.post("/sandboxes/{sandbox}/checkpoints")
async def take_checkpoint(call: Run, sandbox: str, body: TakeCheckpoint | None = None) -> CheckpointView:
    """Save a sandbox's files and, unless `memory` is false, its running processes."""
    found, options = await call.sandbox(sandbox), vars(body or TakeCheckpoint())
    made = await call.once(
        CheckpointRecord, lambda r: history.checkpoint(call.host, found.id, **options, receipt=r)
    )
    return checkpoint_view(made)


@router.get("/sandboxes/{sandbox}/checkpoints")
async def list_history(call: Read, sandbox: str) -> list[CheckpointView]:
    """List a sandbox's own checkpoints and those that it descends from, oldest first."""
    return [checkpoint_view(each) for each in await history.of(call.host, await call.sandbox(sandbox))]


@router.delete("/sandboxes/{sandbox}/checkpoints/{checkpoint}")
async def delete_own_checkpoint(call: Run, sandbox: str, checkpoint: str) -> CheckpointView:
    """Delete a checkpoint of this sandbox. One that it only descends from counts as not found."""
    owner = (await call.sandbox(sandbox)).id
    gone = await call.once(
        CheckpointRecord, lambda r: history.delete(call.host, call.project_id, checkpoint, r, owner=owner)
    )
    return checkpoint_view(gone)


@router.get("/checkpoints")
async def list_named_checkpoints(call: Read) -> list[CheckpointView]:
    """List the project's named checkpoints.

    Those that guests took are left out, since their names count only in their own sandboxes.
    """
    named = checkpoints.table.c.project_id == call.project_id, checkpoints.SHARED_NAME
    return [
        checkpoint_view(each) for each in await call.host.records.read(lambda c: checkpoints.where(c, *named))
    ]


@router.get("/checkpoints/{checkpoint}")
async def get_checkpoint(call: Read, checkpoint: str) -> CheckpointView:
    """Describe a checkpoint."""
    return checkpoint_view(await history.find(call.host, call.project_id, checkpoint))


@router.delete("/checkpoints/{checkpoint}")
async def delete_checkpoint(call: Run, checkpoint: str) -> CheckpointView:
    """Delete a checkpoint by id or name. A name that several checkpoints have is refused."""
    gone = await call.once(
        CheckpointRecord, lambda r: history.delete(call.host, call.project_id, checkpoint, r)
    )
    return checkpoint_view(gone)
