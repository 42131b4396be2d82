"""Carries one connection from a guest, whether it came to the proxy or was caught at the gateway."""

from __future__ import annotations

import asyncio
import contextlib
import re
import ssl
from collections.abc import Callable, Iterator
from dataclasses import replace

import h11

from torpor.errors import ForbiddenError, InvalidError, TorporError
from torpor.network import http_server, tls
from torpor.network.dialer import ServerConnection
from torpor.network.flows import Flow, GatedPipe, ObservedPipe
from torpor.network.host_proxy import DEBIAN
from torpor.network.http_client import HttpClient
from torpor.network.http_server import HttpServer, refusal
from torpor.network.messages import Request, Response, end_to_end, header, once, split_url, without
from torpor.network.outbound import Outbound
from torpor.network.pipes import Pipe, Rewindable, first, relay
from torpor.network.rules import Target

_HTTP = re.compile(rb"[A-Z]{3,10} (/|\* |https?://)\S* ?(HTTP/1\.|$)")
_GREETING_SECONDS = 0.25  # how long a refused client has to show which protocol it would understand
_LINGER_SECONDS = 2.0

Certify = Callable[[str], ssl.SSLContext]


async def serve_proxy(outbound: Outbound, certify: Certify, pipe: Pipe) -> None:
    """Serve a connection to the guest's HTTP proxy. After an error the caller must reset the connection."""
    opened = False
    try:
        async with outbound.flow(proxied=True) as flow:
            opened = True
            guest = ObservedPipe(pipe, flow, outbound.hooks.observers)
            await _GuestConnection(outbound, certify, flow).speak_http(guest, None, "http", None)
    except TorporError as error:
        if opened:
            raise
        await _explain(Rewindable(pipe), error)


async def serve_direct(outbound: Outbound, certify: Certify, pipe: Pipe, target: Target) -> None:
    """Serve a connection that the gateway caught on its way to `target`.

    After an error the caller must reset it.
    """
    async with outbound.flow(proxied=False) as flow:
        guest = Rewindable(ObservedPipe(pipe, flow, outbound.hooks.observers))
        handler = _GuestConnection(outbound, certify, flow)
        # Proxies refuse a CONNECT to port 80, and which mirror to dial depends on the request.
        if target == DEBIAN or (
            target.port == 80 and outbound.dialer.host_proxy.proxy_for(target, plain_http=True)
        ):
            return await handler.speak_http(guest, target, "http", None)
        try:
            connection = await outbound.connect(flow, target)
        except TorporError as error:
            return await _explain(guest, error)
        with _closing(connection):
            await handler.carry(guest, connection)


@contextlib.contextmanager
def _closing(connection: ServerConnection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        connection.base.close(reset=True)
        raise
    connection.base.close()


async def _explain(guest: Rewindable, error: TorporError) -> None:
    """Refuse in the client's own protocol, or else raise the error."""
    greeting = b""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_GREETING_SECONDS):
            greeting = await guest.peek()
    if greeting.startswith(tls.HANDSHAKE) and isinstance(error, ForbiddenError):
        await guest.send(tls.ACCESS_DENIED)
    elif _HTTP.match(greeting) or greeting.startswith(b"CONNECT "):
        await HttpServer(guest).respond(refusal(error))
    else:
        raise error
    await _linger(guest)


async def _linger(guest: Pipe) -> None:
    """End the output, and discard input for a moment.

    Closing with bytes unread would reset the connection, and the client would never see the answer.
    """
    guest.end()
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while await guest.receive():
                pass


