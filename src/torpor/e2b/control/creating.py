"""New sandboxes: from a template, from a snapshot, and by forking."""

from __future__ import annotations

import asyncio
from typing import Annotated, Any

import sqlalchemy as sa
from pydantic import Field

from torpor.bounds import AtMost
from torpor.core.builds import BASE
from torpor.core.idempotency import Receipt
from torpor.core.lifecycle import branching, creating
from torpor.e2b import naming, network, tokens, views
from torpor.e2b.bodies import Body, Ignored, Timeout, Word, make_router
from torpor.e2b.errors import unsupported
from torpor.e2b.state import E2bState, SharedState
from torpor.errors import InvalidError, NotFoundError, UnavailableError
from torpor.features.timers import run_timeout
from torpor.features.timers.run_timeout import RunTimeout
from torpor.records import e2b
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import SandboxRecord
from torpor.records.spec import Env, Labels, Spec
from torpor.routes.access import Call, Run

router = make_router()

_FIRST_BUILD_SECONDS = 50  # the SDKs give up on a request after 60


class Network(network.EgressOptions):
    allow_public_traffic: bool = True
    mask_request_host: str | None = Field(default=None, max_length=255, pattern=r"^[!-~]+$")
    https_ports: Annotated[list[int], AtMost(1000)] = []


class AutoResume(Body):
    enabled: bool = False


class VolumeMount(Body):
    name: Word
    path: Word


class NewSandbox(Body):
    template: Word = Field(default=BASE, alias="templateID")
    timeout: Timeout = 300
    metadata: Labels = {}
    env_vars: Env = {}
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume = AutoResume()
    allow_internet_access: bool | None = None
    network: Network = Network()
    volume_mounts: Annotated[list[VolumeMount], AtMost(16)] = []
    secure: bool = True  # false only permits calls without a token, and every SDK sends the one that it gets
    mcp: Ignored = None  # the SDK itself starts the gateway, and reports it if the template has none
    iam: Ignored = None


class Fork(Body):
    count: int = Field(default=1, ge=1, le=20)
    timeout: Timeout = 300


def _run_timeout(body: NewSandbox) -> RunTimeout:
    if body.auto_resume.enabled and not (body.auto_pause and body.auto_pause_memory):
        raise InvalidError("autoResume needs a sandbox that pauses on timeout and keeps its memory")
    if not body.auto_pause:
        return RunTimeout(seconds=body.timeout)
    if not body.auto_pause_memory:
        return RunTimeout(seconds=body.timeout, then="stop")
    return RunTimeout(seconds=body.timeout, then="sleep" if body.auto_resume.enabled else "pause")


async def _missing(call: Call, e2b_state: E2bState, template: str) -> NotFoundError:
    """The error for a template that cannot start. Clients wait for a build on the words "does not exist"."""
    name, tag = naming.split(template)
    builds = e2b_state.builds_of(call.project_id, name)
    if not builds and not await naming.all_tags(call.host, call.project_id, name):
        return naming.not_found(template)
    states = {build.status for build_id, build in builds.items() if tag in (build_id, *build.tags)}
    if states & {"waiting", "building"}:
        why = "its build has not finished"
    else:
        why = "its build failed" if states == {"error"} else "`get_tags` lists those that do"
    message = f"tag {tag[:100]!r} does not exist for template {name!r}; {why}"
    return NotFoundError(message, code="template_not_found")


async def _origin(
    call: Call, e2b_state: E2bState, template: str
) -> tuple[dict[str, Any], CheckpointRecord | None]:
    """The settings that a template brings, or else the snapshot."""
    host = call.host
    if naming.image_name(template) == BASE:
        return {}, None
    if (image := await naming.find_image(host, call.project_id, template)) is None:
        if snapshot := await naming.find_snapshot(host, call.project_id, template):
            return {}, snapshot
        raise await _missing(call, e2b_state, template)
    if image.digest is None:
        building = host.tasks.spawn(host.builds.image(call.project_id, image.name))
        if not (await asyncio.wait([building], timeout=_FIRST_BUILD_SECONDS))[0]:
            message = f"the image {image.name} is being built for its first use; try again in a minute"
            raise UnavailableError(message, code="image_building")
        building.result()
    stored = await naming.build_record(host, call.project_id, image)
    return {"image": image.name, "at_home": stored.get("at_home", False), **stored.get("size", {})}, None


