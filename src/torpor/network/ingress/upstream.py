"""Sends HTTP requests to a port in a guest, one at a time. None is sent twice unless that is harmless."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from typing import Protocol

import h11

from torpor.errors import TorporError, UnavailableError
from torpor.network.messages import MAX_HEAD, Headers, Response, end_to_end, header, once
from torpor.network.pipes import Pipe, Rewindable, stop

# Less than any common server waits before it drops a silent connection, so that the two never cross.
_IDLE_SECONDS = 1.0
_SAFE_TO_REPEAT = (b"GET", b"HEAD", b"OPTIONS")
_MAX_INTERIM_RESPONSES = 100


class Tunnel(Pipe, Protocol):
    """A connection to a port in a guest."""

    @property
    def is_fresh(self) -> bool:
        """Whether the guest has not rested since this was opened.

        After a rest, its server's timers may all fire.
        """

    async def opened(self) -> None:
        """Wait until the port accepts, and raise if it refuses.

        Before that, bytes can be sent but not received.
        """

    def close(self) -> None: ...


class Port(Protocol):
    """One port of one sandbox."""

    @property
    def number(self) -> int: ...

    async def connect(self) -> Tunnel:
        """Open a tunnel, waking the sandbox if it sleeps.

        It does not wait for the guest, which saves a round trip.
        """

    def visit(self) -> AbstractContextManager[None]:
        """Count a request or a raw connection as open during the block. Raises at the limit."""

    def awaited(self) -> AbstractContextManager[None]:
        """Mark the block as a wait for a response's head."""


class GuestUpstream:
    def __init__(self, port: Port) -> None:
        self.port = port
        self._tunnel: Tunnel | None = None
        self._upload: asyncio.Task[None] | None = None
        self._idle_timer: asyncio.Task[None] | None = None
        self._http = _new_parser()
        self._got_bytes = False

    async def send(
        self, method: bytes, target: bytes, headers: Headers, body: AsyncIterator[bytes]
    ) -> Response:
        """Send a request, and return at the response's head. After its body, call `rest` or `close`."""
        request = h11.Request(method=method, target=target, headers=headers)
        with self.port.awaited():
            if await self._take_idle():
                try:
                    return await self._exchange(request, body)
                except UnavailableError:
                    length = header(headers, b"content-length") or header(headers, b"transfer-encoding")
                    if self._got_bytes or method not in _SAFE_TO_REPEAT or length not in (None, b"0"):
                        raise
                    body = once()
            await self.close()
            self._tunnel = await self.port.connect()
            return await self._exchange(request, body)

    async def rest(self) -> None:
        """Keep the connection for a moment, if it can carry another request."""
        done = self._http.our_state is h11.DONE and self._http.their_state is h11.DONE
        if done and self._tunnel and self._upload and self._upload.done() and not self._http.trailing_data[0]:
            self._http.start_next_cycle()
            self._idle_timer = asyncio.create_task(_close_when_stale(self._tunnel))
        else:
            await self.close()

    async def close(self) -> None:
        tasks = [task for task in (self._upload, self._idle_timer) if task is not None]
        if self._tunnel is not None:
            self._tunnel.close()
        self._tunnel = self._upload = self._idle_timer = None
        self._http = _new_parser()
        if tasks:
            await stop(*tasks)

    async def _take_idle(self) -> bool:
        idle_timer, self._idle_timer = self._idle_timer, None
        if idle_timer is None:
            return False
        await stop(idle_timer)
        return idle_timer.cancelled() and self._tunnel is not None and self._tunnel.is_fresh

    async def _exchange(self, request: h11.Request, body: AsyncIterator[bytes]) -> Response:
        tunnel = self._tunnel
        assert tunnel is not None
        self._got_bytes = False
        self._upload = asyncio.create_task(_upload(self._http, tunnel, request, body))
        try:
            await tunnel.opened()
        except TorporError:
            self._raise_upload_error()
            raise
        for _ in range(_MAX_INTERIM_RESPONSES):
            event = await self._next(tunnel)
            if isinstance(event, h11.Response):
                trailers: Headers = []
                headers = end_to_end(event.headers.raw_items())
                return Response(
                    event.status_code, event.reason, headers, self._body(tunnel, trailers), trailers=trailers
                )
            if isinstance(event, h11.InformationalResponse) and event.status_code == 101:
                upgraded = Rewindable(tunnel, self._http.trailing_data[0])
                return Response(101, event.reason, event.headers.raw_items(), upgraded=upgraded)
        raise self._failure()

    async def _body(self, tunnel: Tunnel, trailers: Headers) -> AsyncIterator[bytes]:
        while isinstance(event := await self._next(tunnel), h11.Data):
            yield bytes(event.data)
        if isinstance(event, h11.EndOfMessage):
            trailers += event.headers.raw_items()

    async def _next(self, tunnel: Tunnel) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(data := await tunnel.receive())
                self._got_bytes |= bool(data)
        except (TorporError, h11.RemoteProtocolError) as error:
            self._raise_upload_error()
            if isinstance(error, TorporError) and error.code.startswith("sandbox_"):
                raise
            raise self._failure() from None
        return event

    def _raise_upload_error(self) -> None:
        """Raise the error of the client's body, if it broke off: that is why the tunnel was closed."""
        if self._upload and self._upload.done() and (cause := self._upload.exception()):
            raise cause from None

    def _failure(self) -> UnavailableError:
        message = f"the reply from port {self.port.number} in the sandbox is cut off or is not HTTP"
        return UnavailableError(message, code="upstream_failed", retryable=False)


async def _upload(
    http: h11.Connection, tunnel: Tunnel, request: h11.Request, body: AsyncIterator[bytes]
) -> None:
    async def sent(event: h11.Event) -> bool:
        # A server may answer, and hang up, before it has read everything. Its answer is what counts.
        with contextlib.suppress(TorporError):
            if data := http.send(event):
                await tunnel.send(data)
            return True
        return False

    try:
        if await sent(request):
            async for data in body:
                if not await sent(h11.Data(data=data)):
                    return
            await sent(h11.EndOfMessage())
    except Exception:
        tunnel.close()
        raise


async def _close_when_stale(tunnel: Tunnel) -> None:
    with contextlib.suppress(TimeoutError, TorporError):
        async with asyncio.timeout(_IDLE_SECONDS):
            await tunnel.receive()
    tunnel.close()


def _new_parser() -> h11.Connection:
    return h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD)
