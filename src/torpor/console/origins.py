"""Refuses requests from other sites: cross-site requests, and DNS rebinding."""

from __future__ import annotations

import contextlib
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from torpor.errors import ForbiddenError
from torpor.features.serving import Serving

ENTRANCE = "torpor.entrance"  # in the scope of a forwarded call: the URLs of the host that it came to
_PAGES = ("/console", "/a/")


def own_urls(serving: Serving) -> list[str]:
    return [url for url in (serving.settings.public_url, serving.listen_url) if url]


def _is_ours(urls: list[str], scheme: str, authority: str) -> bool:
    """Whether a Host header is safe. Only a name can be rebound, and TLS would fail the certificate check."""
    with contextlib.suppress(ValueError):
        name = urlsplit(f"//{authority}").hostname or ""
        known = [urlsplit(url).hostname for url in urls]
        return scheme in ("https", "wss") or name in ("localhost", *known) or bool(ipaddress.ip_address(name))
    return False


def _refusal(scope: Scope) -> ForbiddenError | None:
    is_page = scope["path"] == "/" or scope["path"].startswith(_PAGES)
    if not is_page and not (
        scope["path"].startswith("/v1/") and any(k == b"origin" for k, _ in scope["headers"])
    ):
        return None
    headers, serving = Headers(scope=scope), scope["app"].state.host.use(Serving)
    authority, origin = headers.get("host", "").lower(), headers.get("origin")
    if not _is_ours([*own_urls(serving), *scope.get(ENTRANCE, ())], scope["scheme"], authority):
        message = "this server does not go by that name; if it should, start it with --public-url"
        return ForbiddenError(message, code="wrong_host")
    if origin is not None and origin.lower() not in (
        f"http://{authority}",
        f"https://{authority}",
        serving.settings.public_url,
    ):
        return ForbiddenError("a page of another site may not call this server", code="wrong_origin")
    return None


class SameSiteOnly:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (error := _refusal(scope)) is None:
            await self._app(scope, receive, send)
        elif "text/html" in Headers(scope=scope).get("accept", ""):  # a person has opened a page
            await PlainTextResponse(f"{error} [{error.code}]", error.status)(scope, receive, send)
        else:
            await JSONResponse({"error": error.to_json()}, error.status)(scope, receive, send)
