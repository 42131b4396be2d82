"""Maps E2B's template names to images and named checkpoints."""

from __future__ import annotations

import contextlib
import re
import uuid
from typing import Any

import sqlalchemy as sa

from torpor.core.host import Host
from torpor.core.ids import looks_like_id
from torpor.core.lifecycle import history
from torpor.errors import NotFoundError
from torpor.features.images import catalogue
from torpor.images.references import stem
from torpor.records import e2b
from torpor.records.checkpoints import CheckpointRecord

DEFAULT_TAG = "default"
_ALIASES = {"code-interpreter-v1": "code-interpreter"}
_BUILD_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_EARLIER_BUILDS = 100


def split(reference: str) -> tuple[str, str]:
    """The name and the tag in `team/name:tag`. A key's project stands for the team."""
    name, _, tag = reference.rpartition("/")[2].partition(":")
    return _ALIASES.get(name, name), tag or DEFAULT_TAG


def tagged(name: str, tag: str) -> str:
    return name if tag == DEFAULT_TAG else f"{name}:{tag}"


def image_name(reference: str) -> str:
    return tagged(*split(reference))


def checkpoint_name(reference: str) -> str:
    return image_name(reference).replace(":", ".")


async def all_tags(host: Host, project_id: str, reference: str) -> list[catalogue.Image]:
    """Every tag of a template."""
    name = split(reference)[0]
    return [image for image in await catalogue.listed(host, project_id) if stem(image.name) == name]


def _derived_build_id(image: catalogue.Image) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, image.digest or image.name))


async def build_record(host: Host, project_id: str, image: catalogue.Image) -> dict[str, Any]:
    """Read a template's build record.

    An image that the native API has built or replaced has none, so it gets a derived build id.
    """
    stored = await host.records.read(lambda c: e2b.get(c, project_id, e2b.E2bKind.TEMPLATE, image.name))
    if "build" in stored and stored.get("digest", image.digest) == image.digest:
        return stored
    return {"build": _derived_build_id(image), "size": stored.get("size", {})}


async def _find_build(host: Host, project_id: str, reference: str) -> catalogue.Image | None:
    """The image that `name:BUILD_ID` stands for."""
    if _BUILD_ID.fullmatch(wanted := split(reference)[1].lower()):
        for image in await all_tags(host, project_id, reference):
            stored = await build_record(host, project_id, image)
            if wanted in (stored["build"], _derived_build_id(image), *stored.get("earlier", ())):
                return image
    return None


async def find_image(host: Host, project_id: str, reference: str) -> catalogue.Image | None:
    if built := await _find_build(host, project_id, reference):  # first, so that no tag can hide a build
        return built
    with contextlib.suppress(NotFoundError):
        image = await catalogue.get(host, project_id, image_name(reference))
        # A template comes before a snapshot of its name, but an agent's must not hide an admin's, nor
        # any hide an id.
        may_hide = image.agent_id or looks_like_id("cp", image.name)
        snapshot = await find_snapshot(host, project_id, reference) if may_hide else None
        if snapshot is None or (snapshot.agent_id and snapshot.id != image.name):
            return image
    return None


async def find_snapshot(host: Host, project_id: str, reference: str) -> CheckpointRecord | None:
    with contextlib.suppress(NotFoundError):
        return await history.find(host, project_id, checkpoint_name(reference))
    return None


async def tag_image(
    host: Host, project_id: str, image: catalogue.Image, names: list[str], stored: dict[str, Any]
) -> None:
    """Give an image these names. The ids of the builds that had them stay valid if they made the same."""

    def write(connection: sa.Connection) -> None:
        for name in names:
            former, earlier = e2b.get(connection, project_id, e2b.E2bKind.TEMPLATE, name), []
            if "outcome" in former and former["outcome"] == stored.get("outcome"):
                earlier = [former["build"], *former["earlier"]]
            earlier = list(dict.fromkeys([*earlier, *stored.get("earlier", ())]))[:_EARLIER_BUILDS]
            e2b.put(connection, project_id, e2b.E2bKind.TEMPLATE, name, stored | {"earlier": earlier})

    await catalogue.put(host, project_id, image, names)
    await host.records.write(write)


def not_found(reference: str) -> NotFoundError:
    message = f"template {reference[:100]!r} not found; build it, or see `torpor image ls`"
    if reference == "mcp-gateway":
        message = "Torpor has no template mcp-gateway; leave out mcp=, or build one that has that program"
    return NotFoundError(message, code="template_not_found")
