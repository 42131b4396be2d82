"""Serves the two sockets to which a guest's gateway redirects all of its TCP and DNS."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from ipaddress import IPv4Address, IPv4Network
from typing import Any, Protocol

from torpor.errors import TorporError
from torpor.network.outbound import Outbound
from torpor.network.pipes import SocketPipe, readable, stop
from torpor.network.proxy import Certify, serve_direct
from torpor.network.rules import LOOPBACK, Target, parse_host

SYNTHETIC = IPv4Network("198.18.0.0/15")  # reserved for benchmarks, so no real host is in it
NAME_SERVER = Target("169.254.77.1", 53)

_SO_ORIGINAL_DST = 80
_MAX_QUERIES = 64  # at once; a resolver asks again for one that was dropped
_MAX_QUERY_BYTES = 1232
_QUERY_SECONDS = 15.0
_TTL = 30

log = logging.getLogger(__name__)


class Names(Protocol):
    """The table of synthetic addresses.

    The guest keeps it, so it is part of every checkpoint and follows forks, rollbacks and
    migrations, at no cost to the daemon. A guest that lies gains nothing: the name is checked like any other.
    """

    async def address_of(self, name: str) -> object: ...

    async def name_of(self, address: str) -> object: ...


class Members(Protocol):
    """The other sandboxes of the guest's group. Their names come before all others, whatever its rules."""

    async def knows(self, name: str) -> bool: ...

    async def address_of(self, name: str) -> IPv4Address | None:
        """A member's address in the guest. None if it is not running."""

    async def connect(self, pipe: SocketPipe, target: Target) -> None: ...


def original_destination(connection: socket.socket) -> tuple[IPv4Address, int]:
    """Where a connection was going before nftables redirected it."""
    original = connection.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
    return IPv4Address(original[4:8]), int.from_bytes(original[2:4])


class Acceptor:
    """Serves each connection of a listening socket in a task of its own, up to `limit` at once.

    A connection is closed when `serve` returns. It is reset if `serve` fails or is cancelled, or if it is
    over the limit.
    """

    def __init__(self, serve: Callable[[SocketPipe], Awaitable[None]], limit: int) -> None:
        self._serve, self._limit = serve, limit
        self.connections: set[asyncio.Task[None]] = set()
        self.pipes: weakref.WeakSet[SocketPipe] = weakref.WeakSet()

    async def run(self, listener: socket.socket) -> None:
        """Accept until cancelled. The caller then ends the open `connections`."""
        listener.setblocking(False)
        while True:
            await readable(listener)
            try:
                self._begin(SocketPipe(listener.accept()[0]))
            except BlockingIOError:
                pass
            except OSError:  # out of descriptors, most likely
                await asyncio.sleep(0.1)

    def _begin(self, pipe: SocketPipe) -> None:
        if len(self.connections) >= self._limit:
            pipe.close(reset=True)
        else:
            self.pipes.add(pipe)
            # The callback runs even if the task is cancelled before its first step.
            _spawn(self.connections, self._carry(pipe)).add_done_callback(lambda _: pipe.close(reset=True))

    async def _carry(self, pipe: SocketPipe) -> None:
        with contextlib.suppress(OSError, TorporError):
            pipe.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._serve(pipe)
            pipe.close()


