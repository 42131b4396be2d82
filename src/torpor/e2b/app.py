"""One application for E2B's three kinds of address: its API, a sandbox's own services, and other ports."""

from __future__ import annotations

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from torpor import plugins
from torpor.core.host import Host
from torpor.e2b import addressing, errors
from torpor.e2b.envd.routing import SandboxRouter
from torpor.e2b.state import E2bState
from torpor.errors import TorporError


def build_app(host: Host) -> ASGIApp:
    control = FastAPI(openapi_url=None, redirect_slashes=False)
    control.state.host, control.state.e2b = host, (e2b_state := E2bState())
    for module in plugins.modules("torpor.e2b.control"):
        control.include_router(module.router)
    for kind in (TorporError, RequestValidationError, ValidationError, HTTPException, OSError, Exception):
        control.add_exception_handler(kind, _reply)
    sandbox_router = SandboxRouter(host, e2b_state)

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        address = addressing.address_of(scope)
        if address is not None or (scope["type"], scope["path"]) == ("http", "/files"):
            await sandbox_router.serve(address, scope, receive, send)
        else:
            await control(scope, receive, send)

    return serve


async def _reply(request: Request, error: Exception) -> Response:
    return errors.for_api(error)
