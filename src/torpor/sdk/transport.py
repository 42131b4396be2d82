"""HTTP in both forms behind one set of coroutines. The blocking form's never suspend."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import ssl
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import httpx

from torpor import wire
from torpor.errors import InvalidError

T = TypeVar("T")

_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=16, keepalive_expiry=60)
# A host that loses its power or its network closes nothing, and a call may rightly be silent for hours.
# So the kernel probes it, and gives up after 15 s. Each system has only some of these names.
_PROBING = {"TCP_KEEPIDLE": 5, "TCP_KEEPALIVE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}
# This also ends an upload that the server leaves unread for so long, which only another host makes up for.
_UNACKNOWLEDGED = {"TCP_USER_TIMEOUT": 15_000}


@dataclass(frozen=True)
class Endpoint:
    """The address of one server: a URL, and the Unix socket that serves it if it is local."""

    url: str
    socket: Path | None = None
    ca_file: str | None = None

    def tls(self) -> ssl.SSLContext | bool:
        if not self.url.startswith("https:"):
            return False  # loading the certificates takes longer than most calls
        try:
            return (
                ssl.create_default_context(cafile=os.path.expanduser(self.ca_file)) if self.ca_file else True
            )
        except OSError as error:
            raise InvalidError(f"cannot read TORPOR_CA_FILE: {error}", code="invalid_setting") from error


class Transport:
    """Connections to one endpoint, for one process and, if asynchronous, one event loop."""

    def __init__(self, endpoint: Endpoint, *, blocking: bool, one_of_many: bool = False) -> None:
        self._open = contextlib.ExitStack()
        weakref.finalize(self, self._open.close)
        name = self._open.enter_context(wire.short_path(endpoint.socket)) if endpoint.socket else None
        options: dict[str, Any] = {"uds": name, "verify": endpoint.tls(), "limits": _LIMITS}
        if name is None:
            wanted = _PROBING | (_UNACKNOWLEDGED if one_of_many else {})
            options["socket_options"] = [
                (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
                *(
                    (socket.IPPROTO_TCP, getattr(socket, k), v)
                    for k, v in wanted.items()
                    if hasattr(socket, k)
                ),
            ]
        self._http = httpx.HTTPTransport(**options) if blocking else httpx.AsyncHTTPTransport(**options)
        self.pid = os.getpid()

    @contextlib.asynccontextmanager
    async def send(self, request: httpx.Request) -> AsyncIterator[Reply]:
        if isinstance(self._http, httpx.HTTPTransport):
            with contextlib.closing(self._http.handle_request(request)) as response:
                yield Reply(response, blocking=True)
        else:
            async with contextlib.aclosing(await self._http.handle_async_request(request)) as response:
                yield Reply(response, blocking=False)


class Reply:
    """An HTTP response whose body has yet to be read."""

    def __init__(self, response: httpx.Response, *, blocking: bool) -> None:
        self.status, self.headers = response.status_code, response.headers
        self._pieces = response.iter_raw() if blocking else None
        self._awaited = None if blocking else response.aiter_raw()

    async def piece(self) -> bytes:
        """Read the next bytes of the body, or b"" at its end."""
        if self._awaited is not None:
            return await anext(self._awaited, b"")
        return next(self._pieces or iter(()), b"")

    async def read(self) -> bytes:
        pieces = []
        while piece := await self.piece():
            pieces.append(piece)
        return b"".join(pieces)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those that led to it. httpx wraps the system's own errors twice."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def peer_is_gone(error: httpx.ReadTimeout) -> bool:
    """Say whether the kernel gave up on the peer. httpx reports that as it does the caller's own timeout."""
    return any(getattr(each, "errno", None) == errno.ETIMEDOUT for each in causes(error))


def finish(work: Awaitable[T]) -> T:
    """Run a blocking client's coroutine to its end. It never suspends, so it needs no event loop."""
    try:
        work.__await__().send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("a blocking call tried to suspend")


def iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Iterate over a blocking client's asynchronous generator, and close it at the end."""
    try:
        while True:
            yield finish(anext(items))
    except StopAsyncIteration:
        return
    finally:
        finish(items.aclose())


async def sleep(seconds: float, *, blocking: bool) -> None:
    if blocking:
        time.sleep(seconds)
    else:
        import asyncio

        await asyncio.sleep(seconds)


async def offload(work: Callable[[], T], *, blocking: bool) -> T:
    if blocking:
        return work()
    import asyncio

    return await asyncio.to_thread(work)
