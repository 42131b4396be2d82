"""Finding, tagging and deleting templates. The image `name:tag` stands for each tag but the default."""

from __future__ import annotations

import uuid
from typing import Any

import sqlalchemy as sa

from torpor.core.lifecycle import history
from torpor.e2b import naming
from torpor.e2b.bodies import Body, Tags, Word, make_router, rfc3339
from torpor.errors import ConflictError
from torpor.features.images import catalogue
from torpor.features.images.catalogue import Image
from torpor.images.references import stem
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
    """Every tag of a template."""
    name, images = naming.split(reference)[0], await catalogue.listed(call.host, call.project_id)
    return [image for image in images if stem(image.name) == name]


async def _build_record(call: Call, image: Image) -> dict[str, Any]:
    """Read a template's build record.

    An image from the native API has none, so it gets a derived build id.
    """
    stored = await call.host.records.read(lambda c: e2b.get(c, call.project_id, E2bKind.TEMPLATE, image.name))
    return {"build": str(uuid.uuid5(uuid.NAMESPACE_OID, image.digest or image.name))} | stored


async def _remove(call: Call, images: list[Image]) -> None:
    def forget(connection: sa.Connection) -> None:
        for image in images:
            e2b.remove(connection, call.project_id, E2bKind.TEMPLATE, image.name)

    await catalogue.remove(call.host, call.project_id, [image.name for image in images])
    await call.host.records.write(forget)


@router.get("/templates/aliases/{reference:path}")
async def find_alias(call: Read, reference: str) -> dict[str, Any]:
    if await naming.find_image(call.host, call.project_id, reference) or (
        ":" not in reference and await _all_tags(call, reference)
    ):
        return {"templateID": naming.split(reference)[0], "public": False}
    if snapshot := await naming.find_snapshot(call.host, call.project_id, reference):
        return {"templateID": snapshot.id, "public": False}
    raise naming.not_found(reference)


@router.post("/templates/tags", status_code=201)
async def assign_tags(call: Run, body: Tagging) -> dict[str, Any]:
    name, tag = naming.split(body.target)
    for image in await _all_tags(call, name):
        stored = await _build_record(call, image)
        if image.digest and (image.name == naming.tagged(name, tag) or stored["build"] == tag):
            break
    else:
        raise naming.not_found(body.target)
    names = [naming.tagged(name, each) for each in body.tags]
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
async def list_tags(call: Read, reference: str) -> list[dict[str, Any]]:
    if not (family := await _all_tags(call, reference)):
        raise naming.not_found(reference)
    return [
        {
            "tag": naming.split(image.name)[1],
            "buildID": (await _build_record(call, image))["build"],
            "createdAt": rfc3339(image.built_at or 0),
        }
        for image in family
    ]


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
