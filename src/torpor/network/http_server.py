"""Reads a guest's HTTP/1.1 requests, within limits, and writes the responses."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable

import h11

from torpor.errors import InvalidError, TorporError
from torpor.network.messages import MAX_HEAD, Response, header
from torpor.network.pipes import Pipe, Rewindable

HEAD_SECONDS = 30.0

_STATUSES = {"headers_too_large": 431, "request_timeout": 408, "misdirected_request": 421}


def refusal(error: TorporError) -> Response:
    """The response for an error.

    The status line repeats the cause, since most clients show nothing else of a refused CONNECT.
    """
    status = 502 if error.code.startswith("upstream_") else _STATUSES.get(error.code, error.status)
    reason = "".join(char if " " <= char <= "~" else "?" for char in f"Torpor: {error.message}"[:500])
    headers = [
        (b"Content-Type", b"text/plain; charset=utf-8"),
        (b"Torpor-Error", error.code.encode()),
        (b"Connection", b"close"),
    ]
    return Response.of(
        status, headers, f"Torpor: {error.message}\n".encode(errors="replace"), reason.encode()
    )


class HttpServer:
    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
        self._method = b""
        self._switched = False
        self._body_read = asyncio.Event()

    async def next_request(self) -> h11.Request | None:
        """The next request's head, or None once the connection can carry no more.

        There is no timeout between requests.
        """
        if self._http.our_state is h11.DONE and self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
        if self._http.our_state is not h11.IDLE:
            return None
        self._method = b""
        if not self._http.trailing_data[0]:
            self._http.receive_data(await self._pipe.receive())
        try:
            async with asyncio.timeout(HEAD_SECONDS):
                event = await self._next()
        except TimeoutError:
            message = f"the request's headers took more than {HEAD_SECONDS:g} s to arrive"
            raise InvalidError(message, code="request_timeout") from None
        if not isinstance(event, h11.Request):
            return None
        self._method = event.method
        self._body_read.clear()
        headers = event.headers.raw_items()
        if len(event.target) + sum(len(name) + len(value) + 4 for name, value in headers) > MAX_HEAD:
            raise _too_large()
        if header(headers, b"content-length") and header(headers, b"transfer-encoding"):
            # Servers disagree on where such a request ends, so a second could be hidden inside it.
            raise InvalidError(
                "a request cannot have both Content-Length and Transfer-Encoding", code="invalid_request"
            )
        return event

    @property
    def unread(self) -> bytes:
        """The bytes that arrived after the request's head. Valid until the body is read."""
        return self._http.trailing_data[0]

    async def body(self) -> AsyncIterator[bytes]:
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, reason=b"Continue", headers=[]))
        while isinstance(event := await self._next(), h11.Data):
            yield bytes(event.data)
        self._body_read.set()

    async def watch(self, hung_up: Callable[[], None]) -> None:
        """Report a client that ends its side while it waits for the response. Runs until cancelled."""
        await self._body_read.wait()
        if not self._http.trailing_data[0]:
            self._http.receive_data(data := await self._pipe.receive())
            if not data:
                hung_up()
        await asyncio.Future()

    async def skip_body(self) -> None:
        async for _ in self.body():
            pass

    @property
    def can_respond(self) -> bool:
        return not self._switched and self._http.our_state in (h11.IDLE, h11.SEND_RESPONSE)

    async def respond(self, response: Response) -> None:
        await self._send(
            h11.Response(status_code=response.status, reason=response.reason, headers=response.headers)
        )
        async for data in response.body:
            if self._method != b"HEAD":
                await self._send(h11.Data(data=data))
        trailers = response.trailers if self._http.their_http_version == b"1.1" else []
        await self._send(h11.EndOfMessage(headers=trailers))

    async def switch(self, response: Response) -> Rewindable:
        """Accept a CONNECT or an upgrade, and give the connection up to whatever follows."""
        self._switched = True
        if response.status == 101:
            await self._send(
                h11.InformationalResponse(status_code=101, reason=response.reason, headers=response.headers)
            )
        else:
            # Written by hand: h11 would add framing headers, which some clients then obey.
            await self._pipe.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
        return Rewindable(self._pipe, self._http.trailing_data[0])

    async def _send(self, event: h11.Event) -> None:
        if data := self._http.send(event):
            await self._pipe.send(data)

    async def _next(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self._pipe.receive())
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise _too_large() from None
            raise InvalidError(
                f"this is not an HTTP/1.1 request: {str(error)[:200]}", code="invalid_request"
            ) from None
        return event


def _too_large() -> InvalidError:
    return InvalidError(f"the request's headers are over {MAX_HEAD // 1024} KiB", code="headers_too_large")
