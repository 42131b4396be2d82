"""Listeners: their records, their URLs and tokens, and the sockets that serve them.

HTTP listeners share one socket. Each has a loopback address of its own, which needs no DNS and which
a browser takes for a separate site, with separate cookies. Only a raw TCP listener holds a socket.
"""

from __future__ import annotations

import asyncio
import base64
import dataclasses
import functools
import hmac
import logging
import re
import secrets
from collections.abc import Callable

import sqlalchemy as sa
from pydantic import Field

from torpor.core import moves, principal
from torpor.core.feature import Feature
from torpor.core.host import Host
from torpor.core.ids import new_id
from torpor.core.moves import Move
from torpor.core.tasks import Job
from torpor.errors import (
    ConflictError,
    ForbiddenError,
    InvalidError,
    LimitError,
    NotFoundError,
    UnavailableError,
)
from torpor.features.listeners.ports import Ports
from torpor.guest.proxy_env import PROXY_PORT
from torpor.network.ingress import auth
from torpor.network.ingress.clients import Client, Clients, bind
from torpor.network.ingress.reverse_proxy import ReverseProxy, Site
from torpor.records import listeners
from torpor.records.listeners import ListenerRecord, table
from torpor.records.sandboxes import SandboxRecord, State
from torpor.settings import Duration, Section

MAX_LISTENERS = 64
_REBIND_SECONDS = 2
_HOST_HEADER = re.compile(r"([A-Za-z0-9._-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\])(:\d{1,5})?", re.ASCII)

log = logging.getLogger(__name__)


class ListenerSettings(Section):
    listener_port: int | None = Field(default=None, ge=1, le=65535)  # of new HTTP listeners
    listener_connections: int = Field(default=256, ge=1, le=2048)  # for each sandbox
    listener_total_connections: int = Field(default=4096, ge=1)
    listener_patience: Duration = Field(default=30, gt=0)


@dataclasses.dataclass(frozen=True)
class Domain:
    scheme: str
    name: str
    port: int


def check_not_proxy(port: int) -> None:
    if port == PROXY_PORT:  # its clients would use the sandbox's egress rules and secrets
        message = f"port {port} is the sandbox's own proxy; serve on another port"
        raise InvalidError(message, code="invalid_port")


def _name(listener: ListenerRecord) -> str:
    return f"{listener.port}-{listener.sandbox_id}"


def _socket_of(listener: ListenerRecord) -> tuple[str, int]:
    return listener.address if listener.tcp else "lo", listener.host_port


