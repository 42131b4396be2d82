"""The meter."""

from __future__ import annotations

from typing import Annotated

from fastapi import Query

from torpor.core.meter import Usage
from torpor.routes.access import Read
from torpor.routes.common import make_router

router = make_router("usage")

Moment = Annotated[float | None, Query(allow_inf_nan=False, description="Seconds since 1970.")]


@router.get("/sandboxes/{sandbox}/usage")
async def get_usage(call: Read, sandbox: str, since: Moment = None, until: Moment = None) -> Usage:
    return await call.host.meter.usage((await call.sandbox(sandbox)).id, since, until)
