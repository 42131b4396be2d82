"""The archive, exports and imports."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Query, Request
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from torpor.errors import ForbiddenError
from torpor.features.storage import collecting, exporting, verifying
from torpor.features.storage.collecting import Collection
from torpor.features.storage.feature import Storage
from torpor.features.storage.transfers import Transfer
from torpor.features.storage.verifying import Verification
from torpor.records.spec import Name
from torpor.routes.access import LOCAL, Admin, Read, Run
from torpor.routes.common import Body, Streamed, make_router
from torpor.routes.views import SandboxView, sandbox_view

router = make_router("storage")

_BYTES = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


class ArchiveView(BaseModel):
    url: str
    encrypted: bool
    problem: str | None = Field(description="Why the last checkpoint that was due could not be archived.")
    transfers: list[Transfer]


class Collect(Body):
    dry_run: bool = False


@router.get("/archive")
async def get_archive(call: Read) -> ArchiveView:
    """Get the archive's location, and the progress of the project's transfers."""
    storage = call.host.use(Storage)
    return ArchiveView(
        url=storage.transfers.location.url,
        encrypted=storage.transfers.settings.archive_encrypt,
        problem=storage.archiver.problem,
        transfers=[each for each in storage.transfers.running if each.project_id == call.project_id],
    )


@router.post("/verify")
async def verify_storage(call: Admin) -> Verification:
    """Check every byte of the project's checkpoints, on disk and in the archive, and of what they run on."""
    return await verifying.verify(call.host.use(Storage).transfers, call.project_id)


@router.post("/gc")
async def collect_garbage(call: Admin, body: Collect | None = None) -> Collection:
    """Free the stored data that nothing needs any more."""
    transfers, dry_run = call.host.use(Storage).transfers, (body or Collect()).dry_run
    return await call.once(
        Collection, lambda _: collecting.collect(transfers, call.project_id, dry_run=dry_run)
    )


@router.post("/sandboxes/{sandbox}/export", response_model=None, responses={200: _BYTES})
async def export_sandbox(call: Run, sandbox: str) -> Streamed:
    """Export a sandbox as one file, with all that it runs on. `{sandbox}` may also name a checkpoint."""
    return Streamed(exporting.export(call.host, call.project_id, sandbox))


@router.post("/imports", openapi_extra={"requestBody": _BYTES})
async def import_sandbox(
    call: Admin,
    request: Request,
    name: Name | None = None,
    trust_runtime: Annotated[bool, Query(description="Run the file's own runtime on this host.")] = False,
) -> SandboxView:
    """Create a running sandbox from an export, which is the request's body."""
    from torpor.features.storage import importing

    if trust_runtime and not request.scope.get(LOCAL):
        raise ForbiddenError("only the host's owner may trust a runtime; run the import on the host itself")

    async def body() -> AsyncIterator[bytes]:
        try:
            async for piece in request.stream():
                yield piece
        except ClientDisconnect:
            return

    host, wanted = call.host, importing.ImportRequest(call.project_id, name, trust_runtime)
    record = await importing.import_sandbox(host.use(Storage).transfers, wanted, body(), call.key)
    return sandbox_view(host, record)
