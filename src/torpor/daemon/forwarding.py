"""Forwards each call in a fleet to the host that owns its subject. That host checks the key and answers."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import signal
import sys
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from fastapi.responses import JSONResponse
from starlette.datastructures import QueryParams
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from torpor.bounds import MAX_JSON_BYTES
from torpor.console.origins import ENTRANCE, own_urls
from torpor.daemon import relay
from torpor.errors import TorporError, UnauthorizedError, UnavailableError
from torpor.features.fleet import draining, placement, routing
from torpor.features.fleet.feature import Fleet
from torpor.features.fleet.link import Head, PeerConnection
from torpor.features.fleet.placement import Detour
from torpor.features.serving import Serving
from torpor.records import hosts
from torpor.routes.access import LOCAL, authenticate

_MAX_HOPS = 6
_SANDBOX = re.compile(r"(?:/\w+){0,2}?/sandboxes/([^/]+)(/.*)?", re.DOTALL)
_SANDBOX_ID = re.compile(r"sb[a-z2-7]{14}")
_SANDBOX_HOST = re.compile(rb"\d+-(sb[a-z2-7]{14})\..*")
_APPROVAL = re.compile(r"/(?:v1/approvals|a)/([^/]+)(/.*)?", re.DOTALL)
_STORED = re.compile(r"/v1/(checkpoints|volumes)/([^/]+)(/usage)?")
_E2B_VOLUME = re.compile(r"/(?:volumecontent|volumes)/([^/]+)(/.*)?")
_DRAIN = re.compile(r"/v1/hosts/([^/]+)/drain")
# These calls go to the leader, since each relies on what an earlier call left in one host's memory or cache.
_ON_THE_LEADER = re.compile(
    r"/v1/(console/sign-in|image-uploads(/.*)?|image-cache)|/console/session|/(v./)?templates\b.*"
)


def join(fleet: Fleet, local: ASGIApp, remote: ASGIApp, stopping: asyncio.Event) -> tuple[ASGIApp, ASGIApp]:
    """Put forwarding in front of both applications, and have a signal drain the host before it stops."""

    async def leave() -> None:
        try:
            if fleet.lease.holds:
                await draining.leave(fleet)
        finally:
            stop()

    def stop() -> None:
        fleet.records.give_up()
        stopping.set()

    def lease_lost() -> None:
        """Restart or stop after losing the lease: memory is stale, and nothing begun can commit."""
        if fleet.rejoins:
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
        stop()

    def signalled() -> None:
        if fleet.leaving:
            return stop()
        fleet.leaving, fleet.rejoins = True, False
        fleet.host.tasks.spawn(leave())

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled)
    # systemd sends this along with SIGTERM, and it must not count as the second signal.
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, lambda: None)
    router = _Router(fleet, {True: local, False: remote})
    fleet.on_given_up, fleet.link.handlers["call"] = lease_lost, router.answer
    fleet.host.tasks.spawn(fleet.link.serve())
    return router.entrance(local=True), router.entrance(local=False)


class _ReplayableRequest:
    """Records the start of a request, so that it can be replayed on another host."""

    def __init__(self, receive: Receive) -> None:
        self._receive, self._size, self._at = receive, 0, 0
        self._kept: list[Message] = []

    @property
    def whole(self) -> bool:
        return self._size <= MAX_JSON_BYTES

    def rewind(self) -> None:
        self._at = 0

    async def receive(self) -> Message:
        if self._at < len(self._kept):
            self._at += 1
            return self._kept[self._at - 1]
        message = await self._receive()
        self._size += len(message.get("body", b"")) + 64
        self._kept = [*self._kept, message] if self.whole else []
        self._at = len(self._kept)
        return message


class _Router:
    def __init__(self, fleet: Fleet, apps: dict[bool, ASGIApp]) -> None:
        self._fleet, self._apps = fleet, apps

    def entrance(self, *, local: bool) -> ASGIApp:
        urls = own_urls(self._fleet.host.use(Serving))

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            await self._route({**scope, LOCAL: local, ENTRANCE: urls}, receive, send, Detour(), 0)

        return serve

    async def answer(self, wire: PeerConnection, head: Head, body: bytes) -> None:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            detour = Detour(head["tried"], head["placed"], head["lent"], forwarded=True)
            scope = {**scope, LOCAL: head["local"], ENTRANCE: head.get("entrance", ())}
            await self._route(scope, receive, send, detour, head["hops"])

        await relay.answer(wire, head, app)

    async def _route(self, scope: Scope, receive: Receive, send: Send, detour: Detour, hops: int) -> None:
        begun, request = False, _ReplayableRequest(receive)

        async def sending(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        async def served_elsewhere(query: routing.Query, key: object = None, *, wait: bool = True) -> bool:
            async with self._fleet.routing.reach(query, None if hops else key, wait=wait) as wire:
                if wire is not None and hops >= _MAX_HOPS:
                    raise UnavailableError("it keeps moving between hosts; try again", code="sandbox_moved")
                if wire is not None:
                    about = {"local": scope[LOCAL], "entrance": scope[ENTRANCE], "hops": hops + 1}
                    about |= {name: getattr(detour, name) for name in ("tried", "placed", "lent")}
                    await relay.call(wire, about, scope, request.receive, sending)
                return wire is not None

        try:
            subject = None if detour.lent else await self._subject(scope)
            if subject and await served_elsewhere(*subject, wait=not _any_host_knows(scope)):
                return
            for _ in range(_MAX_HOPS):
                if not await self._serve_here(scope, request, sending, detour):
                    return
                request.rewind()
                if await served_elsewhere(await self._follow(scope, detour)):
                    return
            raise UnavailableError("no host can take this call now; try again", code="no_capacity")
        except (TorporError, OSError) as error:
            if begun:
                return  # the server closes a connection whose answer is not complete
            if not isinstance(error, TorporError):
                error = UnavailableError(f"the link to its host broke: {error}", code="connection_lost")
            if scope["type"] == "websocket":
                return await send({"type": "websocket.close", "code": 1013})
            await JSONResponse({"error": error.to_json()}, error.status)(scope, receive, send)

    async def _serve_here(
        self, scope: Scope, request: _ReplayableRequest, send: Send, detour: Detour
    ) -> bool:
        """Serve a call on this host. True if it needs another host, in which case its error was not sent."""
        held_back, detour.to, detour.ready, detour.foreign = False, None, None, None

        async def sending(message: Message) -> None:
            nonlocal held_back
            if message["type"] == "http.response.start":
                held_back = message["status"] >= 400 and detour.to is not None and request.whole
            if not held_back:
                await send(message)

        placement.detour.set(detour)
        try:
            await self._apps[scope[LOCAL]](scope, request.receive, sending)
        finally:
            placement.detour.set(None)
        return held_back

    async def _follow(self, scope: Scope, detour: Detour) -> routing.Query:
        to, foreign = detour.to or "", detour.foreign
        if detour.ready is not None:
            await asyncio.wait([detour.ready])
        if foreign and scope["path"].endswith("/promote") and (found := _SANDBOX.fullmatch(scope["path"])):
            fork = await self._fleet.host.find(await self._project(scope) or "", found[1])
            if fork.source_id == foreign:  # the two must be under one host's locks
                await self._fleet.migration.hand_over(fork.id, to)
        return (lambda: routing.of_sandbox(foreign)) if foreign else (lambda: sa.literal(to))

    async def _project(self, scope: Scope) -> str | None:
        with contextlib.suppress(UnauthorizedError):  # the route will say so
            return (await authenticate(self._fleet.host, HTTPConnection(scope))).project_id
        return None

    async def _subject(self, scope: Scope) -> tuple[routing.Query, object] | None:
        """A query for the host that owns the call's subject, and a key under which to cache the answer."""
        path, method = scope["path"], scope.get("method")
        if reference := _sandbox_named(scope):
            if self._fleet.host.slots.get(reference):
                return None
            if _SANDBOX_ID.fullmatch(reference):
                return lambda: routing.of_sandbox(reference), reference
            project = await self._project(scope)
            return (lambda: routing.of_sandbox(reference, project), (project, reference)) if project else None
        if approval := _APPROVAL.fullmatch(path):
            return lambda: routing.of_approval(approval[1]), None
        if volume := _E2B_VOLUME.fullmatch(path):
            return lambda: routing.of_volume_id(volume[1]), None
        if drain := _DRAIN.fullmatch(path):
            return lambda: sa.literal(drain[1]), None
        if (
            (stored := _STORED.fullmatch(path))
            and (method in ("DELETE", "PATCH") or stored[3])
            and (owner := await self._project(scope))
        ):
            of: Callable[..., Any] = routing.of_volume if stored[1] == "volumes" else routing.of_checkpoint
            return lambda: of(stored[2], owner), None
        if _ON_THE_LEADER.fullmatch(path) or (method, path) == ("POST", "/v1/images"):
            return lambda: hosts.LEADER, None
        return None


def _sandbox_named(scope: Scope) -> str | None:
    if found := _SANDBOX.fullmatch(scope["path"]):
        return found[1]
    for name, value in scope["headers"]:  # as E2B's clients name one
        if name == b"e2b-sandbox-id":
            return str(value.decode("latin-1"))
        if name == b"host" and (label := _SANDBOX_HOST.fullmatch(value)):
            return str(label[1].decode())
    return None


def _any_host_knows(scope: Scope) -> bool:
    """Whether the records alone can answer, so that the call need not wait for a host that is down."""
    if scope.get("method") != "GET":
        return False
    if found := _SANDBOX.fullmatch(scope["path"]):
        return found[2] in (None, "/checkpoints", "/family", "/latest-events")
    if _APPROVAL.fullmatch(scope["path"]):
        query = QueryParams(scope["query_string"])
        return not (scope["path"].endswith("/changes") or "wait" in query or query.get("whole") == "true")
    return False
