"""A TCP connection to a port in a sandbox, through the API. It needs asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Protocol, Self

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from torpor import errors, races
from torpor.errors import UnavailableError
from torpor.sdk import websocket
from torpor.sdk.base import SandboxHandle

_MAX_MESSAGE = 256 << 10


class Pipe(Protocol):
    """The near end of a tunnel. Once it is broken, it raises OSError."""

    async def receive(self) -> bytes:
        """The next bytes, or b"" once the peer has ended."""

    async def send(self, data: bytes) -> None:
        """Send, waiting while the peer has no room."""

    def end(self) -> None:
        """Send no more. The other direction stays open."""


def _path(sandbox: SandboxHandle, port: int) -> str:
    return f"{sandbox._path}/ports/{port}/tunnel"


@contextlib.contextmanager
def _coded() -> Iterator[None]:
    try:
        yield
    except InvalidStatus as error:
        raise websocket.refusal(error) from None
    except (WebSocketException, OSError) as error:
        raise UnavailableError(f"the tunnel's connection broke: {error}", code="connection_lost") from error


class Tunnel:
    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    @staticmethod
    async def check(sandbox: SandboxHandle, port: int) -> None:
        """Raise if the caller may not open a tunnel to the port. This wakes nothing."""
        await sandbox._client.json("GET", _path(sandbox, port))

    @classmethod
    async def open(cls, sandbox: SandboxHandle, port: int) -> Self:
        """Connect to the port, waking the sandbox if it sleeps. The caller closes the tunnel."""
        attempts = itertools.count()
        while True:
            try:
                with (
                    _coded(),
                    websocket.dialling(sandbox._client, _path(sandbox, port)) as (url, options),
                ):
                    tunnel = cls(await connect(url, **options))
                break
            except UnavailableError as error:
                await sandbox._client.before_retry(error, next(attempts))
        try:
            await tunnel._next()
        except BaseException:
            await tunnel.aclose()
            raise
        return tunnel

    async def relay(self, near: Pipe) -> None:
        """Copy both ways until both have ended, passing on a half-close. A connection cut short raises."""
        await races.first(self._inward(near), self._outward(near))

    async def aclose(self) -> None:
        await self._connection.close()

    async def _inward(self, near: Pipe) -> None:
        with contextlib.suppress(ConnectionClosed):  # the other direction says why, after its last bytes
            while data := await near.receive():
                for start in range(0, len(data), _MAX_MESSAGE):
                    await self._connection.send(data[start : start + _MAX_MESSAGE])
            await self._connection.send(json.dumps({"type": "close"}))
        await asyncio.Future()

    async def _outward(self, near: Pipe) -> None:
        while (message := await self._next()) != "finished":
            if isinstance(message, bytes):
                await near.send(message)
            elif message == "close":
                near.end()

    async def _next(self) -> bytes | str:
        """The next bytes, or the `type` of the next text message."""
        with _coded():
            message = await self._connection.recv()
        if isinstance(message, bytes):
            return message
        if (control := json.loads(message))["type"] == "error":
            raise errors.from_json(control["error"])
        return str(control["type"])
