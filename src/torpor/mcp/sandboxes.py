"""Tools for a sandbox's life, its ports and its approvals."""

from typing import Annotated, Any, Literal

from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from torpor import AsyncApproval, AsyncSandbox, ConflictError, SandboxInfo
from torpor.mcp.groups import find_group
from torpor.mcp.toolbox import SandboxRef, client_of, find, tool
from torpor.sdk.values import segment

_LISTED = 100
_SHOWN = (
    *("id", "name", "state", "image", "cpus", "memory_mb", "disk_mb", "egress", "expires_at"),
    *("reason", "source_id", "by_agent", "group_id", "alias", "ports"),
)
_SHOWN_UNLESS_EMPTY = ("secrets", "applied", "pending")

Limit = float | Literal["never"] | None


def _summary(info: SandboxInfo) -> dict[str, Any]:
    shown = {field: value for field in _SHOWN if (value := getattr(info, field)) is not None}
    return shown | {field: value for field in _SHOWN_UNLESS_EMPTY if (value := getattr(info, field))}


def _given(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


@tool()
async def create_sandbox(
    ctx: Context,
    name: Annotated[
        str | None, Field(description="Letters, digits, dots and dashes. Give one to find it again.")
    ] = None,
    image: Annotated[
        str,
        Field(description="`base` has Python; `dev` adds Node and gcc; `code-interpreter` adds pandas."),
    ] = "base",
    cpus: float = 1,
    memory_mb: int = 1024,
    disk_mb: int = 10240,
    env: dict[str, str] | None = None,
    egress: Annotated[list[str] | None, Field(description="Allow only these hosts. [] allows none.")] = None,
    secrets: Annotated[list[str] | None, Field(description="Names of secrets that your key may use.")] = None,
    group: Annotated[str | None, Field(description="The name or id of a group for it to join.")] = None,
    alias: Annotated[
        str | None, Field(description="Its host name for the other members. By default, its name.")
    ] = None,
    ports: Annotated[
        list[int] | None, Field(description="The ports that the other members may reach. By default, all.")
    ] = None,
) -> dict[str, Any]:
    """Create an isolated Linux computer, or return the one that already has this name.

    It keeps its files and running processes between conversations, and sleeps at no cost while unused.
    """
    group_id = None if group is None else (await find_group(ctx, group)).id
    body = _given(name=name, image=image, cpus=cpus, memory_mb=memory_mb, disk_mb=disk_mb, env=env)
    body |= _given(egress=egress, secrets=secrets, group=group_id, alias=alias, ports=ports)
    reply = await client_of(ctx).json("POST", "/sandboxes", body | _given(if_exists=name and "get"))
    info = SandboxInfo.from_json(reply)
    if group_id not in (None, info.group_id):
        raise ToolError(
            f"A sandbox named {name!r} exists outside that group, and only a new sandbox can join one. "
            "Give another name, and the host name that you want as alias."
        )
    return _summary(info) | _given(created=reply.get("created"))


@tool(destructive=True)
async def update(
    ctx: Context,
    sandbox: SandboxRef,
    name: str | None = None,
    cpus: float | None = None,
    memory_mb: Annotated[int | None, Field(description="Less than is in use kills processes.")] = None,
    disk_mb: int | None = None,
    env: Annotated[
        dict[str, str | None] | None,
        Field(description="Variables to set for new commands. The others stay, and null removes one."),
    ] = None,
    secrets: Annotated[
        list[str] | None, Field(description="The names of all the secrets that it should have.")
    ] = None,
    ttl: Annotated[Limit, Field(description="Seconds from now until it is terminated.")] = None,
    idle_timeout: Annotated[Limit, Field(description="Idle seconds until it sleeps.")] = None,
) -> dict[str, Any]:
    """Change the given settings of a sandbox. Its files and processes stay.

    The reply lists those that are in effect in `applied`. Those in `pending` wait for a call of restart.
    """
    found = await find(ctx, sandbox)
    changes = _given(name=name, cpus=cpus, memory_mb=memory_mb, disk_mb=disk_mb, secrets=secrets)
    for setting, limit in _given(ttl=ttl, idle_timeout=idle_timeout).items():
        changes[setting] = None if limit == "never" else limit
    if env is not None:
        merged = {**found.last_info.env, **env}
        changes["env"] = {key: value for key, value in merged.items() if value is not None}
    if not changes:
        raise ToolError("Give at least one setting to change.")
    return _summary(await found.update(**changes))


@tool(destructive=True)
async def restart(ctx: Context, sandbox: SandboxRef) -> dict[str, Any]:
    """Boot a sandbox afresh with its files, to apply `pending` settings or after it has failed.

    Every process ends, run_code loses its variables, and only services start again.
    """
    found = await find(ctx, sandbox)
    if (state := found.last_info.state) in ("paused", "stopped"):
        raise ConflictError(f"its state is {state}", code=f"sandbox_{state}", sandbox_id=found.id)
    if state != "failed":
        await found.stop()
    info = await found.start()
    return _summary(info) | _given(warning=info.warning if state == "failed" else None)  # the files' age


@tool(read_only=True)
async def list_sandboxes(
    ctx: Context, after: Annotated[int, Field(description="`next` from the previous reply.")] = 0
) -> dict[str, Any]:
    """List sandboxes, including those from earlier conversations. It wakes none."""
    page = await client_of(ctx).json("GET", "/sandboxes", params={"limit": _LISTED, "after": after})
    return {
        "sandboxes": [_summary(SandboxInfo.from_json(each)) for each in page["items"]],
        "next": page["next"],
    }


@tool()
async def checkpoint(
    ctx: Context,
    sandbox: SandboxRef,
    name: Annotated[str | None, Field(description="A named checkpoint outlives the sandbox.")] = None,
) -> dict[str, Any]:
    """Save the sandbox's files and running processes as they are now. Do this before a risky step.

    You can roll back only a sandbox that has `by_agent`. In one that the user made, take the step in a fork.
    """
    made = await (await find(ctx, sandbox)).checkpoint(name)
    return {"id": made.id, "name": made.name}


@tool(read_only=True)
async def list_checkpoints(ctx: Context, sandbox: SandboxRef) -> dict[str, Any]:
    """List the latest checkpoints that the sandbox can roll back to, oldest first."""
    found = (await (await find(ctx, sandbox)).checkpoints())[-_LISTED:]
    return {
        "checkpoints": [
            {"id": each.id, "name": each.name, "kind": each.kind, "created_at": each.created_at}
            for each in found
        ]
    }


@tool(destructive=True)
async def rollback(
    ctx: Context, sandbox: SandboxRef, checkpoint: Annotated[str, Field(description="Its name or id.")]
) -> dict[str, Any]:
    """Put the files and processes back as they were at a checkpoint.

    The present state is first saved as a checkpoint of the kind `undo`. Effects outside the sandbox stay.
    """
    return _summary(await (await find(ctx, sandbox)).rollback(checkpoint))


@tool()
async def fork(
    ctx: Context, sandbox: SandboxRef, count: Annotated[int, Field(ge=1, le=16)] = 1
) -> dict[str, Any]:
    """Make independent running copies, to try several approaches. Promote the best and terminate the rest."""
    return {"forks": [_summary(each.last_info) for each in await (await find(ctx, sandbox)).fork(count)]}


@tool(destructive=True)
async def promote(
    ctx: Context, sandbox: Annotated[str, Field(description="The fork's id.")]
) -> dict[str, Any]:
    """Replace the state of a fork's source with the fork's. The source keeps its name; the fork ends."""
    source: AsyncSandbox = await (await find(ctx, sandbox)).promote()
    return _summary(source.last_info)


@tool()
async def sleep(
    ctx: Context,
    sandbox: SandboxRef,
    wake_after: Annotated[float | None, Field(description="Seconds until it wakes by itself.")] = None,
) -> dict[str, Any]:
    """Freeze the sandbox so that it costs nothing. The next tool that needs it wakes it, as it was."""
    return _summary(await (await find(ctx, sandbox)).sleep(wake_after=wake_after))


@tool(destructive=True)
async def terminate(ctx: Context, sandbox: SandboxRef) -> dict[str, Any]:
    """Delete the sandbox with its files and processes, for good. Use sleep if the work may go on later."""
    return _summary(await (await find(ctx, sandbox)).terminate())


@tool(open_world=True)
async def expose_port(
    ctx: Context,
    sandbox: SandboxRef,
    port: Annotated[int, Field(ge=1, le=65535)],
    expires_in: Annotated[float, Field(description="Seconds for which the link works.")] = 3600,
) -> dict[str, Any]:
    """Get a private link for the user to a web server in the sandbox. Start the server with start_process."""
    found = await find(ctx, sandbox)
    there = [each for each in await found.listeners() if each.port == port and not each.tcp]
    listener = there[0] if there else await found.listener(port)
    return {"url": listener.url if listener.public else await listener.link(expires_in)}


_MEANINGS = {
    "pending": "Nobody has decided. Do not go ahead. Tell the user, and call check_approval later.",
    "approved": "Go ahead with exactly what you asked for.",
    "stale": "A guarded file changed after you asked. Do not go ahead; ask again.",
}


def _decision(approval: AsyncApproval) -> dict[str, Any]:
    found = {
        "id": approval.id,
        "status": approval.status,
        "comment": approval.comment,
        "decided_by": approval.decided_by,
    }
    return found | {"next": _MEANINGS.get(approval.status, "Do not go ahead.")}


@tool()
async def ask(
    ctx: Context,
    sandbox: SandboxRef,
    question: Annotated[str, Field(description="What you want to do, and why.")],
    action: Annotated[dict[str, Any] | None, Field(description="Details for the reviewer.")] = None,
    guard: Annotated[
        list[str] | None,
        Field(description="Files to show. The approval holds only while they are unchanged."),
    ] = None,
    expires_in: Annotated[float | None, Field(description="Seconds.")] = None,
) -> dict[str, Any]:
    """Ask a person to approve a risky step. It returns `pending` and an id at once, and the sandbox sleeps.

    Only a person can decide. Call check_approval for the answer.
    """
    return _decision(await (await find(ctx, sandbox)).ask(question, action, guard, expires_in))


@tool(read_only=True)
async def check_approval(
    ctx: Context,
    id: Annotated[str, Field(description="From ask.")],
    wait: Annotated[float, Field(ge=0, le=25, description="Seconds to wait for a decision.")] = 0,
) -> dict[str, Any]:
    """See whether a person has decided on an approval."""
    client = client_of(ctx)
    return _decision(
        AsyncApproval(client, await client.json("GET", f"/approvals/{segment(id)}", params={"wait": wait}))
    )
