"""Serves HTTP and WebSocket clients: finds the listener by Host, checks the token, and forwards."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

import h11

from torpor.errors import InvalidError, NotFoundError, TorporError
from torpor.network.http_server import HttpServer, refusal
from torpor.network.ingress import auth
from torpor.network.ingress.clients import Client, Clients
from torpor.network.ingress.upstream import GuestUpstream, Port
from torpor.network.messages import FORWARDED, Headers, Response, end_to_end, header, without
from torpor.network.pipes import Pipe, copy, first, stop

_HUNG_UP_SECONDS = 5  # a client that has closed its sending side may still be reading


@dataclass(frozen=True)
class Site:
    """The listener that a host name leads to."""

    id: str
    port: Port
    token: str
    public: bool
    host_header: str | None


def host_name(authority: bytes) -> str:
    return authority.decode("latin-1").partition(":")[0].lower().removesuffix(".")


@dataclass(frozen=True)
class ReverseProxy:
    clients: Clients
    find: Callable[[str], Site | None]
    now: Callable[[], float]
    timeout: float  # seconds for a request's head, and between the pieces of its body
    secure: bool = False
    # Offered each request, with the bytes after its head. Returns True if it has taken over the connection.
    divert: Callable[[Client, h11.Request, bytes], Awaitable[bool]] | None = None

    async def serve(self, client: Client) -> None:
        await _ClientSession(self, client).run()


class _ClientSession:
    """The requests of one client's connection."""

    def __init__(self, proxy: ReverseProxy, client: Client) -> None:
        self._proxy, self._client = proxy, client
        self._server = HttpServer(client)
        self._upstream: GuestUpstream | None = None

    async def run(self) -> None:
        try:
            while request := await self._next_request():
                divert = self._proxy.divert
                if divert and await divert(self._client, request, self._server.unread):
                    break
                await self._answer(request)
        except TorporError as error:
            if not self._server.can_respond:
                raise
            await self._server.respond(_refusal(error))
        except h11.LocalProtocolError as error:  # the guest's response cannot be framed for this client
            raise ConnectionAbortedError from error
        finally:
            if self._upstream is not None:
                await self._upstream.close()
        with self._proxy.clients.waiting(self._client):
            await self._client.linger()

    async def _next_request(self) -> h11.Request | None:
        self._client.listener_id = None
        with self._proxy.clients.waiting(self._client):
            try:
                async with asyncio.timeout(self._proxy.timeout):
                    return await self._server.next_request()
            except TimeoutError:
                raise self._too_slow("headers") from None

    async def _body(self) -> AsyncIterator[bytes]:
        pieces = self._server.body()
        while True:
            try:
                async with asyncio.timeout(self._proxy.timeout):
                    piece = await anext(pieces, None)
            except TimeoutError:
                raise self._too_slow("body") from None
            if piece is None:
                return
            yield piece

    def _too_slow(self, part: str) -> InvalidError:
        message = f"waited {self._proxy.timeout:g} s for the request's {part}"
        return InvalidError(message, code="request_timeout")

    async def _answer(self, request: h11.Request) -> None:
        headers = request.headers.raw_items()
        site = self._proxy.find(host_name(header(headers, b"host") or b""))
        if site is None:
            message = "no listener has this address; it may be closed, or its sandbox terminated"
            raise NotFoundError(message, code="listener_not_found")
        if request.method == b"CONNECT" or not request.target.startswith((b"/", b"*")):
            raise InvalidError("a listener is not a proxy; ask it for a path", code="invalid_request")
        authenticator = auth.Authenticator(site.token, self._proxy.now(), secure=self._proxy.secure)
        admitted = authenticator.admit(request.target, headers, public=site.public)
        self._client.listener_id = site.id
        if admitted.cookie and request.method == b"GET" and auth.is_navigation(headers):
            async for _ in self._body():
                pass
            await self._server.respond(_to_clean_url(admitted.target, admitted.cookie))
            return
        if self._upstream is None or self._upstream.port != site.port:
            if self._upstream is not None:
                await self._upstream.close()
            self._upstream = GuestUpstream(site.port)
        with site.port.visit():
            await self._forward(self._upstream, request.method, admitted, site)

    async def _forward(
        self, upstream: GuestUpstream, method: bytes, admitted: auth.Admitted, site: Site
    ) -> None:
        headers = self._for_guest(admitted.headers, site.host_header)
        async with self._while_client_stays():
            response = await upstream.send(method, admitted.target, headers, self._body())
            cookies = [(b"Set-Cookie", admitted.cookie)] if admitted.cookie else []
            response = dataclasses.replace(response, headers=auth.confine_cookies(response.headers) + cookies)
            if response.upgraded is None:
                await self._server.respond(response)
        if response.upgraded is None:
            await upstream.rest()
        else:
            await _relay_upgraded(await self._server.switch(response), response.upgraded)

    @contextlib.asynccontextmanager
    async def _while_client_stays(self) -> AsyncIterator[None]:
        async def watch() -> None:
            with contextlib.suppress(OSError):
                await self._server.watch(lambda: give_up_in(_HUNG_UP_SECONDS))
            give_up_in(0)

        def give_up_in(seconds: float) -> None:
            limit.reschedule(asyncio.get_running_loop().time() + seconds)

        async with asyncio.timeout(None) as limit:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                await stop(watching)

    def _for_guest(self, headers: Headers, host_header: str | None) -> Headers:
        asked = header(headers, b"host") or b""
        scheme = b"https" if self._proxy.secure else b"http"
        headers = without(end_to_end(headers), *FORWARDED)
        if host_header is not None:
            # Servers that check Origin compare it with Host, so a page's own origin changes with it.
            own = {b"host": (asked, host_header.encode())}
            own[b"origin"] = (scheme + b"://" + asked, b"http://" + host_header.encode())
            headers = [
                (name, swap[1] if (swap := own.get(name.lower())) and value == swap[0] else value)
                for name, value in headers
            ]
        return [
            *headers,
            (b"X-Forwarded-For", self._client.address.encode()),
            (b"X-Forwarded-Host", asked),
            (b"X-Forwarded-Proto", scheme),
        ]


async def _relay_upgraded(client: Pipe, guest: Pipe) -> None:
    """Relay until either side ends, so that a sleeping guest does not hold a client that has left."""
    await first(copy(client, guest), copy(guest, client))


def _to_clean_url(target: bytes, cookie: bytes) -> Response:
    """A redirect that moves the token from the URL, where the guest's scripts could read it, to a cookie."""
    # To a browser, a path that begins with two slashes names another host.
    location = b"/." + target if target[1:2] in (b"/", b"\\") else target
    headers = [(b"Location", location), (b"Set-Cookie", cookie), (b"Cache-Control", b"no-store")]
    return Response.of(303, headers, b"", b"See Other")


def _refusal(error: TorporError) -> Response:
    response = refusal(error)
    headers = [*response.headers, (b"Cache-Control", b"no-store"), (b"X-Content-Type-Options", b"nosniff")]
    status = response.status
    if error.code == "port_closed":
        status = 502
    elif error.code == "sandbox_terminated":
        status = 404
    elif status == 409:  # paused, stopped or failed
        status = 503
    elif status == 401:
        headers.append((b"WWW-Authenticate", b'Bearer realm="Torpor listener"'))
    return dataclasses.replace(response, status=status, headers=headers)
