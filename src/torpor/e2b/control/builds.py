"""Building a template: asking for a build, uploading its files, starting it and following it."""

from __future__ import annotations

import re
import uuid
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Path, Query, Request
from pydantic import Field

from torpor.core import principal
from torpor.core.builds import BASE
from torpor.core.host import Host
from torpor.core.principal import Principal
from torpor.e2b import naming, recipes, tokens
from torpor.e2b.bodies import Body, Tags, Word, make_router, rfc3339
from torpor.e2b.errors import unsupported
from torpor.e2b.state import E2bState, SharedState, TemplateBuild
from torpor.errors import ConflictError, LimitError, NotFoundError, UnauthorizedError
from torpor.features.images import catalogue
from torpor.features.images.feature import Images
from torpor.features.serving import Serving
from torpor.images.cache import key_of
from torpor.records import e2b
from torpor.records.e2b import E2bKind
from torpor.records.spec import Cpus, MemoryMb, Spec
from torpor.routes.access import Call, Run
from torpor.routes.app import as_torpor_error
from torpor.routes.streaming import streamed_body

router = make_router()

_BUILDS_KEPT, _LOG_LINES, _LINE_LENGTH = 64, 10_000, 2000
_UPLOAD_SECONDS = 3600

FilesHash = Annotated[str, Path(pattern=r"^[0-9A-Za-z]{1,128}$")]


class NewBuild(Body):
    name: Word = ""
    alias: Word = ""
    tags: Tags = []
    cpu_count: Cpus | None = None
    memory_mb: MemoryMb | None = Field(default=None, alias="memoryMB")
    min_free_disk_mb: int = Field(default=0, le=1 << 26)


def _find(call: Call, e2b_state: E2bState, build_id: str) -> TemplateBuild:
    if (build := e2b_state.builds_of(call.project_id).get(build_id)) is None:
        message = "there is no such build, or the daemon has restarted since it began; build again"
        raise NotFoundError(message, code="build_not_found")
    return build


@router.post("/v3/templates", status_code=202)
async def request_build(call: Run, e2b_state: SharedState, body: NewBuild) -> dict[str, Any]:
    name, tag = naming.split(body.name or body.alias)
    tags = list(dict.fromkeys([*([tag] if ":" in body.name or not body.tags else []), *body.tags]))
    await catalogue.check_may_put(call.host, call.project_id, [naming.tagged(name, each) for each in tags])
    disk_mb = max(body.min_free_disk_mb, Spec().disk_mb)  # an image's own files take none of it
    wanted = {"cpus": body.cpu_count, "memory_mb": body.memory_mb, "disk_mb": disk_mb}
    size = {key: value for key, value in wanted.items() if value}
    own = {key: build for key, build in e2b_state.builds.items() if build.project_id == call.project_id}
    if len(own) >= _BUILDS_KEPT:
        if (old := next((k for k, v in own.items() if v.status != "building"), None)) is None:
            raise LimitError(f"{_BUILDS_KEPT} builds are under way; wait for one", code="too_many_builds")
        del e2b_state.builds[old]
    e2b_state.builds[build_id := str(uuid.uuid4())] = TemplateBuild(
        call.project_id, name, tags, size, principal.agent_id()
    )
    return {
        "templateID": name,
        "buildID": build_id,
        "public": False,
        "names": [name],
        "aliases": [name],
        "tags": tags,
    }


def _upload_name(who: Principal, files_hash: str) -> str:
    """Name an upload by key and hash. The hash is only the client's claim, so keys never share uploads."""
    return f"{who.key_id or ''}/{files_hash}"


async def _uploaded(call: Call, files_hash: str) -> str | None:
    host, project_id, name = call.host, call.project_id, _upload_name(call.who, files_hash)
    stored = await host.records.read(lambda c: e2b.get(c, project_id, E2bKind.UPLOAD, name))
    return (
        stored["digest"]
        if stored and await host.use(Images).has_upload(project_id, stored["digest"])
        else None
    )


@router.get("/templates/{template}/files/{files_hash}", status_code=201)
async def upload_link(call: Run, request: Request, template: str, files_hash: FilesHash) -> dict[str, Any]:
    """Give a URL to upload a build's files to.

    It holds a token, since the SDKs send no key with the upload.
    """
    host, expires = call.host, int(call.host.clock.now() + _UPLOAD_SECONDS)
    query = urlencode(
        {"expires": expires, "token": tokens.issue(host, f"{files_hash} {expires}", call.who.key_id)}
    )
    origin = host.use(Serving).settings.public_url or str(request.base_url).rstrip("/")
    present = await _uploaded(call, files_hash) is not None
    return {"present": present, "url": f"{origin}/templates/uploads/{files_hash}?{query}"}


