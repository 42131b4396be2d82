"""Relays listener traffic, byte for byte, to the host that owns the sandbox."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import re
from typing import TYPE_CHECKING

import h11

from torpor.errors import NotFoundError
from torpor.features.fleet import routing
from torpor.features.fleet.link import Head, PeerConnection
from torpor.features.listeners.feature import Listeners
from torpor.network import pipes
from torpor.network.ingress.clients import Client
from torpor.network.ingress.reverse_proxy import ReverseProxy, host_name
from torpor.network.messages import header, without

if TYPE_CHECKING:
    from torpor.features.fleet.feature import Fleet

_LABEL = re.compile(r"\d+-([a-z0-9]+)\..+")


class _Relayed(Client):
    """A client whose connection another host has relayed to this one."""


class IngressRelay:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._host = fleet, fleet.host

    def share(self, front: ReverseProxy) -> ReverseProxy:
        front = dataclasses.replace(front, divert=self._elsewhere)
        self._fleet.link.handlers["visit"] = functools.partial(self._receive, front)
        return front

    async def _receive(self, front: ReverseProxy, wire: PeerConnection, head: Head, body: bytes) -> None:
        client = _Relayed(wire.reader, wire.writer)
        client.address = head["address"]
        await self._host.use(Listeners).clients.take(client, front.serve)

    async def _elsewhere(self, client: Client, request: h11.Request, unread: bytes) -> bool:
        headers = request.headers.raw_items()
        if (label := _LABEL.fullmatch(host_name(header(headers, b"host") or b""))) is None:
            return False
        sandbox_id, key = label[1], None if isinstance(client, _Relayed) else label[1]
        if self._host.slots.get(sandbox_id) or self._host.use(Listeners).of(sandbox_id):
            return False
        async with self._fleet.routing.reach(lambda: routing.of_sandbox(sandbox_id), key) as wire:
            if wire is None:
                with contextlib.suppress(NotFoundError):
                    await self._fleet.migration.take_in(sandbox_id)
                return False
            if isinstance(client, _Relayed) and not header(headers, b"upgrade"):
                # Or a connection that serves many sandboxes in turn would pass through ever more hosts.
                headers = [*without(headers, b"connection"), (b"Connection", b"close")]
            first = b"%s %s HTTP/%s" % (request.method, request.target, request.http_version)
            lines = [first, *(b"%s: %s" % each for each in headers), b"", unread]
            wire.write({"type": "visit", "address": client.address})
            wire.writer.write(b"\r\n".join(lines))
            owner = Client(wire.reader, wire.writer)
            await pipes.first(pipes.copy(owner, client), _until_left(client, owner))
        return True


async def _until_left(client: Client, owner: Client) -> None:
    """Copy the client's bytes to the owner, then leave a moment for the answer: TLS has no half-close."""
    await pipes.copy(client, owner)
    await asyncio.sleep(2)