class Listeners(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.settings = ListenerSettings.load()
        self.ports = Ports(host, self.settings.listener_connections)
        self.clients = Clients(self.settings.listener_total_connections)
        self.front = ReverseProxy(self.clients, self._site, host.clock.now, self.settings.listener_patience)
        self.domain: Domain | None = None
        self.resolvers: list[Callable[[str], Site | None]] = []  # asked about a host that no listener has
        self._by_sandbox: dict[str, dict[str, ListenerRecord]] = {}
        self._by_host: dict[str, ListenerRecord] = {}  # HTTP listeners, by address and by name
        self._servers: dict[tuple[str, int], asyncio.Server] = {}
        self._unbound: set[tuple[str, int]] = set()
        self._rebinding: Job | None = None
        self._changing = asyncio.Lock()

    async def started(self) -> None:
        await self._load(self.host.cluster.owns(table.c.sandbox_id))

    async def arrived(self, record: SandboxRecord) -> None:
        await self._load(table.c.sandbox_id == record.id)

    def departed(self, record: SandboxRecord) -> None:
        for listener in self.of(record.id):
            self._forget(listener)

    async def _load(self, among: sa.ColumnElement[bool]) -> None:
        for listener in (found := await self.host.records.read(lambda c: listeners.where(c, among))):
            self._index(listener)
        if found:
            await self._bind_all()
        if self._unbound:
            self._rebinding = self._rebinding or self.host.tasks.job(self._bind_all)
            self._rebinding.run_by()

    async def close(self) -> None:
        for server in self._servers.values():
            server.close()
        await self.clients.close()

    def row_updated(self, connection: sa.Connection, before: SandboxRecord, after: SandboxRecord) -> None:
        if after.state is State.TERMINATED:
            connection.execute(table.delete().where(table.c.sandbox_id == after.id))

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if after.state is State.TERMINATED:
            for listener in self.of(after.id):
                self._forget(listener)
        elif after.state is State.SLEEPING and before and before.state is State.RUNNING:
            who = principal.current.get()
            if who and who.name != "guest":  # a handler that asks for the sleep itself means it
                self.ports.fell_asleep(after.id)

    def of(self, sandbox_id: str) -> list[ListenerRecord]:
        return sorted(self._by_sandbox.get(sandbox_id, {}).values(), key=lambda each: (each.port, each.tcp))

    def get(self, sandbox_id: str, listener_id: str) -> ListenerRecord:
        if listener := self._by_sandbox.get(sandbox_id, {}).get(listener_id):
            return listener
        message = "this listener is closed; listener(port) opens a new one"
        raise NotFoundError(message, code="listener_not_found", sandbox_id=sandbox_id)

    def token(self, listener: ListenerRecord) -> str:
        digest = hmac.digest(self.host.operator_key, f"listener:{listener.id}".encode(), "sha256")
        return "tl" + base64.b32encode(digest[:25]).decode().lower()

    def url(self, listener: ListenerRecord, reached_at: str | None = None) -> str:
        """A listener's URL. `reached_at` is the name by which the caller knows this host."""
        if listener.tcp:
            return f"tcp://{(listener.public and reached_at) or '127.0.0.1'}:{listener.host_port}"
        if (domain := self.domain) is None:
            return f"http://{listener.address}:{listener.host_port}"
        usual = domain.port == (443 if domain.scheme == "https" else 80)
        return f"{domain.scheme}://{_name(listener)}.{domain.name}{'' if usual else f':{domain.port}'}"

    def link(self, listener: ListenerRecord, expires_at: float) -> str:
        if listener.tcp:
            raise InvalidError("a raw TCP listener has no token, and so no link", code="no_link")
        value = auth.link_value(self.token(listener), expires_at)
        return f"{self.url(listener)}/?{auth.PARAMETER}={value}"

    async def open(
        self,
        record: SandboxRecord,
        port: int,
        *,
        public: bool = False,
        tcp: bool = False,
        host_header: str | None = None,
        host_port: int | None = None,
    ) -> ListenerRecord:
        """Open a port, or change the options of one that is open. It wakes nothing."""
        check_not_proxy(port)
        if host_header is not None and tcp:
            raise InvalidError("raw TCP has no Host to rewrite; leave out host_header or tcp")
        if host_header is not None and not _HOST_HEADER.fullmatch(host_header):
            message = f"{host_header[:80]!r} is not a host; write a form such as localhost:3000"
            raise InvalidError(message, code="invalid_host_header")
        if host_port is not None and not tcp:
            raise InvalidError(
                "only raw TCP has a port of its own on the host; add tcp or leave out host_port"
            )
        if host_port is not None and principal.current.get() != principal.LOCAL:  # it could pose as a service
            raise ForbiddenError(
                "only the host's owner can choose a host_port, on that host and with no API key"
            )
        return await self.host.tasks.shielded(
            self._open(record.id, port, public, tcp, host_header, host_port)
        )

    async def _open(
        self,
        sandbox_id: str,
        port: int,
        public: bool,
        tcp: bool,
        host_header: str | None,
        host_port: int | None,
    ) -> ListenerRecord:
        async with self.host.slots.locked(sandbox_id) as slot, self._changing:
            moves.require(slot.record, Move.UPDATE)
            former = next(
                (each for each in self.of(sandbox_id) if (each.port, each.tcp) == (port, tcp)), None
            )
            new = dataclasses.replace(
                former or self._draft(slot.record, port, tcp), public=public, host_header=host_header
            )
            if former and host_port not in (None, former.host_port):
                message = f"port {port} is open at the host's port {former.host_port}; close it first"
                raise ConflictError(message, code="host_port_taken")
            if former is None:
                if host_port and host_port in (
                    each.host_port for one in self._by_sandbox.values() for each in one.values()
                ):
                    raise ConflictError(
                        f"another listener has the host's port {host_port}", code="host_port_taken"
                    )
                new = dataclasses.replace(
                    new, agent_id=principal.agent_id(), host_port=host_port or new.host_port
                )
            elif new != former:
                principal.require_agent_made(former.agent_id, f"the listener on port {port}", "change")
            if tcp:
                new = dataclasses.replace(new, address="0.0.0.0" if public else "127.0.0.1")
            if former and former.address != new.address:
                self._unbind(former)
            try:
                new = await self._bind(new)
                if new != former:
                    await self.host.records.write(lambda connection: self._put(connection, new))
            except Exception:
                if former is None or former.address != new.address:
                    self._unbind(new)
                    await self._bind_all()
                raise
            self._index(new)
            if former and former.public and not public:
                self.clients.drop(new.id)
            return new

    def _draft(self, record: SandboxRecord, port: int, tcp: bool) -> ListenerRecord:
        if len(self.of(record.id)) >= MAX_LISTENERS:
            message = f"it has {MAX_LISTENERS} listeners, the most allowed; close one first"
            raise LimitError(message, code="too_many_listeners", sandbox_id=record.id)
        # Never 127.0.*, where the host's own services keep their cookies.
        while (address := "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in "abc")) in self._by_host:
            pass
        shared = self.settings.listener_port or next((n for kind, n in self._servers if kind == "lo"), 0)
        where = address, 0 if tcp else shared
        return ListenerRecord(
            new_id("l"), record.project_id, record.id, port, tcp, False, None, *where, self.host.clock.now()
        )

    def _put(self, connection: sa.Connection, listener: ListenerRecord) -> None:
        listeners.put(connection, listener)
        self._add_event(connection, listener, "listener_opened")

    def _add_event(self, connection: sa.Connection, listener: ListenerRecord, kind: str) -> None:
        data = {"port": listener.port, "tcp": listener.tcp, "public": listener.public}
        self.host.events.add(connection, listener.project_id, listener.sandbox_id, kind, data)

    async def remove(self, sandbox_id: str, listener_id: str) -> None:
        """Close a listener and end its connections. Harmless if it is closed already."""

        def write(connection: sa.Connection, listener: ListenerRecord) -> None:
            connection.execute(table.delete().where(table.c.id == listener.id))
            self._add_event(connection, listener, "listener_closed")

        async def work() -> None:
            async with self.host.slots.locked(sandbox_id):
                if listener := self._by_sandbox.get(sandbox_id, {}).get(listener_id):
                    principal.require_agent_made(listener.agent_id, "this listener", "close")
                    await self.host.records.write(lambda connection: write(connection, listener))
                    self._forget(listener)

        await self.host.tasks.shielded(work())

    def _index(self, listener: ListenerRecord) -> None:
        self._by_sandbox.setdefault(listener.sandbox_id, {})[listener.id] = listener
        if not listener.tcp:
            self._by_host[listener.address] = self._by_host[_name(listener)] = listener

    def _forget(self, listener: ListenerRecord) -> None:
        del self._by_sandbox[listener.sandbox_id][listener.id]
        if not self._by_sandbox[listener.sandbox_id]:
            del self._by_sandbox[listener.sandbox_id]
        if not listener.tcp:
            del self._by_host[listener.address], self._by_host[_name(listener)]
        self._unbind(listener)
        self.clients.drop(listener.id)

    async def _bind(self, listener: ListenerRecord) -> ListenerRecord:
        """Bind a listener's socket if it is not bound. One with no port on the host yet is given one."""
        address, port = _socket_of(listener)
        if (address, port) not in self._servers:
            try:
                bound = bind(address, port or None)
            except OSError as error:
                message = f"cannot listen on the host's port {port or ''}: {error.strerror}"
                advice = "; free the port, or close the listener and open a new one"
                raise UnavailableError(message + advice, code="host_port_taken", retryable=False) from error
            listener = dataclasses.replace(listener, host_port=bound.getsockname()[1])
            serve = functools.partial(self._serve_raw, listener) if listener.tcp else self.front.serve
            self._servers[_socket_of(listener)] = await self.clients.accept(bound, serve)
        return listener

    def _unbind(self, listener: ListenerRecord) -> None:
        if listener.tcp and (server := self._servers.pop(_socket_of(listener), None)):
            server.close()

    async def _bind_all(self) -> float | None:
        """Bind every listener, and return when to retry.

        A taken port is retried, since the URL must not change.
        """
        failed = set()
        for sandbox_id in list(self._by_sandbox):
            for listener in self.of(sandbox_id):
                if (where := _socket_of(listener)) in failed:
                    continue
                try:
                    await self._bind(listener)
                except UnavailableError as error:
                    failed.add(where)
                    if where not in self._unbound:
                        log.warning("a listener of sandbox %s is down: %s", sandbox_id, error)
        self._unbound = failed
        return self.host.clock.now() + _REBIND_SECONDS if failed else None

    def _site(self, host_name: str) -> Site | None:
        label, _, rest = host_name.partition(".")
        named = rest == "localhost" or (self.domain is not None and rest == self.domain.name)
        listener = self._by_host.get(label if named else host_name) if rest else None
        if listener is None:
            return next(filter(None, (resolve(host_name) for resolve in self.resolvers)), None)
        port = self.ports.port(listener.sandbox_id, listener.port)
        return Site(listener.id, port, self.token(listener), listener.public, listener.host_header)

    async def _serve_raw(self, listener: ListenerRecord, client: Client) -> None:
        client.listener_id = listener.id
        await self.ports.port(listener.sandbox_id, listener.port).relay(client)
