"""Named folders that outlive sandboxes."""

from __future__ import annotations

from typing import Annotated, Literal

from fastapi import Query
from pydantic import BaseModel, Field

from torpor.features.volumes import sizes, store
from torpor.records import volumes as rows
from torpor.records.spec import Name
from torpor.records.volumes import Access, VolumeRecord
from torpor.routes.access import Read, Run
from torpor.routes.common import Body, make_router
from torpor.routes.views import ByAgent

router = make_router("volumes")

SizeMb = Annotated[int, Field(ge=1, le=1 << 26)]
Only = Annotated[str | None, Query(alias="id", description="Only if it has this id.")]


class CreateVolume(Body):
    name: Name
    size_mb: SizeMb = store.DEFAULT_SIZE_MB
    if_exists: Literal["error", "get"] = "error"


class UpdateVolume(Body):
    size_mb: SizeMb


class VolumeUsage(BaseModel):
    used_bytes: int


class VolumeView(BaseModel):
    id: str
    name: str
    host: str
    created_at: float
    size_mb: int | None = Field(description="Null for one from before volumes had sizes: it has no limit.")
    writer: str | None = Field(description="The sandbox that may write it.")
    readers: list[str]
    by_agent: ByAgent


def _view(volume: VolumeRecord) -> VolumeView:
    writer = next((each for each, access in volume.users.items() if access == Access.WRITE), None)
    readers = [each for each in volume.users if each != writer]
    return VolumeView(**vars(volume), writer=writer, readers=readers, by_agent=volume.agent_id is not None)


@router.post("/volumes")
async def create_volume(call: Run, body: CreateVolume) -> VolumeView:
    """Create an empty volume."""
    or_get = body.if_exists == "get"
    return _view(
        await call.once(
            VolumeRecord,
            lambda r: store.create(
                call.host, call.project_id, body.name, size_mb=body.size_mb, or_get=or_get, receipt=r
            ),
        )
    )


@router.get("/volumes")
async def list_volumes(call: Read) -> list[VolumeView]:
    """List the volumes and the sandboxes that have them."""
    mine = rows.table.c.project_id == call.project_id
    return [_view(each) for each in await call.host.records.read(lambda c: rows.where(c, mine))]


@router.get("/volumes/{volume}")
async def get_volume(call: Read, volume: str) -> VolumeView:
    """Describe a volume, with the sandboxes that have it."""
    return _view(await call.host.records.read(lambda c: store.require(c, call.project_id, volume)))


@router.get("/volumes/{volume}/usage")
async def get_volume_usage(call: Read, volume: str, only: Only = None) -> VolumeUsage:
    """Measure the bytes that a volume uses. It visits every file, so a large volume takes a while."""
    found = await call.host.records.read(lambda c: store.require(c, call.project_id, volume, only=only))
    return VolumeUsage(used_bytes=await sizes.used_bytes(call.host, found))


@router.patch("/volumes/{volume}")
async def update_volume(call: Run, volume: str, body: UpdateVolume, only: Only = None) -> VolumeView:
    """Change a volume's size, with effect at once.

    A size below what is used removes nothing, but stops growth.
    """
    return _view(
        await call.once(
            VolumeRecord,
            lambda r: sizes.resize(call.host, call.project_id, volume, body.size_mb, r, only=only),
        )
    )


@router.delete("/volumes/{volume}")
async def delete_volume(call: Run, volume: str, only: Only = None) -> VolumeView:
    """Delete a volume and its files for good.

    It is refused while any sandbox that is not terminated has it.
    """
    return _view(
        await call.once(
            VolumeRecord, lambda r: store.delete(call.host, call.project_id, volume, r, only=only)
        )
    )
