"""Volumes, and access to their files without a sandbox."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncGenerator
from typing import Annotated, Any

from fastapi import Depends, Query, Request, Response
from pydantic import Field

from torpor.core import principal
from torpor.core.host import Host
from torpor.core.principal import Role
from torpor.e2b import tokens
from torpor.e2b.bodies import Body, Word, make_router, rfc3339
from torpor.e2b.envd.transfers import DOWNLOAD
from torpor.errors import NotFoundError
from torpor.features.volumes import sizes, store
from torpor.features.volumes.files import Permissions, VolumeEntry, VolumeFiles
from torpor.records import volumes as rows
from torpor.records.volumes import VolumeRecord
from torpor.routes.access import Call, Read, Run
from torpor.routes.common import Streamed
from torpor.routes.streaming import streamed_body

router = make_router()

Id = Annotated[int | None, Field(ge=0, lt=2**32 - 1)]
Mode = Annotated[int | None, Field(ge=0, le=0o7777)]


class NewVolume(Body):
    name: Word


class Attributes(Body):
    uid: Id = None
    gid: Id = None
    mode: Mode = None


def _view(volume: VolumeRecord) -> dict[str, str]:
    return {"volumeID": volume.id, "name": volume.name}


def _with_token(call: Call, volume: VolumeRecord) -> dict[str, str]:
    token = "" if call.who.role is Role.REVIEWER else tokens.issue(call.host, volume.id, call.who.key_id)
    return _view(volume) | {"token": token}


async def _find(host: Host, project_id: str, volume_id: str) -> VolumeRecord:
    wanted = rows.table.c.project_id == project_id, rows.table.c.id == volume_id
    if volume_id.isalnum() and (found := await host.records.read(lambda c: rows.where(c, *wanted))):
        return found[0]
    raise NotFoundError(f"there is no volume {volume_id[:80]!r}", code="volume_not_found")


@router.post("/volumes", status_code=201)
async def create_volume(call: Run, body: NewVolume) -> dict[str, str]:
    made = await call.once(
        VolumeRecord, lambda r: store.create(call.host, call.project_id, body.name, receipt=r)
    )
    return _with_token(call, made)


@router.get("/volumes")
async def list_volumes(call: Read) -> list[dict[str, str]]:
    mine = rows.table.c.project_id == call.project_id
    return [_view(each) for each in await call.host.records.read(lambda c: rows.where(c, mine))]


@router.get("/volumes/{volume_id}")
async def get_volume(call: Read, volume_id: str) -> dict[str, str]:
    return _with_token(call, await _find(call.host, call.project_id, volume_id))


@router.delete("/volumes/{volume_id}", status_code=204)
async def delete_volume(call: Run, volume_id: str) -> None:
    volume = await _find(call.host, call.project_id, volume_id)
    await store.delete(call.host, call.project_id, volume.name, only=volume.id)


async def _open(request: Request, volume_id: str) -> VolumeFiles:
    host: Host = request.app.state.host
    who = await tokens.bearer(host, volume_id, request.headers.get("authorization", "").partition(" ")[2])
    store.require_here(host, volume := await _find(host, who.project_id, volume_id))
    principal.require_known_project(volume.name, "volume")
    if request.method != "GET":
        principal.require_agent_made(volume.agent_id, f"the volume {volume.name}", "write to")
    if request.method in ("POST", "PUT"):  # reading and removing must work on a full disk too
        await sizes.ledger(host, volume.id)
    return VolumeFiles(store.root(host) / volume.id, functools.partial(sizes.charge, host, volume))


Files = Annotated[VolumeFiles, Depends(_open)]


def _entry(entry: VolumeEntry) -> dict[str, Any]:
    path = entry.path.encode(errors="replace").decode()
    shown = {"name": path.rpartition("/")[2] or "/", "path": path, "type": entry.type, "size": entry.size}
    shown |= {"mode": entry.mode, "uid": entry.uid, "gid": entry.gid}
    shown |= {name: rfc3339(getattr(entry, name)) for name in ("atime", "mtime", "ctime")}
    return shown | ({"target": entry.target.encode(errors="replace").decode()} if entry.target else {})


@router.get("/volumecontent/{volume_id}/path")
async def stat_path(files: Files, path: str) -> dict[str, Any]:
    return _entry(await asyncio.to_thread(files.stat, path))


@router.patch("/volumecontent/{volume_id}/path")
async def change_path(files: Files, path: str, body: Attributes) -> dict[str, Any]:
    return _entry(await asyncio.to_thread(files.change, path, Permissions(body.uid, body.gid, body.mode)))


@router.delete("/volumecontent/{volume_id}/path", status_code=204)
async def remove_path(files: Files, path: str) -> None:
    await asyncio.to_thread(files.remove, path)


@router.get("/volumecontent/{volume_id}/dir")
async def list_folder(
    files: Files, path: str, depth: Annotated[int, Query(ge=1, le=100)] = 1
) -> list[dict[str, Any]]:
    return [_entry(each) for each in await asyncio.to_thread(files.listed, path, depth)]


@router.post("/volumecontent/{volume_id}/dir", status_code=201)
async def make_folder(
    files: Files, path: str, uid: Id = None, gid: Id = None, mode: Mode = None, force: bool = False
) -> dict[str, Any]:
    return _entry(await asyncio.to_thread(files.mkdir, path, Permissions(uid, gid, mode), parents=force))


@router.get("/volumecontent/{volume_id}/file")
async def read_file(files: Files, path: str) -> Response:
    async def pieces() -> AsyncGenerator[bytes, None]:
        with await asyncio.to_thread(files.open, path) as file:
            while data := await asyncio.to_thread(file.read, 1 << 20):
                yield data

    return Streamed(pieces(), headers=DOWNLOAD)


@router.put("/volumecontent/{volume_id}/file", status_code=201)
async def write_file(
    request: Request,
    files: Files,
    path: str,
    uid: Id = None,
    gid: Id = None,
    mode: Mode = None,
    force: bool = False,
) -> dict[str, Any]:
    return _entry(await files.write(path, streamed_body(request), Permissions(uid, gid, mode), replace=force))
