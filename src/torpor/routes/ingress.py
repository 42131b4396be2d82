"""Shares the daemon's TCP port with the listeners under a domain."""

from __future__ import annotations

import asyncio
import dataclasses
import re
from collections.abc import Callable
from typing import Any, cast

from torpor.core.host import Host
from torpor.errors import InvalidError
from torpor.features.listeners.feature import Domain, Listeners
from torpor.network.ingress.reverse_proxy import host_name
from torpor.network.messages import MAX_HEAD
from torpor.routes.head_limits import BoundedHttp

_DOMAIN = re.compile(r"([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.)*[a-z]([a-z0-9-]{0,61}[a-z0-9])?")
_HOST = re.compile(rb"\nhost:[ \t]*(\S*)[ \t]*\r?\n", re.IGNORECASE)
_END_OF_HEAD = re.compile(rb"\n\r?\n")


def listener_options(host: Host, domain: str | None, *, scheme: str, port: int) -> dict[str, Any]:
    """Options for uvicorn. Listeners get each connection whose first request is for `PORT-ID.DOMAIN`."""
    if domain is None:
        return {}
    name = domain.strip().lower().removeprefix("*.").strip(".")
    if len(name) > 220 or not _DOMAIN.fullmatch(name):
        message = f"{domain[:80]!r} is not a listener domain; write a name such as sandboxes.example.com"
        raise InvalidError(message, code="invalid_setting")
    listeners = host.use(Listeners)
    listeners.domain = Domain(scheme, name, port)
    front = dataclasses.replace(listeners.front, secure=scheme == "https")
    if host.cluster.shared:
        from torpor.features.fleet.feature import Fleet

        front = host.use(Fleet).ingress_relay.share(front)
    ours = re.compile(rf"\d+-[a-z0-9]+\.{re.escape(name)}")

    def protocol(**options: Any) -> asyncio.Protocol:
        def choose(requested: str) -> asyncio.Protocol:
            if ours.fullmatch(requested):
                return listeners.clients.protocol(front.serve)
            return BoundedHttp(**options)

        return _Switch(choose, front.timeout)

    return {"http": protocol}


class _Switch(asyncio.Protocol):
    """Reads as far as the Host header, then hands the connection and those bytes to the chosen protocol."""

    def __init__(self, choose: Callable[[str], asyncio.Protocol], timeout: float) -> None:
        self._choose, self._timeout = choose, timeout
        self._head = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(self._timeout, self._transport.abort)

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._head += data
        end = _END_OF_HEAD.search(self._head)
        found = _HOST.search(self._head, 0, end.end() if end else MAX_HEAD)
        if found or end or len(self._head) > MAX_HEAD:
            self._timer.cancel()
            chosen = self._choose(host_name(found[1]) if found else "")
            self._transport.set_protocol(chosen)
            chosen.connection_made(self._transport)
            chosen.data_received(self._head)
