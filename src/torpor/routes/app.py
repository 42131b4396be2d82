"""The application: every router, and one format for every error."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

import torpor
from torpor import plugins
from torpor.core.host import Host, coded_errors
from torpor.errors import InvalidError, NotFoundError, RateLimitError, TorporError
from torpor.routes import schema_names

_SIZES = ("cpus", "memory_mb", "disk_mb", "size_mb")
_DURATIONS = ("ttl", "timeout", "idle_timeout", "wake_after", "expires_in")
_DESCRIPTION = """\
Sandboxes for AI agents that cost nothing while they wait. Durations are seconds, and moments are seconds
since 1970. `{sandbox}` is an id or a name. A request that changes something may carry `Idempotency-Key`.
Every error has a stable `code`, and `retryable` says whether sending it again is safe and may succeed.
A key that makes too many calls gets 429, with `Retry-After`.

Terminals and tunnels are WebSockets, which this document cannot describe: see the manual's pages on processes
and on ssh."""

log = logging.getLogger(__name__)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return schema_names.publish(super().openapi())


def build_app(host: Host | None) -> FastAPI:
    """Build the application. With no host, it can only give its OpenAPI document."""
    app = _App(
        title="Torpor",
        version=torpor.__version__,
        description=_DESCRIPTION,
        openapi_url="/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.host = host
    for module in plugins.modules("torpor.routes.v1"):
        # `include_router` would analyse each route a second time, for half a second at each start.
        app.router.routes += module.router.routes
    for kind in (TorporError, RequestValidationError, HTTPException, OSError, UnicodeError, Exception):
        app.add_exception_handler(kind, _reply)
    return app


def _depth(error: Mapping[str, Any]) -> int:
    return len(error["loc"])


def as_torpor_error(error: Exception) -> TorporError:
    if isinstance(error, RequestValidationError):
        # A field that takes text or a list has an error for each, and the deeper one is to the point.
        found = error.errors()
        first = max((each for each in found if each["loc"][:2] == found[0]["loc"][:2]), key=_depth)
        field = str(first["loc"][1 if len(first["loc"]) > 1 else 0])[:80]
        within = ".".join(part for part in map(str, first["loc"][2:]) if not part.startswith("function-"))[
            :120
        ]
        code = "invalid_size" if field in _SIZES else "invalid_duration" if field in _DURATIONS else None
        message = f"bad value for {field}: {first['msg'][:1].lower()}{first['msg'][1:200]}"
        return InvalidError(f"{message} (at {within})" if within else message, code=code)
    if isinstance(error, HTTPException):
        if error.status_code == 404:
            return NotFoundError(
                "this server has no such route; it may be older than the client", code="no_route"
            )
        return InvalidError(str(error.detail))
    if isinstance(
        getattr(error, "orig", error), UnicodeEncodeError
    ):  # JSON can spell such text; UTF-8 cannot
        return InvalidError("some text in the request has half of a surrogate pair; send valid Unicode")
    try:
        with coded_errors():
            raise error
    except TorporError as coded:
        return coded
    except Exception:
        log.exception("a request failed")
        return TorporError(f"the daemon failed ({type(error).__name__}: {error}); daemon.log has the details")


async def _reply(request: Request, error: Exception) -> Response:
    coded, headers = as_torpor_error(error), None
    body: Mapping[str, object] = coded.to_json()
    status = coded.status
    if isinstance(error, HTTPException):
        status, headers = error.status_code, error.headers
    elif status == 401:
        headers = {"www-authenticate": "Bearer"}
    elif isinstance(coded, RateLimitError):
        headers = {"retry-after": str(coded.retry_after)}
    # A message may quote text that is not valid Unicode.
    message = str(coded).encode(errors="backslashreplace").decode()
    return JSONResponse({"error": {**body, "message": message}}, status, headers)
