"""Hides the parts of events and images that a reader's role may not see."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from blake3 import blake3

from torpor.core import permissions
from torpor.core.principal import Role
from torpor.features.images.catalogue import Image
from torpor.records.events import EventRecord
from torpor.routes.access import Call

_COMMAND_FIELDS = ("command", "code")  # fields that hold what a caller ran, which may have a password in it


async def events_for(call: Call, events: Sequence[EventRecord]) -> list[EventRecord]:
    """Hide commands from a reviewer, and from an agent key all data about sandboxes beyond its ceiling."""
    if call.who.role is Role.REVIEWER:
        return [_without_commands(event) for event in events]
    closed = await permissions.unusable(
        call.host.records, {each.sandbox_id for each in events if each.sandbox_id}
    )
    return [dataclasses.replace(event, data={}) if event.sandbox_id in closed else event for event in events]


def image_for(call: Call, image: Image) -> Image:
    if image.checkpoint_id:  # the digest that is stored is only that of the image below its files
        image = image.model_copy(
            update={"digest": blake3(f"{image.digest} {image.checkpoint_id}".encode()).hexdigest()}
        )
    if call.who.role is not Role.REVIEWER:
        return image
    commands = [field for field in ("start", "ready", "cmd", "entrypoint") if getattr(image, field)]
    hidden = {field: [permissions.HIDDEN] for field in commands}
    check = image.healthcheck and image.healthcheck.model_copy(update={"command": [permissions.HIDDEN]})
    env = dict.fromkeys(image.env, permissions.HIDDEN)
    return image.model_copy(update={**hidden, "env": env, "healthcheck": check})


def _without_commands(event: EventRecord) -> EventRecord:
    hidden = {
        field: permissions.HIDDEN
        for field in _COMMAND_FIELDS
        if field in event.data and "approval" not in event.data
    }
    return dataclasses.replace(event, data=event.data | hidden)
