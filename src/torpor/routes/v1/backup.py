"""The daemon's part in `torpor backup`, which does the copying itself."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator

from pydantic import BaseModel, Field

from torpor.errors import ConflictError, ForbiddenError
from torpor.features.backup import preparing
from torpor.features.storage.feature import Storage
from torpor.records.spec import Name
from torpor.routes.access import LOCAL, Call, Operator
from torpor.routes.common import Body, Streamed, make_router

router = make_router("backup")

_LINES = {"content": {"application/x-ndjson": {"schema": {"type": "string"}}}}


class BackupSource(BaseModel):
    key_check: str = Field(description="Tells the operator key from others, and does not reveal it.")
    archive_url: str


class Prepare(Body):
    seconds: float = Field(default=600, gt=0, le=86400, description="The longest that sandboxes stay frozen.")


class Fetch(Body):
    checkpoint: Name


def _require_single_host(call: Call) -> None:
    if call.host.cluster.shared:
        message = "a backup is of a single host; for a fleet, back up its database, its bucket and its key"
        raise ConflictError(message, code="single_host_only")


def _require_owner(call: Call) -> None:
    if not call.connection.scope.get(LOCAL):
        raise ForbiddenError("only the host's owner may back it up; run `torpor backup` on the host itself")
    _require_single_host(call)


@router.get("/backup")
async def get_backup_source(call: Operator) -> BackupSource:
    """Get the daemon's settings that a backup depends on."""
    from torpor.features.backup.target import key_check

    _require_single_host(call)
    url = call.host.use(Storage).transfers.location.url
    return BackupSource(key_check=key_check(call.host.operator_key), archive_url=url)


@router.post("/backup/prepare", response_model=None, responses={200: _LINES})
async def prepare_backup(call: Operator, body: Prepare) -> Streamed:
    """Save every running sandbox's files, then freeze the writers of volumes until the caller hangs up.

    One line of JSON lists what could not be saved. Only over the host's own socket.
    """
    _require_owner(call)

    async def hold() -> AsyncGenerator[bytes, None]:
        async with preparing.prepared(call.host) as problems:
            yield json.dumps({"problems": problems}).encode() + b"\n"
            await asyncio.sleep(body.seconds)

    return Streamed(hold(), "application/x-ndjson")


@router.post("/backup/fetch", status_code=204)
async def fetch_for_backup(call: Operator, body: Fetch) -> None:
    """Copy a checkpoint from the archive to where the backup finds it. Only over the host's own socket."""
    _require_owner(call)
    await preparing.fetch(call.host, body.checkpoint)
