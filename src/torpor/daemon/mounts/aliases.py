"""Aliases for the health check and the OpenAPI document, where load balancers and code generators look."""

from __future__ import annotations

from fastapi import FastAPI

from torpor.routes.v1.daemon import get_health


def mount(app: FastAPI) -> None:
    async def describe() -> object:
        return app.openapi()

    for path in ("/health", "/healthz"):
        app.add_api_route(path, get_health, methods=["GET", "HEAD"], include_in_schema=False)
    app.add_api_route("/openapi.json", describe, include_in_schema=False)
