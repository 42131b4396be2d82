"""Creating, finding, changing and terminating sandboxes."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import sqlalchemy as sa
from fastapi import Query
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from torpor.bounds import AtMost, Word
from torpor.core import permissions
from torpor.core.idempotency import Receipt
from torpor.core.lifecycle import creating, ending, updating
from torpor.errors import InvalidError
from torpor.features.groups import membership
from torpor.network.rules import RuleList
from torpor.records import listing, sandboxes
from torpor.records import search as searching
from torpor.records.member import Alias, Member, Ports
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import Cpus, DiskMb, Env, HostPaths, Labels, MemoryMb, Mounts, Name, Seconds, Spec
from torpor.routes.access import Read, Run
from torpor.routes.common import Body, Cursor, PageSize, Search, make_router, paged
from torpor.routes.views import SandboxView, sandbox_view

router = make_router("sandboxes")

_LABELS: TypeAdapter[dict[str, str]] = TypeAdapter(Labels)


class CreateSandbox(Body):
    """A new sandbox's settings.

    One that is left out has its default, or with `checkpoint` the checkpoint's value.
    """

    image: Word = "base"
    checkpoint: Word | None = None
    name: Name | None = None
    runtime: Word = "gvisor"
    cpus: Cpus = 1
    memory_mb: MemoryMb = 1024
    disk_mb: DiskMb = 10240
    env: Env = {}
    labels: Labels = {}
    egress: RuleList | None = None
    unlisted: Literal["deny", "ask"] = "deny"
    secrets: Annotated[list[Name], AtMost(64)] = []
    volumes: Mounts = {}
    mounts: HostPaths = {}
    idle_timeout: Seconds | None = 1800
    freeze_waiting: bool | None = None
    ttl: Seconds | None = None
    recover: bool = False
    if_exists: Literal["error", "get"] = "error"
    group: Word | None = Field(default=None, description="The id or name of the group that it joins.")
    alias: Alias | None = Field(default=None, description="Its name in the group. By default, its `name`.")
    aliases: Annotated[list[Alias], AtMost(8)] = Field(default=[], description="Further names in the group.")
    ports: Ports | None = Field(default=None, description="Those that the group may reach. By default, all.")


class UpdateSandbox(Body):
    """The settings to change. Null clears a name, a `ttl`, an `idle_timeout` or `freeze_waiting`.

    A list or a map replaces the former one whole.
    """

    name: Name | None = None
    labels: Labels = {}
    idle_timeout: Seconds | None = None
    freeze_waiting: bool | None = None
    ttl: Seconds | None = None
    memory_mb: MemoryMb = 1024
    cpus: Cpus = 1
    disk_mb: DiskMb = 10240
    env: Env = {}
    secrets: Annotated[list[Name], AtMost(64)] = []
    volumes: Mounts = {}
    mounts: HostPaths = {}
    recover: bool = False


class UpdatedSandbox(SandboxView):
    applied: list[str] = Field(
        description="The given settings that are in effect. The rest are in `pending`."
    )


class SandboxPage(BaseModel):
    items: list[SandboxView]
    next: int | None = Field(description="Pass it as `after` for the next page. Null on the last.")


class CreatedSandbox(SandboxView):
    created: bool = Field(description="False if `if_exists` found it. A repeated key gets the first answer.")


@dataclass(frozen=True)
class _Made:
    """A stored answer that says the call created its sandbox, and did not just find it by name."""

    sandbox: SandboxRecord


_ANSWER: Any = _Made | SandboxRecord


@router.post("/sandboxes")
async def create_sandbox(call: Run, body: CreateSandbox) -> CreatedSandbox:
    """Create a running sandbox, from an image or a checkpoint."""
    if body.if_exists == "get" and body.name is None:
        raise InvalidError("if_exists='get' finds a sandbox by its name; give one")
    if body.group is None and (body.alias or body.aliases or body.ports is not None):
        raise InvalidError("alias, aliases and ports describe a member of a group; give the group too")
    wanted = creating.CreateRequest(
        call.project_id,
        settings=body.model_dump(include=set(Spec.model_fields), exclude_unset=True),
        name=body.name,
        labels=body.labels,
        ttl=body.ttl,
        checkpoint=body.checkpoint,
        or_get=body.if_exists == "get",
    )

    async def work(receipt: Receipt[_Made | SandboxRecord]) -> _Made | SandboxRecord:
        made: list[str] = []

        def written(connection: sa.Connection, record: SandboxRecord) -> None:
            made.append(record.id)
            receipt(connection, _Made(record))

        if body.group is None:
            record = await creating.create(call.host, wanted, written)
        else:
            member = Member(alias=body.alias or "", aliases=body.aliases, ports=body.ports)
            record = await membership.join(call.host, body.group, wanted, member, written)
        return _Made(record) if record.id in made else record

    answer = await call.once(_ANSWER, work)
    record, created = (answer.sandbox, True) if isinstance(answer, _Made) else (answer, not wanted.or_get)
    await call.require_usable(record)
    return CreatedSandbox(**dict(sandbox_view(call.host, record)), created=created)


@router.get("/sandboxes")
async def list_sandboxes(
    call: Read,
    state: Annotated[list[State] | None, Query(description="By default, all but `terminated`.")] = None,
    labels: Annotated[str, Query(description="A JSON object. A sandbox must have all of them.")] = "{}",
    search: Search = "",
    newest_first: bool = False,
    after: Cursor = 0,
    limit: PageSize = 100,
) -> SandboxPage:
    """List sandboxes a page at a time, oldest first. Terminated ones only if `state` says so."""
    try:
        wanted = _LABELS.validate_python(json.loads(labels))
    except (ValidationError, ValueError, RecursionError):
        raise InvalidError("labels must map text to text", code="invalid_label") from None
    states = state or [each for each in State if each is not State.TERMINATED]
    number, conditions = sandboxes.table.c.number, searching.of_sandboxes(search, call.project_id)
    conditions.append(number < after if newest_first and after else number > after)
    options: dict[str, Any] = {"states": states, "labels": wanted, "newest_first": newest_first}
    rows = await call.host.records.read(
        lambda c: listing.page(c, call.project_id, *conditions, **options, limit=limit + 1)
    )
    found, last = paged(rows, limit)
    items = [sandbox_view(call.host, record) async for record in permissions.compared(found)]
    return SandboxPage(items=items, next=last.number if last else None)


@router.get("/sandboxes/{sandbox}")
async def get_sandbox(call: Read, sandbox: str) -> SandboxView:
    """Get a sandbox's state and settings, without waking it."""
    return sandbox_view(call.host, await call.host.find_any(call.project_id, sandbox))


@router.patch("/sandboxes/{sandbox}")
async def update_sandbox(call: Run, sandbox: str, body: UpdateSandbox) -> UpdatedSandbox:
    """Change the settings that are given, and leave the others."""
    found, fields = await call.sandbox(sandbox), body.model_dump(exclude_unset=True)
    record = await call.once(SandboxRecord, lambda r: updating.update(call.host, found.id, fields, receipt=r))
    view = sandbox_view(call.host, record)
    return UpdatedSandbox(**dict(view), applied=[name for name in fields if name not in view.pending])


@router.delete("/sandboxes/{sandbox}")
async def terminate_sandbox(call: Run, sandbox: str) -> SandboxView:
    """End a sandbox for good. Its named checkpoints and its events stay."""
    found = await call.sandbox(sandbox)
    record = await call.once(SandboxRecord, lambda r: ending.terminate(call.host, found.id, receipt=r))
    return sandbox_view(call.host, record)
