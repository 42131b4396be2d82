"""The daemon itself."""

from __future__ import annotations

import os

from pydantic import BaseModel

import torpor
from torpor.core.pool import PoolStatus
from torpor.routes.access import Admin
from torpor.routes.common import make_router

router = make_router("daemon")


class DaemonView(BaseModel):
    pid: int
    url: str
    version: str
    host: str
    home: str
    guests: int
    pool: PoolStatus


@router.get("/daemon")
async def get_daemon(call: Admin) -> DaemonView:
    host = call.host
    return DaemonView(
        pid=os.getpid(),
        url=call.connection.app.state.url,
        version=torpor.__version__,
        host=host.name,
        home=str(host.home),
        guests=len(host.slots.living()),
        pool=host.pool.status(),
    )


@router.delete("/daemon/pool")
async def empty_pool(call: Admin) -> PoolStatus:
    """End the prepared guests. The next create or resume begins to fill the pool again."""
    await call.host.pool.empty()
    return call.host.pool.status()
