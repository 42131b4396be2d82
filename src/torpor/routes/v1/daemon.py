"""The daemon's health, status and pool."""

from __future__ import annotations

import asyncio
import os
from typing import Literal

from fastapi import Request
from pydantic import BaseModel, Field

import torpor
from torpor import wire
from torpor.core.host import Host
from torpor.core.pool import PoolStatus
from torpor.errors import UnavailableError
from torpor.features.serving import Serving
from torpor.records import sandboxes
from torpor.records.keys import table
from torpor.routes.access import Admin, Operator
from torpor.routes.common import make_router
from torpor.runtime import cgroups

router = make_router("daemon")


class DaemonView(BaseModel):
    pid: int
    url: str = Field(description="What it listens on: the TCP address if it has one, else its socket.")
    fingerprint: str | None = Field(description="For `torpor trust`, if it makes its own certificate.")
    version: str
    host: str
    home: str
    guests: int
    tasks: int = Field(description="What its event loop is doing or waiting for, timers included.")
    pool: PoolStatus
    limits: str = Field(description="How it enforces the limits on CPU and memory.")


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Loopback(BaseModel):
    url: str


@router.get("/health")
async def get_health(request: Request) -> Health:
    """Check that the daemon answers and can read its records. It takes no key."""
    host: Host = request.app.state.host
    try:
        await host.records.read(lambda connection: connection.scalar(table.select().limit(1)))
    except Exception as error:
        raise UnavailableError("the daemon cannot read its records", code="unhealthy") from error
    return Health()


@router.get("/daemon")
async def get_daemon(call: Admin) -> DaemonView:
    """Describe the daemon that answers this call."""
    host = call.host
    return DaemonView(
        pid=os.getpid(),
        url=host.use(Serving).listen_url or f"unix://{host.home / wire.SOCKET}",
        fingerprint=host.use(Serving).fingerprint(),
        version=torpor.__version__,
        host=host.name,
        home=str(host.home),
        guests=sum(
            call.who.key_id is None or slot.record.project_id == call.project_id
            for slot, _ in host.slots.living()
        ),
        tasks=len(asyncio.all_tasks()),
        pool=host.pool.status(),
        limits=cgroups.describe(),
    )


@router.get("/daemon/builds")
async def list_builds(call: Operator) -> list[sandboxes.BuildInUse]:
    """Count the running and resting sandboxes of all projects, by their runtime and its version."""
    return await call.host.records.read(sandboxes.count_by_build)


@router.delete("/daemon/pool")
async def empty_pool(call: Operator) -> PoolStatus:
    """End the prepared guests. The next create or resume begins to fill the pool again."""
    await call.host.pool.empty()
    return call.host.pool.status()


@router.post("/daemon/loopback")
async def open_loopback(call: Operator) -> Loopback:
    """Also answer on a port of 127.0.0.1, the same one from now on. Calls to it need a key."""
    return Loopback(url=call.host.use(Serving).loopback_url())
