"""Sends the requests of E2B's SDKs to `torpor.e2b`, which is loaded at the first of them."""

from __future__ import annotations

from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from torpor.e2b import addressing


def mount(app: FastAPI) -> None:
    app.add_middleware(_Switch)


class _Switch:
    def __init__(self, app: ASGIApp) -> None:
        self._native = app
        self._e2b: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not addressing.is_ours(scope):
            return await self._native(scope, receive, send)
        if self._e2b is None:
            from torpor.e2b.app import build_app

            self._e2b = build_app(scope["app"].state.host)
        await self._e2b(scope, receive, send)
