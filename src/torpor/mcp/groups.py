"""Tools for groups: sandboxes that reach one another by name, and are saved and copied together."""

from typing import Annotated, Any

from mcp.server.mcpserver import Context
from pydantic import Field

from torpor import AsyncGroup, GroupInfo, TorporError
from torpor.mcp.toolbox import client_of, tool
from torpor.sdk.group_values import group_info
from torpor.sdk.values import segment

_LISTED_GROUPS, _LISTED_CHECKPOINTS = 20, 100

GroupRef = Annotated[str, Field(description="The group's name or id.")]


async def find_group(ctx: Context, reference: str) -> AsyncGroup:
    client = client_of(ctx)
    return AsyncGroup(client, await client.json("GET", f"/groups/{segment(reference)}"))


def _summary(info: GroupInfo) -> dict[str, Any]:
    shown = ("id", "name", "state", "source_id", "by_agent")
    members = {alias: {"id": each.id, "state": each.state} for alias, each in info.sandboxes.items()}
    found = {field: value for field in shown if (value := getattr(info, field)) is not None}
    return found | {"sandboxes": members}


@tool()
async def create_group(
    ctx: Context,
    name: Annotated[
        str | None, Field(description="Letters, digits, dots and dashes. Give one to find it again.")
    ] = None,
) -> dict[str, Any]:
    """Create an empty group, or return the one that already has this name.

    Add members with create_sandbox. They reach one another over TCP by alias, as in `psql -h db`.
    """
    try:
        return _summary(group_info(await client_of(ctx).json("POST", "/groups", {"name": name})))
    except TorporError as error:
        if name is None or error.code != "name_taken":
            raise
        return _summary((await find_group(ctx, name)).last_info)


@tool(read_only=True)
async def list_groups(
    ctx: Context, after: Annotated[int, Field(description="`next` from the previous reply.")] = 0
) -> dict[str, Any]:
    """List groups, each with its members by alias. It wakes none."""
    page = await client_of(ctx).json("GET", "/groups", params={"limit": _LISTED_GROUPS, "after": after})
    return {"groups": [_summary(group_info(each)) for each in page["items"]], "next": page["next"]}


@tool()
async def checkpoint_group(ctx: Context, group: GroupRef, name: str | None = None) -> dict[str, Any]:
    """Save all members at one moment, with the connections between them."""
    made = await (await find_group(ctx, group)).checkpoint(name)
    return {"id": made.id, "name": made.name}


@tool(read_only=True)
async def list_group_checkpoints(ctx: Context, group: GroupRef) -> dict[str, Any]:
    """List the latest checkpoints that the group can roll back to, oldest first."""
    found = (await (await find_group(ctx, group)).checkpoints())[-_LISTED_CHECKPOINTS:]
    shown = ("id", "name", "kind", "created_at")
    return {"checkpoints": [{field: getattr(each, field) for field in shown} for each in found]}


@tool(destructive=True)
async def rollback_group(
    ctx: Context, group: GroupRef, checkpoint: Annotated[str, Field(description="Its name or id.")]
) -> dict[str, Any]:
    """Put all members back as they were at a checkpoint of the group.

    The present state is first saved as a checkpoint of the kind `undo`.
    """
    return _summary(await (await find_group(ctx, group)).rollback(checkpoint))


@tool()
async def fork_group(
    ctx: Context, group: GroupRef, count: Annotated[int, Field(ge=1, le=16)] = 1
) -> dict[str, Any]:
    """Make independent running copies of a whole group. In a copy, each alias is the copy's own member."""
    return {"forks": [_summary(each.last_info) for each in await (await find_group(ctx, group)).fork(count)]}


@tool(destructive=True)
async def terminate_group(ctx: Context, group: GroupRef) -> dict[str, Any]:
    """Delete a group and all of its members, for good."""
    return _summary(await (await find_group(ctx, group)).terminate())
