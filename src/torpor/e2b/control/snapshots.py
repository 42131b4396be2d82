"""Snapshots, which are named checkpoints."""

from __future__ import annotations

from typing import Annotated, Any

import sqlalchemy as sa
from fastapi import Query, Response

from torpor.core.ids import new_id
from torpor.core.lifecycle import history
from torpor.e2b import naming, views
from torpor.e2b.bodies import Body, NextToken, PageSize, Word, make_router, paged
from torpor.errors import ConflictError
from torpor.records import checkpoints
from torpor.records.checkpoints import CheckpointRecord, table
from torpor.records.spec import check_name
from torpor.routes.access import Read, Run

router = make_router()


class NewSnapshot(Body):
    name: Word | None = None
    memory: bool = True


def _view(checkpoint: CheckpointRecord) -> dict[str, Any]:
    return {"snapshotID": checkpoint.id, "names": [checkpoint.name]}


@router.post("/sandboxes/{sandbox}/snapshots", status_code=201)
async def take(call: Run, sandbox: str, body: NewSnapshot | None = None) -> dict[str, Any]:
    host, record, options = call.host, await views.existing(call, sandbox), body or NewSnapshot()
    name = check_name(naming.checkpoint_name(options.name), "snapshot name") if options.name else None
    if name and await naming.find_image(host, call.project_id, options.name or ""):
        raise ConflictError(f"the name {name!r} belongs to a template; choose another", code="name_taken")
    if name:
        await history.require_name(host, call.project_id, name)

    def rename(connection: sa.Connection, made: CheckpointRecord) -> CheckpointRecord:
        """Move the name to the sandbox's newest snapshot. The former one stays under its id."""
        for former in checkpoints.where(connection, table.c.sandbox_id == record.id, table.c.name == name):
            checkpoints.update(connection, former.id, name=former.id)
        checkpoints.update(connection, made.id, name=name)
        return checkpoints.get(connection, made.id) or made

    async def work(_: object) -> CheckpointRecord:
        made = await history.checkpoint(host, record.id, name=new_id("snapshot-"), memory=options.memory)
        return await host.records.write(lambda connection: rename(connection, made)) if name else made

    return _view(await call.once(CheckpointRecord, work))


@router.get("/snapshots")
async def list_snapshots(
    call: Read,
    response: Response,
    sandbox_id: Annotated[Word | None, Query(alias="sandboxID")] = None,
    name: Word | None = None,
    limit: PageSize = 100,
    cursor: NextToken = None,
) -> list[dict[str, Any]]:
    conditions = [table.c.project_id == call.project_id, checkpoints.SHARED_NAME]
    if sandbox_id:
        conditions.append(table.c.sandbox_id == sandbox_id)
    if name:
        wanted = naming.checkpoint_name(name)
        conditions.append((table.c.name == wanted) | (table.c.id == wanted))
    if cursor is not None:
        conditions.append(table.c.number < cursor)
    newest = sa.select(table.c.number).where(*conditions).order_by(table.c.number.desc()).limit(limit + 1)
    found = await call.host.records.read(lambda c: checkpoints.where(c, table.c.number.in_(newest)))
    return paged(response, [(each.number, _view(each)) for each in reversed(found)], limit)
