"""Pausing, resuming, stopping, forking and rolling back sandboxes."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable

from pydantic import Field

from torpor.core.lifecycle import branching, resting, stopping
from torpor.records.sandboxes import SandboxRecord, Tier
from torpor.records.spec import HostPaths, Labels, Mounts, Seconds
from torpor.routes.access import Call, Run
from torpor.routes.common import Body, make_router
from torpor.routes.views import SandboxView, sandbox_view

router = make_router("lifecycle")

MAX_FORKS = 256


class Pause(Body):
    tier: Tier = Tier.MEMORY
    wait: bool = Field(default=True, description="With false, return once frozen and save in the background.")


class Sleep(Pause):
    wake_after: Seconds | None = None


class Fork(Body):
    count: int = Field(default=1, ge=1, le=MAX_FORKS)
    labels: Labels = {}
    ttl: Seconds | None = None
    volumes: Mounts | None = Field(
        default=None, description="In place of the source's, which forks get read-only."
    )
    mounts: HostPaths | None = Field(default=None, description="In place of the source's, likewise.")


class Rollback(Body):
    checkpoint: str = Field(max_length=1024, description="An id or a name.")


async def _move(call: Call, sandbox: str, move: Callable[..., Awaitable[SandboxRecord]]) -> SandboxView:
    found = await call.sandbox(sandbox)
    return sandbox_view(
        call.host, await call.once(SandboxRecord, lambda r: move(call.host, found.id, receipt=r))
    )


@router.post("/sandboxes/{sandbox}/pause")
async def pause_sandbox(call: Run, sandbox: str, body: Pause | None = None) -> SandboxView:
    """Freeze and save a sandbox, memory included. It stays paused until it is resumed."""
    return await _move(call, sandbox, functools.partial(resting.pause, **vars(body or Pause())))


@router.post("/sandboxes/{sandbox}/sleep")
async def sleep_sandbox(call: Run, sandbox: str, body: Sleep | None = None) -> SandboxView:
    """Freeze and save a sandbox, memory included. It wakes when something needs it, or after `wake_after`."""
    return await _move(call, sandbox, functools.partial(resting.sleep, **vars(body or Sleep())))


@router.post("/sandboxes/{sandbox}/resume")
async def resume_sandbox(call: Run, sandbox: str) -> SandboxView:
    """Resume a paused or sleeping sandbox where it left off."""
    return await _move(call, sandbox, resting.resume)


@router.post("/sandboxes/{sandbox}/stop")
async def stop_sandbox(call: Run, sandbox: str) -> SandboxView:
    """End a sandbox's processes and keep its files."""
    return await _move(call, sandbox, stopping.stop)


@router.post("/sandboxes/{sandbox}/start")
async def start_sandbox(call: Run, sandbox: str) -> SandboxView:
    """Boot a stopped or failed sandbox afresh, with the newest files that were saved."""
    return await _move(call, sandbox, stopping.start)


@router.post("/sandboxes/{sandbox}/rollback")
async def roll_back_sandbox(call: Run, sandbox: str, body: Rollback) -> SandboxView:
    """Return a sandbox to a checkpoint. Its present state is first saved as another."""
    return await _move(call, sandbox, functools.partial(branching.rollback, reference=body.checkpoint))


@router.post("/sandboxes/{sandbox}/promote")
async def promote_sandbox(call: Run, sandbox: str) -> SandboxView:
    """Replace the state of this fork's source with the fork's. The fork ends, and the reply is the source."""
    return await _move(call, sandbox, branching.promote)


@router.post("/sandboxes/{sandbox}/fork")
async def fork_sandbox(call: Run, sandbox: str, body: Fork | None = None) -> list[SandboxView]:
    """Make independent running copies of a sandbox."""
    found, options = await call.sandbox(sandbox), (body or Fork()).model_dump()
    options["settings"] = {key: v for key in ("volumes", "mounts") if (v := options.pop(key)) is not None}
    forks = await call.once(
        list[SandboxRecord], lambda r: branching.fork(call.host, found.id, **options, receipt=r)
    )
    return [sandbox_view(call.host, record) for record in forks]
