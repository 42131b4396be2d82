"""The one HTML page, and the files that it loads."""

from __future__ import annotations

import functools
import hashlib
import json
import secrets
from pathlib import Path
from typing import Any

from starlette.responses import HTMLResponse, Response

from torpor.errors import NotFoundError

_ASSETS = Path(__file__).parent / "assets"
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
# Trusted Types make the browser refuse any assignment of text as HTML. The nonce is for xterm.js's styles.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'nonce-{nonce}'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
HEADERS = {
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",  # an approval's link is in the address
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "x-robots-tag": "noindex",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


def page(script: str, data: Any = None, status: int = 200) -> Response:
    """Render the page for a script and its `data`. `<` is escaped, so the data cannot end its element."""
    nonce, text = secrets.token_urlsafe(16), json.dumps(data).replace("<", "\\u003c")
    html = (_ASSETS / "page.html").read_text().format(script=script, nonce=nonce, data=text)
    return HTMLResponse(html, status, HEADERS | {"content-security-policy": _POLICY.format(nonce=nonce)})


@functools.cache
def _files() -> dict[str, Path]:
    return {
        path.relative_to(_ASSETS).as_posix(): path for path in _ASSETS.rglob("*") if path.suffix in _TYPES
    }


def asset(name: str, cached_tag: str | None) -> Response:
    if name not in (files := _files()):
        raise NotFoundError("the console has no such file", code="no_route")
    content = files[name].read_bytes()
    headers = HEADERS | {"cache-control": "no-cache", "etag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
    if cached_tag == headers["etag"]:
        return Response(None, 304, headers)
    return Response(content, headers=headers, media_type=_TYPES[files[name].suffix])
