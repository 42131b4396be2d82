"""Listing sandboxes, and reading their details and metrics. Nothing here wakes one."""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import math
from collections import deque
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import Query, Response

from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.permissions import HIDDEN
from torpor.core.principal import Role
from torpor.e2b import views
from torpor.e2b.bodies import NextToken, PageSize, Word, make_router, paged, rfc3339
from torpor.e2b.state import SharedState
from torpor.errors import InvalidError, TorporError
from torpor.features.secrets.feature import Secrets
from torpor.records import e2b
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import is_text
from torpor.routes.access import Read
from torpor.units import MIB

router = make_router()

_CPU_WINDOW, _SAMPLE_GAP, _DISK_TIMEOUT = 0.1, 1.0, 10.0
_SAMPLES_KEPT, _SANDBOXES_KEPT = 120, 128


def _labels(text: str) -> dict[str, str]:
    """Parse a metadata filter. The SDKs encode each key and value, then the form, and then the query."""
    with contextlib.suppress(ValueError):
        pairs = parse_qsl(text, keep_blank_values=True, max_num_fields=64)
        labels = {unquote(key): unquote(value) for key, value in pairs}
        if is_text("".join([*labels, *labels.values()])):
            return labels
    raise InvalidError("the metadata filter takes at most 64 pairs, and no NUL", code="invalid_label")


@router.get("/v2/sandboxes")
async def list_sandboxes(
    call: Read,
    response: Response,
    metadata: str = "",
    state: Annotated[list[str] | None, Query()] = None,
    order: Literal["asc", "desc"] = "desc",
    started_after: Annotated[datetime.datetime | None, Query(alias="startedAfter")] = None,
    template: Word | None = None,
    limit: PageSize = 100,
    cursor: NextToken = None,
) -> list[dict[str, Any]]:
    names = {name for given in state or () for name in given.split(",") if name} or set(views.STATES)
    if unknown := names - views.STATES.keys():
        raise InvalidError(f"there is no state {min(unknown)[:40]!r}; choose running or paused")
    labels = _labels(metadata)
    found = await call.host.records.read(
        lambda connection: e2b.page(
            connection,
            call.project_id,
            states=[each for name in names for each in views.STATES[name]],
            labels=labels,
            template=template,
            since=started_after.timestamp() - 1e-5 if started_after else None,  # it was rounded when shown
            ascending=order == "asc",
            cursor=cursor,
            limit=limit + 1,
        )
    )
    return paged(response, [(record.number, views.detail(record)) for record in found], limit)


@router.get("/sandboxes/{sandbox}")
async def get_sandbox(call: Read, sandbox: str) -> dict[str, Any]:
    shown = views.detail(record := await views.existing(call, sandbox))
    if rules := call.host.use(Secrets).headers_of(record):
        hidden = call.who.role is not Role.ADMIN  # a value may be a token
        shown["network"]["rules"] = {
            host: [{"transform": {"headers": dict.fromkeys(headers, HIDDEN) if hidden else headers}}]
            for host, headers in rules.items()
        }
    return shown


async def _sample(host: Host, record: SandboxRecord, guest: Guest) -> dict[str, Any]:
    spec = record.spec
    async with asyncio.timeout(_DISK_TIMEOUT):
        disk = (await guest.channel.call("disk")).get("used")
    before, began = guest.instance.usage(), host.clock.steady()
    await asyncio.sleep(_CPU_WINDOW)
    usage, now = guest.instance.usage(), host.clock.now()
    share = (usage.cpu_seconds - before.cpu_seconds) / (host.clock.steady() - began) / spec.cpus
    return {
        "timestamp": rfc3339(now),
        "timestampUnix": int(now),
        "cpuCount": math.ceil(spec.cpus),
        "cpuUsedPct": round(100 * min(max(share, 0), 1), 2),
        "memUsed": min(usage.guest_bytes or usage.memory_bytes, spec.memory_mb * MIB),
        "memTotal": spec.memory_mb * MIB,
        "memCache": 0,
        "diskUsed": min(max(disk, 0), spec.disk_mb * MIB) if isinstance(disk, int) else 0,
        "diskTotal": spec.disk_mb * MIB,
    }


@router.get("/sandboxes/{sandbox}/metrics")
async def get_metrics(
    call: Read, e2b_state: SharedState, sandbox: str, start: float = 0, end: float = math.inf
) -> list[dict[str, Any]]:
    """Take a sample and return those kept.

    Sampling on request means that an unwatched sandbox costs nothing.
    """
    host, record = call.host, await views.existing(call, sandbox)
    samples = e2b_state.samples[record.id] = e2b_state.samples.pop(record.id, deque(maxlen=_SAMPLES_KEPT))
    if len(e2b_state.samples) > _SANDBOXES_KEPT:
        del e2b_state.samples[next(iter(e2b_state.samples))]
    slot, due = (
        host.slots.get(record.id),
        not samples or samples[-1]["timestampUnix"] + _SAMPLE_GAP <= host.clock.now(),
    )
    if due and slot and slot.guest and slot.record.state is State.RUNNING:
        try:
            samples.append(await _sample(host, record, slot.guest))
        except (TimeoutError, TorporError):
            if slot.record.state is State.RUNNING:
                raise
    return [sample for sample in samples if start <= sample["timestampUnix"] <= end]
