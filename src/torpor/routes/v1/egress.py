"""A sandbox's egress rules, and requests that the daemon makes for it."""

from __future__ import annotations

import base64
import dataclasses
from typing import Annotated, Any, Literal

from fastapi import Request as Incoming
from pydantic import Base64Bytes, BaseModel, Field

from torpor.bounds import MAX_JSON_BYTES, AtMost
from torpor.errors import UnavailableError
from torpor.features.egress.feature import Egress
from torpor.features.egress.requests import (
    DEFAULT_SECONDS,
    MAX_HEADERS,
    MAX_METHOD,
    MAX_SECONDS,
    MAX_URL,
    OutboundRequests,
)
from torpor.features.recovery import effects
from torpor.features.recovery.journal import Journal
from torpor.network.messages import Request
from torpor.network.rules import FEW_RULES
from torpor.records.sandboxes import SandboxRecord
from torpor.routes.access import Run
from torpor.routes.common import Body, make_router, while_connected
from torpor.routes.views import SandboxView, sandbox_view

router = make_router("egress")

_MAX_HEADER_TEXT = 256 << 10
_Rule = Annotated[Any, Field(json_schema_extra={"type": "string"})]  # `Rule.parse` says what is wrong with it
_HeaderText = Annotated[str, AtMost(_MAX_HEADER_TEXT)]


def _check_size(headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
    if sum(len(name) + len(value) for name, value in headers) > _MAX_HEADER_TEXT:
        raise ValueError(f"they are over {_MAX_HEADER_TEXT >> 10} KiB in all")
    return headers


class SetEgress(Body):
    egress: Annotated[list[_Rule], FEW_RULES] | None = Field(
        description="Hosts, *.wildcards, addresses and ranges, each with an optional port. Null is no limit."
    )
    unlisted: Literal["deny", "ask"] = "deny"


class MakeRequest(Body):
    method: str = Field(default="GET", max_length=MAX_METHOD)
    url: str = Field(max_length=MAX_URL)
    headers: Annotated[list[tuple[_HeaderText, _HeaderText]], AtMost(MAX_HEADERS, then=_check_size)] = []
    content: Annotated[Base64Bytes, AtMost(MAX_JSON_BYTES)] = b""
    blocking: bool = Field(default=True, description="Whether the sandbox sleeps until the reply has come.")
    timeout: float = Field(default=DEFAULT_SECONDS, gt=0, le=MAX_SECONDS)


class ReplyView(BaseModel):
    status_code: int
    reason: str
    headers: list[tuple[str, str]]
    content: str = Field(description="In Base64, with any Content-Encoding still applied.")


@router.put("/sandboxes/{sandbox}/egress")
async def set_egress(call: Run, sandbox: str, body: SetEgress) -> SandboxView:
    """Replace the rules for where a sandbox may connect."""
    found, egress = await call.sandbox(sandbox), call.host.use(Egress)
    record = await call.once(
        SandboxRecord, lambda r: egress.set_rules(found.id, body.egress, body.unlisted, r)
    )
    return sandbox_view(call.host, record)


@router.post("/sandboxes/{sandbox}/requests")
async def make_request(call: Run, incoming: Incoming, sandbox: str, body: MakeRequest) -> ReplyView:
    """Have the daemon make an HTTP request for the sandbox, under its egress rules and with its secrets.

    With an idempotency key, the reply is stored.
    """
    found, requests = await call.sandbox(sandbox), call.host.use(OutboundRequests)
    request = dataclasses.replace(Request.to(body.method, body.url, body.headers, body.content), origin="sdk")

    unrepeatable_key = call.key
    if call.key and call.host.use(Journal).settings.honours_keys(found.spec, request.target):
        unrepeatable_key, request = None, effects.under_key(request, call.key)

    async def work(_: object) -> ReplyView:
        async with requests.at_most_once(found.project_id, unrepeatable_key, request):
            reply = await requests.send(found.id, request, blocking=body.blocking, timeout=body.timeout)
        content = base64.b64encode(reply.content).decode()
        return ReplyView(
            status_code=reply.status, reason=reply.reason, headers=reply.headers, content=content
        )

    if (view := await while_connected(incoming.receive, call.once(ReplyView, work))) is None:
        raise UnavailableError("the caller has gone", code="connection_lost")
    return view
