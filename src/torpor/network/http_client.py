"""Sends requests on to servers over HTTP/1.1, one at a time, keeping the connection between them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import h11

from torpor.errors import UnavailableError
from torpor.network.dialer import Dialer, Route, ServerConnection
from torpor.network.messages import MAX_HEAD, Headers, Request, Response, end_to_end
from torpor.network.pipes import Rewindable, stop

_SAFE_TO_REPEAT = ("GET", "HEAD", "OPTIONS")


class HttpClient:
    def __init__(self, dialer: Dialer, connection: ServerConnection | None = None) -> None:
        """Start with `connection`, if given: a tunnel that is open and has carried nothing yet."""
        self._dialer, self._connection = dialer, connection
        self._scheme: str | None = None  # None until the connection has been used
        self._to_proxy = self._last = False
        self._http = _new_parser()
        self._upload: asyncio.Task[None] | None = None

    async def send(self, route: Route, request: Request) -> Response:
        """Send a request, and return at the response's head. The request's body may still be on its way."""
        if self._is_reusable(route, request.scheme):
            try:
                return await self._exchange(request)
            except UnavailableError:
                # The server may have dropped the idle connection just as the request went out.
                if request.has_body or request.method not in _SAFE_TO_REPEAT:
                    raise
        await self.close()
        self._connection = await self._dialer.open(route, tunnel=request.scheme == "https")
        self._to_proxy = route.proxy is not None and request.scheme == "http"
        return await self._exchange(request)

    def end(self) -> None:
        """Pass on the guest's end of input. As with no proxy, the server decides whether to go on."""
        self._last = True
        if self._connection is not None and self._upload is not None and self._upload.done():
            self._connection.base.end()

    async def close(self) -> None:
        connection, upload = self._connection, self._upload
        self._connection = self._upload = self._scheme = None
        self._http = _new_parser()
        try:
            if upload is not None:
                await stop(upload)
        finally:
            if connection is not None:
                connection.base.close()

    def _is_reusable(self, route: Route, scheme: str) -> bool:
        if self._http.our_state is h11.DONE and self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
        return (
            self._connection is not None
            and self._connection.route == route
            and self._scheme in (None, scheme)
            and (self._upload is None or self._upload.done())
            and self._http.our_state is h11.IDLE
            and not self._http.trailing_data[0]
            and self._connection.base.is_quiet()
        )

    async def _exchange(self, request: Request) -> Response:
        connection = self._connection
        assert connection is not None
        if self._scheme is None and request.scheme == "https":
            try:
                await self._dialer.secure(connection, request.target)
            except BaseException:
                await self.close()
                raise
        self._scheme = request.scheme
        target, headers = request.path, request.headers
        if self._to_proxy and connection.route.proxy is not None:
            target = request.url.encode("latin-1")
            if login := connection.route.proxy.authorization:
                headers = [*headers, (b"Proxy-Authorization", login)]
        head = self._http.send(h11.Request(method=request.method, target=target, headers=headers))
        self._upload = asyncio.create_task(self._send_body(connection, head, request))
        while not isinstance(event := await self._next(connection), h11.Response):
            if isinstance(event, h11.InformationalResponse) and event.status_code == 101:
                upgraded = Rewindable(connection.pipe, self._http.trailing_data[0])
                return Response(101, event.reason, event.headers.raw_items(), upgraded=upgraded)
        trailers: Headers = []
        headers = end_to_end(event.headers.raw_items())
        body = _Body(lambda: self._next(connection), trailers)
        return Response(event.status_code, event.reason, headers, body, trailers=trailers)

    async def _send_body(self, connection: ServerConnection, head: bytes, request: Request) -> None:
        try:
            # A server may answer, and hang up, before it has read everything. Its answer is what counts.
            with contextlib.suppress(ConnectionError):
                await connection.pipe.send(head)
                async for data in request.body:
                    await connection.pipe.send(self._http.send(h11.Data(data=data)))
                if tail := self._http.send(h11.EndOfMessage()):
                    await connection.pipe.send(tail)
        finally:
            # After a body that broke off, the server would wait for the rest, and we for the server.
            if self._last or self._http.our_state in (h11.SEND_BODY, h11.ERROR):
                connection.base.end()

    async def _next(self, connection: ServerConnection) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await connection.pipe.receive())
        except (OSError, h11.RemoteProtocolError) as error:
            # The parser's own words would quote the server's bytes, which may repeat a secret.
            why = error.strerror if isinstance(error, OSError) else "its reply is cut off or is not HTTP"
            raise UnavailableError(
                f"the connection to {connection.route.target} failed: {why}",
                code="upstream_failed",
                retryable=False,
            ) from None
        return event


class _Body(AsyncIterator[bytes]):
    """A response's body. Unlike a generator, it goes on after a wait for it has been cancelled."""

    def __init__(self, next_event: Callable[[], Awaitable[object]], trailers: Headers) -> None:
        self._next_event, self._trailers = next_event, trailers
        self._ended = False

    async def __anext__(self) -> bytes:
        if not self._ended:
            if isinstance(event := await self._next_event(), h11.Data):
                return bytes(event.data)
            self._ended = True
            if isinstance(event, h11.EndOfMessage):
                self._trailers += event.headers.raw_items()
        raise StopAsyncIteration


def _new_parser() -> h11.Connection:
    return h11.Connection(h11.CLIENT, max_incomplete_event_size=4 * MAX_HEAD)