async def _create_request(call: Call, e2b_state: E2bState, body: NewSandbox) -> creating.CreateRequest:
    if body.iam:
        raise unsupported("iam", "give the sandbox a secret instead")
    if body.network.https_ports:
        raise unsupported("httpsPorts", "serve plain HTTP on the port")
    timer, plan = _run_timeout(body), await network.plan(call, body.network, body.allow_internet_access)
    settings, snapshot = await _origin(call, e2b_state, body.template)
    spec = snapshot.spec if snapshot else Spec()
    # Unless told otherwise, a copy may reach what its snapshot could, and no more.
    outward = body.network.model_dump(include=set(network.EgressOptions.model_fields))
    if snapshot is None or any(outward.values()) or body.allow_internet_access is False:
        spec = plan.applied_to(spec)
    own = views.E2bSettings.model_validate(spec.extra.get(e2b.EXTRA, {}))
    own.template, own.public = body.template, body.network.allow_public_traffic
    own.mask_host, own.at_home = body.network.mask_request_host, settings.pop("at_home", own.at_home)
    settings |= {
        "env": body.env_vars,
        "idle_timeout": None,
        "egress": spec.egress,
        "secrets": spec.secrets,
        "extra": spec.extra | {e2b.EXTRA: own.model_dump(), run_timeout.EXTRA: timer.model_dump()},
    }
    if body.volume_mounts:
        settings["volumes"] = {mount.path: mount.name for mount in body.volume_mounts}
        if len(settings["volumes"]) < len(body.volume_mounts):
            raise InvalidError("two volumes have the same path; give each its own", code="invalid_volume")
    return creating.CreateRequest(
        call.project_id, settings, labels=body.metadata, checkpoint=snapshot.id if snapshot else None
    )


@router.post("/sandboxes", status_code=201)
@router.post("/v2/sandboxes", status_code=201)
async def create(call: Run, e2b_state: SharedState, body: NewSandbox) -> dict[str, Any]:
    async def work(receipt: Receipt[SandboxRecord]) -> SandboxRecord:
        def written(connection: sa.Connection, record: SandboxRecord) -> None:
            tokens.note_holder(call.host, e2b_state, connection, record, call.who)
            receipt(connection, record)

        return await creating.create(call.host, await _create_request(call, e2b_state, body), written)

    await call.require_usable(record := await call.once(SandboxRecord, work))
    return views.with_tokens(call.host, record, call.who)


@router.post("/sandboxes/{sandbox}/fork", status_code=201)
async def fork(
    call: Run, e2b_state: SharedState, sandbox: str, body: Fork | None = None
) -> list[dict[str, Any]]:
    source, options = await views.existing(call, sandbox), body or Fork()
    former = run_timeout.timeout_of(source)
    timer = RunTimeout(seconds=options.timeout, then=former.then if former else "terminate")
    settings = {"extra": source.spec.extra | {run_timeout.EXTRA: timer.model_dump()}}

    async def work(receipt: Receipt[list[SandboxRecord]]) -> list[SandboxRecord]:
        def written(connection: sa.Connection, records: list[SandboxRecord]) -> None:
            for record in records:
                tokens.note_holder(call.host, e2b_state, connection, record, call.who)
            receipt(connection, records)

        return await branching.fork(
            call.host, source.id, count=options.count, settings=settings, receipt=written
        )

    forks = await call.once(list[SandboxRecord], work)
    return [{"sandbox": views.with_tokens(call.host, record, call.who)} for record in forks]