class Gateway:
    """Serves one guest's redirected TCP and DNS. It borrows the sockets until `close`."""

    def __init__(
        self, outbound: Outbound, certify: Certify, names: Names, tcp: socket.socket, udp: socket.socket
    ) -> None:
        self._outbound, self._certify, self._names = outbound, certify, names
        self.members: Members | None = None
        self._tcp = Acceptor(self._serve, outbound.max_flows)
        self._queries: set[asyncio.Task[None]] = set()
        udp.setblocking(False)
        self._loops = [asyncio.create_task(self._tcp.run(tcp)), asyncio.create_task(self._listen(udp))]

    async def close(self) -> None:
        await stop(*self._loops, *self._tcp.connections, *self._queries)

    def cancel(self) -> None:
        """Stop serving without waiting. The sockets are free after one turn of the event loop."""
        for task in (*self._loops, *self._tcp.connections, *self._queries):
            task.cancel()

    def reset_connections(self) -> None:
        for task in self._tcp.connections:
            task.cancel()

    def reset_at_once(self) -> None:
        """Reset every connection before returning. Each one's task finds it broken, and ends by itself."""
        for pipe in self._tcp.pipes:
            pipe.disconnect()

    async def _serve(self, pipe: SocketPipe) -> None:
        target = await self._destination(pipe.socket)
        if target == NAME_SERVER:
            await self._answer_over_tcp(pipe)
        elif self.members and await self.members.knows(target.host):
            await self.members.connect(pipe, target)
        else:
            await serve_direct(self._outbound, self._certify, pipe, target)

    async def _destination(self, connection: socket.socket) -> Target:
        address, port = original_destination(connection)
        if address in SYNTHETIC and isinstance(name := await self._names.name_of(str(address)), str):
            with contextlib.suppress(ValueError):
                return Target(parse_host(name), port)
        return Target(str(address), port)

    async def _listen(self, udp: socket.socket) -> None:
        async def reply(query: bytes, sender: Any) -> None:
            if answer := await self.answer(query):
                with contextlib.suppress(OSError):
                    udp.sendto(answer, sender)

        while True:
            await readable(udp)
            with contextlib.suppress(OSError):
                query, sender = udp.recvfrom(_MAX_QUERY_BYTES)
                if len(self._queries) < _MAX_QUERIES:
                    _spawn(self._queries, reply(query, sender))

    async def _answer_over_tcp(self, pipe: SocketPipe) -> None:
        pending = b""
        while (size := int.from_bytes(pending[:2])) <= _MAX_QUERY_BYTES:
            if len(pending) >= 2 + size:
                if not (answer := await self.answer(pending[2 : 2 + size])):
                    return
                await pipe.send(len(answer).to_bytes(2) + answer)
                pending = pending[2 + size :]
            elif data := await asyncio.wait_for(pipe.receive(), _QUERY_SECONDS):
                pending += data
            else:
                return

    async def answer(self, wire: bytes) -> bytes | None:
        """The reply to a DNS query. No query is ever passed on."""
        from dns import exception, flags, message, opcode, rcode, rdataclass, rdatatype, rrset

        try:
            query = message.from_wire(wire)
            reply = message.make_response(query, recursion_available=True)
        except (exception.DNSException, ValueError, NotImplementedError):
            return None
        reply.flags |= flags.AA
        if (
            query.opcode() != opcode.QUERY
            or len(query.question) != 1
            or query.question[0].rdclass != rdataclass.IN
        ):
            reply.question = []
            reply.set_rcode(rcode.NOTIMP)
            return reply.to_wire()
        question = query.question[0]
        try:
            async with asyncio.timeout(_QUERY_SECONDS):
                text = question.name.to_text(omit_final_dot=True).lower()
                if self.members and await self.members.knows(text):
                    # Not to be cached, since each look-up also finds the member's ports.
                    if question.rdtype == rdatatype.A and (member := await self.members.address_of(text)):
                        reply.answer.append(rrset.from_text(question.name, 0, "IN", "A", str(member)))
                elif (name := await self._allowed(question.name.to_text())) is None:
                    reply.set_rcode(rcode.NXDOMAIN)
                elif question.rdtype == rdatatype.A:
                    address = await self._address(name)
                    reply.answer.append(rrset.from_text(question.name, _TTL, "IN", "A", str(address)))
        except (TimeoutError, TorporError, ValueError):
            reply.set_rcode(rcode.SERVFAIL)
        return reply.to_wire()

    async def _allowed(self, text: str) -> str | None:
        try:
            name = parse_host(text)
        except ValueError:
            return None
        if name.endswith((".in-addr.arpa", ".ip6.arpa")):
            return None  # many programs make reverse look-ups, which are not worth a denial event
        return name if _is_localhost(name) or await self._outbound.may_resolve(name) else None

    async def _address(self, name: str) -> IPv4Address:
        return LOOPBACK if _is_localhost(name) else IPv4Address(str(await self._names.address_of(name)))


def _is_localhost(name: str) -> bool:
    return name.rpartition(".")[2] == "localhost"


def _spawn(tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    def finished(task: asyncio.Task[None]) -> None:
        tasks.discard(task)
        if not task.cancelled() and task.exception():
            log.error("the gateway failed to serve a guest", exc_info=task.exception())

    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(finished)
    return task
