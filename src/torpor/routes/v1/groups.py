"""Groups: sandboxes that reach one another by name, and that are saved and copied together."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Literal

from pydantic import BaseModel, Field

from torpor.core import permissions
from torpor.features.groups import forking, history, membership, moves
from torpor.features.groups.membership import Roster
from torpor.records import groups
from torpor.records.groups import GroupCheckpointRecord, table
from torpor.records.sandboxes import State, Tier
from torpor.records.spec import Labels, Name, Seconds
from torpor.routes.access import Call, Read, Run
from torpor.routes.common import Body, Cursor, PageSize, make_router, paged
from torpor.routes.views import ByAgent, SandboxView, sandbox_view

router = make_router("groups")


class CreateGroup(Body):
    name: Name | None = None
    labels: Labels = {}


class PauseGroup(Body):
    tier: Tier = Tier.MEMORY


class CheckpointGroup(Body):
    name: Name | None = None


class RollBackGroup(Body):
    checkpoint: str = Field(max_length=1024, description="An id or a name.")


class ForkGroup(Body):
    count: int = Field(default=1, ge=1, le=forking.MAX_SANDBOXES)
    labels: Labels = Field(default={}, description="For each new group and each of its members.")
    ttl: Seconds | None = Field(default=None, description="For each new member.")


class GroupView(BaseModel):
    id: str
    name: str | None
    state: Literal["running", "paused", "terminated"] = Field(
        description="`paused` if a member is, and none runs or sleeps."
    )
    labels: dict[str, str]
    source_id: str | None
    created_at: float
    by_agent: ByAgent
    sandboxes: dict[str, SandboxView] = Field(description="Its members, by alias.")


class GroupPage(BaseModel):
    items: list[GroupView]
    next: int | None = Field(description="Pass it as `after` for the next page. Null on the last.")


class GroupCheckpointView(BaseModel):
    id: str
    group_id: str
    name: str | None
    kind: str
    checkpoints: dict[str, str] = Field(description="The id of each member's checkpoint, by alias.")
    created_at: float
    by_agent: ByAgent


async def _view(call: Call, roster: Roster) -> GroupView:
    group, states = roster.group, {each.state for each in roster.members}
    paused = State.PAUSED in states and not states & {State.RUNNING, State.SLEEPING}
    state = "terminated" if group.terminated_at is not None else "paused" if paused else "running"
    members = {
        groups.member(each).alias: sandbox_view(call.host, each)
        async for each in permissions.compared(roster.members)
    }
    shown = {"state": state, "sandboxes": members, "by_agent": group.agent_id is not None}
    return GroupView.model_validate(vars(group) | shown)


def _checkpoint_view(record: GroupCheckpointRecord) -> GroupCheckpointView:
    points = {alias: each.checkpoint_id for alias, each in record.members.items()}
    shown = {"checkpoints": points, "by_agent": record.agent_id is not None}
    return GroupCheckpointView.model_validate(vars(record) | shown)


async def _move(call: Call, group: str, move: Callable[..., Awaitable[Roster]]) -> GroupView:
    found = await membership.find(call.host, call.project_id, group)
    return await _view(call, await call.once(Roster, lambda r: move(call.host, found, receipt=r)))


@router.post("/groups")
async def create_group(call: Run, body: CreateGroup | None = None) -> GroupView:
    """Create an empty group. A sandbox joins it when it is created with `group`."""
    name, labels = (body := body or CreateGroup()).name, body.labels
    made = await call.once(Roster, lambda r: membership.create(call.host, call.project_id, name, labels, r))
    return await _view(call, made)


@router.get("/groups")
async def list_groups(call: Read, after: Cursor = 0, limit: PageSize = 100) -> GroupPage:
    """List the groups that have not been terminated, a page at a time, oldest first."""
    wanted = table.c.project_id == call.project_id, table.c.terminated_at.is_(None), table.c.number > after
    found, last = paged(
        await call.host.records.read(
            lambda c: membership.rosters(c, groups.where(c, *wanted, limit=limit + 1))
        ),
        limit,
    )
    items = [await _view(call, each) for each in found]
    return GroupPage(items=items, next=last.group.number if last else None)


@router.get("/groups/{group}")
async def get_group(call: Read, group: str) -> GroupView:
    """Describe a group and its members, without waking them."""
    return await _view(call, await membership.find_any(call.host, call.project_id, group))


@router.delete("/groups/{group}")
async def terminate_group(call: Run, group: str) -> GroupView:
    """End a group and all of its members for good."""
    return await _move(call, group, moves.terminate)


@router.post("/groups/{group}/pause")
async def pause_group(call: Run, group: str, body: PauseGroup | None = None) -> GroupView:
    """Freeze and save all members, until the group is resumed."""
    return await _move(call, group, functools.partial(moves.pause, **vars(body or PauseGroup())))


@router.post("/groups/{group}/resume")
async def resume_group(call: Run, group: str) -> GroupView:
    """Resume all members where they left off, with their connections to one another."""
    return await _move(call, group, moves.resume)


@router.post("/groups/{group}/rollback")
async def roll_back_group(call: Run, group: str, body: RollBackGroup) -> GroupView:
    """Return all members to a checkpoint of the group. The present moment is first saved as another."""
    return await _move(call, group, functools.partial(history.rollback, reference=body.checkpoint))


@router.post("/groups/{group}/fork")
async def fork_group(call: Run, group: str, body: ForkGroup | None = None) -> list[GroupView]:
    """Make independent running copies of a group, all from one moment."""
    found, options = await membership.find(call.host, call.project_id, group), vars(body or ForkGroup())
    forks = await call.once(list[Roster], lambda r: forking.fork(call.host, found, **options, receipt=r))
    return [await _view(call, each) for each in forks]


@router.post("/groups/{group}/checkpoints")
async def checkpoint_group(call: Run, group: str, body: CheckpointGroup | None = None) -> GroupCheckpointView:
    """Save all members at one moment."""
    found, name = await membership.find(call.host, call.project_id, group), body.name if body else None
    return _checkpoint_view(
        await call.once(
            GroupCheckpointRecord, lambda r: history.checkpoint(call.host, found, name=name, receipt=r)
        )
    )


@router.get("/groups/{group}/checkpoints")
async def list_group_checkpoints(call: Read, group: str) -> list[GroupCheckpointView]:
    """List a group's checkpoints, oldest first."""
    found = await membership.find_any(call.host, call.project_id, group)
    return list(map(_checkpoint_view, await history.of(call.host, found.group.id)))


@router.delete("/groups/{group}/checkpoints/{checkpoint}")
async def delete_group_checkpoint(call: Run, group: str, checkpoint: str) -> GroupCheckpointView:
    """Delete a checkpoint of a group, and with it those of the members."""
    found = await membership.find(call.host, call.project_id, group)
    return _checkpoint_view(
        await call.once(
            GroupCheckpointRecord, lambda r: history.delete(call.host, found, checkpoint, receipt=r)
        )
    )
