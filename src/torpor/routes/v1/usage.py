"""Reports of metered usage and cost."""

from __future__ import annotations

import math
from typing import Annotated

from fastapi import Query
from pydantic import BaseModel

from torpor.errors import InvalidError
from torpor.features.usage import reports
from torpor.features.usage.reports import Interval, Row, Usage
from torpor.records.spec import is_text
from torpor.routes.access import Call, Read
from torpor.routes.common import PageSize, make_router

router = make_router("usage")

Moment = Annotated[float | None, Query(allow_inf_nan=False, description="Seconds since 1970.")]


class UsageReport(BaseModel):
    rows: list[Row]
    total: Usage
    prices: dict[str, float]


def _query(
    call: Call,
    sandbox_id: str | None,
    since: float | None,
    until: float | None,
    labels: dict[str, str] | None = None,
) -> reports.Query:
    period = -math.inf if since is None else since, math.inf if until is None else until
    return reports.Query(call.project_id, sandbox_id, labels or {}, *period)


@router.get("/sandboxes/{sandbox}/usage")
async def get_usage(call: Read, sandbox: str, since: Moment = None, until: Moment = None) -> Usage:
    """Return the sandbox's metered time, storage and cost."""
    return await reports.total(call.host, _query(call, (await call.sandbox(sandbox)).id, since, until))


@router.get("/sandboxes/{sandbox}/timeline")
async def get_timeline(
    call: Read, sandbox: str, since: Moment = None, until: Moment = None, limit: PageSize = 1000
) -> list[Interval]:
    """List the last `limit` stretches that a sandbox spent in one state, oldest first."""
    found = await call.sandbox(sandbox)
    return await reports.timeline(call.host, found, _query(call, found.id, since, until), limit)


@router.get("/usage")
async def report_usage(
    call: Read,
    by: Annotated[
        list[str] | None, Query(description="sandbox, label:KEY, hour, day, week or month. Can be repeated.")
    ] = None,
    label: Annotated[list[str] | None, Query(max_length=64, description="KEY=VALUE. All must match.")] = None,
    sandbox: str | None = None,
    since: Moment = None,
    until: Moment = None,
) -> UsageReport:
    """Report the project's usage, terminated sandboxes included, with a row for each group."""
    for entry in label or ():
        if "=" not in entry or not is_text(entry):
            raise InvalidError(f"a label is KEY=VALUE, not {entry[:80]!r}", code="invalid_label")
    labels = dict(entry.split("=", 1) for entry in label or ())
    sandbox_id = None if sandbox is None else (await call.sandbox(sandbox)).id
    query, grouping = _query(call, sandbox_id, since, until, labels), reports.Grouping.parse(by or ())
    rows = await reports.report(call.host, query, grouping)
    prices = {name.removeprefix("price_"): price for name, price in call.host.meter.prices}
    return UsageReport(rows=rows, total=reports.summed(rows), prices=prices)
