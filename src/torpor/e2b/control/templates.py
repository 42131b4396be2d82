"""Finding, tagging and deleting templates. The image `name:tag` stands for each tag but the default."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from torpor.core.lifecycle import history
from torpor.e2b import naming
from torpor.e2b.bodies import Body, Tags, Word, make_router, rfc3339
from torpor.e2b.state import E2bState, SharedState
from torpor.errors import ConflictError
from torpor.features.images import catalogue
from torpor.features.images.catalogue import Image
from torpor.records import e2b
from torpor.records.e2b import E2bKind
from torpor.routes.access import Call, Read, Run

router = make_router()


class Tagging(Body):
    target: Word
    tags: Tags


class Untagging(Body):
    name: Word
    tags: Tags


async def _all_tags(call: Call, reference: str) -> list[Image]:
    return await naming.all_tags(call.host, call.project_id, reference)


def _under_way(call: Call, e2b_state: E2bState, reference: str) -> dict[str, str]:
    """The ids of a template's running builds, by tag. As in E2B, a new tag shows once its build starts."""
    builds = e2b_state.builds_of(call.project_id, naming.split(reference)[0])
    return {tag: key for key, build in builds.items() if build.status == "building" for tag in build.tags}


async def _remove(call: Call, images: list[Image]) -> None:
    def forget(connection: sa.Connection) -> None:
        for image in images:
            e2b.remove(connection, call.project_id, E2bKind.TEMPLATE, image.name)

    await catalogue.remove(call.host, call.project_id, [image.name for image in images])
    await call.host.records.write(forget)


@router.get("/templates/aliases/{reference:path}")
async def find_alias(call: Read, e2b_state: SharedState, reference: str) -> dict[str, Any]:
    if await naming.find_image(call.host, call.project_id, reference) or (
        ":" not in reference and (_under_way(call, e2b_state, reference) or await _all_tags(call, reference))
    ):
        return {"templateID": naming.split(reference)[0], "public": False}
    if snapshot := await naming.find_snapshot(call.host, call.project_id, reference):
        return {"templateID": snapshot.id, "public": False}
    raise naming.not_found(reference)


@router.post("/templates/tags", status_code=201)
async def assign_tags(call: Run, body: Tagging) -> dict[str, Any]:
    image = await naming.find_image(call.host, call.project_id, body.target)
    if image is None or image.digest is None:
        raise naming.not_found(body.target)
    stored = await naming.build_record(call.host, call.project_id, image)
    names = [naming.tagged(naming.split(body.target)[0], each) for each in body.tags]
    for each in names:
        catalogue.check_name(each)
    await naming.tag_image(call.host, call.project_id, image, names, stored)
    return {"tags": body.tags, "buildID": stored["build"]}


@router.delete("/templates/tags", status_code=204)
async def remove_tags(call: Run, body: Untagging) -> None:
    if not (family := await _all_tags(call, body.name)):
        raise naming.not_found(body.name)
    await _remove(call, [image for image in family if naming.split(image.name)[1] in body.tags])


@router.get("/templates/{reference:path}/tags")
async def list_tags(call: Read, e2b_state: SharedState, reference: str) -> list[dict[str, Any]]:
    now = call.host.clock.now()
    builds = {tag: (build_id, now) for tag, build_id in _under_way(call, e2b_state, reference).items()}
    for image in await _all_tags(call, reference):
        stored = await naming.build_record(call.host, call.project_id, image)
        # A tag keeps its build during a rebuild. An image without a record may be the running build's own.
        if (tag := naming.split(image.name)[1]) not in builds or "digest" in stored:
            builds[tag] = stored["build"], image.built_at or 0
    if not builds:
        raise naming.not_found(reference)
    return [{"tag": tag, "buildID": key, "createdAt": rfc3339(at)} for tag, (key, at) in builds.items()]


@router.delete("/templates/{reference:path}", status_code=204)
async def delete_template(call: Run, reference: str) -> None:
    """Delete a template or a snapshot. The SDKs use this route for both."""
    snapshot = await naming.find_snapshot(call.host, call.project_id, reference)
    wanted = naming.image_name(reference)
    images = [
        each for each in await _all_tags(call, reference) if ":" not in reference or each.name == wanted
    ]
    if snapshot and images and snapshot.id != wanted:
        raise ConflictError(
            f"{wanted} names both a template and snapshot {snapshot.id}; give that id, or remove the image",
            code="ambiguous_name",
        )
    if snapshot:
        await history.delete(call.host, call.project_id, naming.checkpoint_name(reference))
    elif images:
        await _remove(call, images)
    else:
        raise naming.not_found(reference)