class _GuestConnection:
    def __init__(self, outbound: Outbound, certify: Certify, flow: Flow) -> None:
        self._outbound, self._certify, self._flow = outbound, certify, flow

    async def carry(self, guest: Rewindable, connection: ServerConnection) -> None:
        """Join the guest to a server. Only HTTP is read, and TLS is opened only for intercepted hosts."""
        self._flow.parsed = self._flow.unwrapped = False
        target = connection.route.target
        intercepted = await self._outbound.intercepts(target)
        server = Rewindable(connection.pipe)
        if intercepted or target.port == 80:
            greeting = await _greeting(guest, server)
            if _HTTP.match(greeting):
                return await self.speak_http(guest, target, "http", connection)
            if intercepted and greeting.startswith(tls.HANDSHAKE):
                async with asyncio.timeout(http_server.HEAD_SECONDS):
                    opened = await tls.TlsPipe(guest, self._certify(target.host)).handshake()
                return await self.speak_http(opened, target, "https", connection)
        await relay(guest, self._gated(server), lambda: self._check_hello(guest, connection))

    def _gated(self, server: Pipe) -> Pipe:
        return GatedPipe(server, lambda: self._outbound.sending_unwrapped(self._flow))

    async def _check_hello(self, guest: Rewindable, connection: ServerConnection) -> None:
        greeting = await guest.peek()
        if greeting == tls.HANDSHAKE[:1]:  # a client must not slip past by sending one byte at a time
            greeting = await guest.receive() + await guest.receive()
            guest.unread(greeting)
        if greeting.startswith(tls.HANDSHAKE) and (name := await tls.peek_server_name(guest)):
            await self._outbound.check_claim(connection.route, name)

    async def speak_http(
        self, guest: Pipe, target: Target | None, scheme: str, connection: ServerConnection | None
    ) -> None:
        """Serve requests until the connection ends. Without a target, each request names its own."""
        flow, server, client = self._flow, HttpServer(guest), HttpClient(self._outbound.dialer, connection)
        flow.parsed, flow.awaiting = True, False
        try:
            while head := await server.next_request():
                flow.awaiting = True
                if head.method == b"CONNECT":
                    await client.close()
                    return await self._connect(server, head, nested=target is not None)
                request = await _request(server, head, target, scheme)
                if header(request.headers, b"upgrade"):
                    await self._answer(server, client, request)
                else:
                    await first(self._answer(server, client, request), server.watch(client.end))
        except TorporError as error:
            if not server.can_respond:
                raise
            await server.respond(refusal(error))
        finally:
            await client.close()
        if isinstance(guest, tls.TlsPipe):
            await guest.finish()
        await _linger(guest)

    async def _answer(self, server: HttpServer, client: HttpClient, request: Request) -> None:
        response = await self._outbound.exchange(self._flow, client, request)
        if response.upgraded is None:
            await server.respond(response)
            self._flow.awaiting = False
        else:
            switched = await server.switch(response)
            self._flow.parsed = self._flow.awaiting = False
            await relay(switched, self._gated(response.upgraded))

    async def _connect(self, server: HttpServer, head: h11.Request, *, nested: bool) -> None:
        if nested:
            raise InvalidError("CONNECT is understood only by the proxy itself", code="invalid_request")
        target = Target.parse(head.target.decode("latin-1"))
        connection = await self._outbound.connect(self._flow, target)
        with _closing(connection):
            guest = await server.switch(Response(200, b"", []))
            self._flow.awaiting = False
            await self.carry(guest, connection)


async def _greeting(guest: Rewindable, server: Rewindable) -> bytes:
    """The guest's first bytes, or none if the server speaks first, as in SSH."""
    await first(guest.peek(), server.peek())
    # A server that has only hung up has not spoken. It is dialled again if the guest has a request.
    return b"" if server.ahead else await guest.peek()


async def _request(server: HttpServer, head: h11.Request, target: Target | None, scheme: str) -> Request:
    headers, path = end_to_end(head.headers.raw_items()), head.target
    if target is None or not path.startswith((b"/", b"*")):
        if path.startswith(b"/"):
            raise InvalidError(
                "this is a proxy: ask it for a whole URL, or use CONNECT", code="invalid_request"
            )
        named_scheme, named, authority, rest = split_url(path.decode("latin-1"))
        if target is None:
            scheme, target = named_scheme, named
            # A Host that the client chose stays, as it would with no proxy. It is checked like any other.
            authority = (header(headers, b"host") or b"").decode("latin-1") or authority
        headers, path = (
            [(b"Host", authority.encode("latin-1")), *without(headers, b"host")],
            rest.encode("latin-1"),
        )
    elif header(headers, b"host") is None:
        headers.insert(0, (b"Host", str(target).encode()))
    request = Request(head.method.decode(), scheme, target, path, headers, server.body())
    if request.has_body:
        return request
    await server.skip_body()
    return replace(request, body=once())
