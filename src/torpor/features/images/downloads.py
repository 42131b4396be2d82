"""Fetches the URL of a Dockerfile's ADD, under the same rules as the build's commands."""

from __future__ import annotations

import asyncio
import base64
import contextlib
from collections.abc import Sequence
from email.utils import parsedate_to_datetime
from pathlib import Path
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

from torpor.core.host import Host
from torpor.errors import InvalidError, UnavailableError
from torpor.features.egress.feature import Egress
from torpor.images.layers import too_large
from torpor.network.flows import EgressHooks
from torpor.network.messages import Request, Response, header
from torpor.network.outbound import Outbound
from torpor.network.rules import Policy, parse_rules

_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)


def _request(url: str) -> Request:
    """A GET. A login in the URL becomes a header, so it is in no message and follows no redirect."""
    headers, parts = {"User-Agent": "torpor", "Accept": "*/*"}, urlsplit(url)
    login, _, server = parts.netloc.rpartition("@")
    if login:
        pair = unquote_to_bytes(login if ":" in login else f"{login}:")
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    return Request.to("GET", parts._replace(netloc=server).geturl(), headers)


async def download(host: Host, egress: Sequence[str] | None, url: str, target: Path, limit: int) -> int:
    """Write the file to `target`. Returns when it last changed, or 0 if the server does not say."""
    policy = Policy(None if egress is None else parse_rules(egress))
    outbound = Outbound("build", policy, host.use(Egress).uplink.dialer, EgressHooks())
    location = ""
    for _ in range(_MAX_REDIRECTS + 1):
        try:
            request = _request(url := urljoin(url, location))
        except ValueError as error:
            raise InvalidError(f"bad URL: {error}", code="invalid_url") from None
        async with outbound.request(request) as response:
            location = (header(response.headers, b"location") or b"").decode(errors="replace")
            if response.status in _REDIRECTS and location:
                continue
            if response.status != 200:
                message = f"{request.target} answered {response.status}"
                raise UnavailableError(message, code="download_failed", retryable=response.status >= 500)
            return await _save(response, target, limit)
    message = f"the URL redirects more than {_MAX_REDIRECTS} times"
    raise UnavailableError(message, code="download_failed", retryable=False)


async def _save(response: Response, target: Path, limit: int) -> int:
    if int(header(response.headers, b"content-length") or 0) > limit:
        raise too_large(limit)
    with target.open("wb") as file:
        async for data in response.body:
            if file.tell() + len(data) > limit:
                raise too_large(limit)
            await asyncio.to_thread(file.write, data)
    with contextlib.suppress(ValueError, OverflowError):
        changed = parsedate_to_datetime((header(response.headers, b"last-modified") or b"").decode())
        return min(max(int(changed.timestamp()), 0), 2**33)
    return 0