@router.put("/templates/uploads/{files_hash}")
async def upload(request: Request, files_hash: FilesHash, expires: int = 0, token: str = "") -> None:
    host: Host = request.app.state.host
    who = await tokens.bearer(host, f"{files_hash} {expires}", token)
    if expires < host.clock.now():
        raise UnauthorizedError("this upload's URL has expired; build again")
    stored = {"digest": await host.use(Images).upload(who.project_id, streamed_body(request))}
    name = _upload_name(who, files_hash)
    await host.records.write(lambda c: e2b.put(c, who.project_id, E2bKind.UPLOAD, name, stored))


async def _parent(call: Call, reference: str) -> recipes.Parent:
    """What a build inherits from a template. An agent key is not given the variables of an admin's."""
    if (image := await naming.find_image(call.host, call.project_id, reference)) is None:
        raise naming.not_found(reference)
    stored = await naming.build_record(call.host, call.project_id, image)
    env = {} if principal.agent() and not stored.get("agent_id") else stored.get("env", {})
    return recipes.Parent(image.name, image.user, env, stored.get("at_home", image.name == BASE))


@router.post("/v2/templates/{template}/builds/{build_id}", status_code=202)
async def start_build(
    call: Run, e2b_state: SharedState, template: str, build_id: str, body: recipes.BuildRequest
) -> None:
    host, build = call.host, _find(call, e2b_state, build_id)
    if body.from_image_registry and body.parent:
        raise unsupported(f"a registry login for {body.parent}, which is not pulled")
    hashes = {step.files_hash for step in body.steps if step.files_hash}
    uploads = {each: digest for each in hashes if (digest := await _uploaded(call, each))}
    parent = await _parent(call, body.parent) if body.parent else None
    plan = recipes.translate(body, parent, uploads, [naming.tagged(build.name, tag) for tag in build.tags])
    if build.status != "waiting":
        raise ConflictError("this build has been started already", code="build_started")
    build.status = "building"
    host.tasks.spawn(_build(host, call.who, build_id, build, plan))


async def _build(
    host: Host, who: Principal, build_id: str, build: TemplateBuild, plan: recipes.Translation
) -> None:
    principal.current.set(who)  # so that the key's policy applies
    unfinished = ""

    def log(text: str) -> None:
        nonlocal unfinished
        *lines, unfinished = (unfinished + text).split("\n")
        unfinished = unfinished[:_LINE_LENGTH]
        for line in lines[: max(0, _LOG_LINES - len(build.log))]:
            line = line[:_LINE_LENGTH].encode(errors="replace").decode()
            build.log.append({"timestamp": rfc3339(host.clock.now()), "level": "info", "message": line})

    names = [naming.tagged(build.name, tag) for tag in build.tags]
    try:
        image = await host.use(Images).build(who.project_id, names[0], plan.recipe, log)
        stored: dict[str, Any] = {"size": build.size, "at_home": plan.at_home, "env": plan.env}
        outcome = key_of(stored, image.stored | {"name": None, "built_at": None})
        stored |= {"build": build_id, "outcome": outcome, "digest": image.digest, "agent_id": image.agent_id}
        await naming.tag_image(host, who.project_id, image, names, stored)
        build.status = "ready"
    except Exception as error:
        failure = as_torpor_error(error)
        message = failure.message.encode(errors="replace").decode()
        # The builder gives the number of a failed step only as a prefix of its message.
        number = int(found[1]) - plan.added if (found := re.match(r"step (\d+) ", message)) else 0
        if found and number > 0:  # as the client counts them
            build.reason = {"message": f"step {number} {message[found.end() :]}", "step": str(number)}
        else:
            step = "finalize" if failure.code == "image_not_ready" else "base"
            build.reason = {"message": message, "step": step}
        build.status = "error"


@router.get("/templates/{template}/builds/{build_id}/status")
async def build_status(
    call: Run,
    e2b_state: SharedState,
    template: str,
    build_id: str,
    offset: Annotated[int, Query(alias="logsOffset", ge=0)] = 0,
    limit: Annotated[int, Query(ge=0, le=1000)] = 100,
) -> dict[str, Any]:
    build = _find(call, e2b_state, build_id)
    entries = build.log[offset : offset + limit]
    # An SDK that stops at the build's end must have had all of the log by then.
    status = "building" if offset + len(entries) < len(build.log) and entries else build.status
    shown = {"templateID": build.name, "buildID": build_id, "status": status, "logEntries": entries}
    shown["logs"] = [entry["message"] for entry in entries]
    return shown | ({"reason": build.reason} if build.reason else {})
