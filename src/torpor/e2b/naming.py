"""Maps E2B's template names to images and named checkpoints."""

from __future__ import annotations

import contextlib
from typing import Any

import sqlalchemy as sa

from torpor.core.host import Host
from torpor.core.ids import looks_like_id
from torpor.core.lifecycle import history
from torpor.errors import NotFoundError
from torpor.features.images import catalogue
from torpor.records import e2b
from torpor.records.checkpoints import CheckpointRecord

DEFAULT_TAG = "default"
_ALIASES = {"code-interpreter-v1": "code-interpreter"}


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


async def find_image(host: Host, project_id: str, reference: str) -> catalogue.Image | None:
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
    def write(connection: sa.Connection) -> None:
        for name in names:
            e2b.put(connection, project_id, e2b.E2bKind.TEMPLATE, name, stored)

    await catalogue.put(host, project_id, image, names)
    await host.records.write(write)


def not_found(reference: str) -> NotFoundError:
    message = f"template {reference[:100]!r} not found; build it, or see `torpor image ls`"
    if reference == "mcp-gateway":
        message = "Torpor has no template mcp-gateway; leave out mcp=, or build one that has that program"
    return NotFoundError(message, code="template_not_found")
