"""The middleware around every request: it applies the rate limit, ends a call whose key lapses, and logs."""

from __future__ import annotations

import logging
import time

from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from torpor.core import principal
from torpor.e2b import addressing
from torpor.errors import TorporError
from torpor.features.auth.keys import Keys
from torpor.features.auth.open_requests import OpenRequests
from torpor.features.auth.rate_limit import RateLimit
from torpor.routes.access import LOCAL

_POLICY_VIOLATION = 1008

log = logging.getLogger(__name__)


def wrap(app: ASGIApp, keys: Keys, *, local: bool) -> ASGIApp:
    limit, requests = keys.host.use(RateLimit), keys.host.use(OpenRequests)

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        # A connection's next request can begin in the context that its last one left.
        principal.current.set(None)
        scope, began, status = {**scope, LOCAL: local}, time.monotonic(), None
        lapsed: list[TorporError] = []

        async def sending(message: Message) -> None:
            nonlocal status
            status = 101 if message["type"] == "websocket.accept" else message.get("status", status)
            await send(message)

        try:
            with limit.request(_address(scope) or "", held=_cannot_repeat(scope), local=local):
                async with requests.track(lapsed.append):
                    await app(scope, receive, sending)
            if lapsed and scope["type"] == "websocket":
                await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
            elif lapsed and status is None:
                await JSONResponse({"error": lapsed[0].to_json()}, lapsed[0].status)(scope, receive, sending)
        finally:
            if log.isEnabledFor(level := logging.DEBUG if local else logging.INFO):
                _log(level, scope, status, time.monotonic() - began)

    return serve


def _address(scope: Scope) -> str | None:
    return scope["client"][0] if scope.get("client") else None


def _cannot_repeat(scope: Scope) -> bool:
    """Whether a refusal would lose the call: E2B's SDKs retry few, and a piped upload cannot be resent."""
    return addressing.is_ours(scope) or any(name == b"transfer-encoding" for name, _ in scope["headers"])


def _log(level: int, scope: Scope, status: int | None, seconds: float) -> None:
    """Log a request by its route's pattern, since a path or a query may hold a token."""
    who, route = principal.current.get(), getattr(scope.get("route"), "path", None)
    method = scope.get("method", "WEBSOCKET")
    fields = {
        "method": method,
        "route": route,
        "sandbox": scope.get("path_params", {}).get("sandbox", "")[:80] or None,
        "status": status,
        "ms": round(seconds * 1000, 1),
        "actor": who and who.name,
        "project": who and who.project_id,
        "client": _address(scope),
    }
    quiet = route is not None and "/health" in route
    log.log(logging.DEBUG if quiet else level, "%s %s %s", method, route or "-", status, extra=fields)
