"""The link between hosts: frames over TLS.

Both ends prove that they have the operator key. The host that answers shows a certificate for its own name,
and the caller then sends a secret. A connection carries one exchange at a time, and is kept for the next.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import hmac
import json
import logging
import socket
import ssl
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from torpor.core.host import Host
from torpor.errors import SetupError, TorporError, UnavailableError
from torpor.features.serving import split_address
from torpor.network.authority import Authority
from torpor.records import hosts
from torpor.records.hosts import HostRecord

VERSION = 1

_LENGTHS = struct.Struct("!II")  # of a frame's JSON head, and of its bytes
_MAX_FRAME = 128 << 20
_BUFFER = 1 << 20
_CONNECT_SECONDS = 3
_NUDGE_SECONDS = 120
_SPARES = 8  # for each peer

log = logging.getLogger(__name__)

Head = dict[str, Any]


class UnreachableError(UnavailableError):
    """The other host could not be reached, so nothing was sent."""

    default_code = "host_unreachable"


class PeerConnection:
    """One connection to another host. Its methods raise OSError once it is broken."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.reusable = False  # set by whoever has brought an exchange to its proper end

    def write(self, head: Head, body: bytes = b"") -> None:
        if self.writer.is_closing():
            raise ConnectionResetError
        text = json.dumps(head).encode()
        self.writer.write(b"".join((_LENGTHS.pack(len(text), len(body)), text, body)))

    async def send(self, head: Head, body: bytes = b"") -> None:
        self.write(head, body)
        await self.writer.drain()

    async def receive(self) -> tuple[Head, bytes]:
        try:
            head, body = _LENGTHS.unpack(await self.reader.readexactly(_LENGTHS.size))
            if head + body > _MAX_FRAME:
                raise ConnectionAbortedError("a frame is too large")
            return json.loads(await self.reader.readexactly(head)), await self.reader.readexactly(body)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("the other host closed the link") from None

    def abort(self) -> None:
        self.writer.transport.abort()


def _server_name(host_name: str) -> str:
    return f"{hashlib.sha256(host_name.encode()).hexdigest()[:32]}.link.torpor.internal"


class PeerLink:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._authority = Authority(hmac.digest(host.operator_key, b"the link between hosts", "sha256"))
        self._secret = hmac.digest(host.operator_key, b"calling over link %d" % VERSION, "sha256")
        self._trust = ssl.create_default_context(cadata=self._authority.certificate.decode())
        self._trust.minimum_version = ssl.TLSVersion.TLSv1_3
        self.handlers: dict[str, Callable[[PeerConnection, Head, bytes], Awaitable[None]]] = {}
        self._spare: dict[tuple[str, int], list[PeerConnection]] = {}
        self._busy: dict[PeerConnection, tuple[str, int]] = {}
        self._served: set[PeerConnection] = set()
        self._socket: socket.socket | None = None
        self._server: asyncio.Server | None = None

    def bind(self, address: str, port: int) -> str:
        """Bind the link's port, and return its address. Callers wait in the backlog until `serve`."""
        try:
            family, *_, where = min(socket.getaddrinfo(address, port, type=socket.SOCK_STREAM))
            self._socket = socket.create_server(where, family=family, backlog=1024)
        except (OSError, UnicodeError) as error:
            message = (
                f"cannot open the link to other hosts on {address}:{port} ({error}); set TORPOR_LINK_ADDRESS"
            )
            raise SetupError(message, code="listen_failed") from error
        return f"{f'[{address}]' if ':' in address else address}:{self._socket.getsockname()[1]}"

    async def serve(self) -> None:
        name = _server_name(self._host.name)
        context = self._authority.context(name)
        # Looked up at each handshake, since a certificate lasts for a month.
        context.sni_callback = lambda tls, *_: setattr(tls, "context", self._authority.context(name))
        self._server = await asyncio.start_server(self._answer, sock=self._socket, ssl=context, limit=_BUFFER)

    def close(self) -> None:
        if listening := self._server or self._socket:
            listening.close()
        self.keep_only(set())
        for wire in self._served:
            wire.abort()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._served.add(wire := PeerConnection(reader, writer))
        try:
            async with asyncio.timeout(_CONNECT_SECONDS * 3):
                wire.reusable = hmac.compare_digest(await reader.readexactly(len(self._secret)), self._secret)
            while wire.reusable:
                head, body = await wire.receive()
                wire.reusable = False
                await self.handlers[head["type"]](wire, head, body)
        except (OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        finally:
            self._served.discard(wire)
            writer.close()

    @property
    def peers(self) -> set[tuple[str, int]]:
        return {*self._busy.values(), *(peer for peer, wires in self._spare.items() if wires)}

    def keep_only(self, peers: set[tuple[str, int]]) -> None:
        """Abort the connections to all other peers.

        A lost host closes nothing, so callers would wait for ever.
        """
        for peer in self._spare.keys() - peers:
            for wire in self._spare.pop(peer):
                wire.abort()
        for wire, peer in self._busy.items():
            if peer not in peers:
                wire.abort()

    @contextlib.asynccontextmanager
    async def to(self, peer: HostRecord) -> AsyncIterator[PeerConnection]:
        key = peer.name, peer.epoch
        wire = self._take_spare(key) or await self._connect(peer)
        self._busy[wire], wire.reusable = key, False
        try:
            yield wire
        finally:
            del self._busy[wire]
            if wire.reusable and len(spare := self._spare.setdefault(key, [])) < _SPARES:
                spare.append(wire)
            else:
                wire.abort()

    def _take_spare(self, key: tuple[str, int]) -> PeerConnection | None:
        while spare := self._spare.get(key):
            if not ((wire := spare.pop()).writer.is_closing() or wire.reader.at_eof()):
                return wire
            wire.abort()
        return None

    async def _connect(self, peer: HostRecord) -> PeerConnection:
        options: dict[str, Any] = {"ssl": self._trust, "server_hostname": _server_name(peer.name)}
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                wire = PeerConnection(
                    *await asyncio.open_connection(*split_address(peer.address), limit=_BUFFER, **options)
                )
        except OSError as error:
            message = f"host {peer.name} does not answer at {peer.address} ({str(error) or 'timed out'})"
            raise UnreachableError(message) from None
        wire.writer.write(self._secret)
        return wire

    async def nudge(self, name: str, sandbox_id: str | None = None) -> None:
        """Ask a host to take in one sandbox now, or all. If it misses this, its next renewal tells it."""
        await self.tell(
            name, {"type": "nudge", "sandbox": sandbox_id}, _NUDGE_SECONDS if sandbox_id else _CONNECT_SECONDS
        )

    async def tell(self, name: str, head: Head, seconds: float) -> None:
        """Send a host a message, and return once it has acted on it or has failed to."""
        with contextlib.suppress(OSError, TorporError):
            if peer := await self._host.records.read(lambda connection: hosts.get(connection, name)):
                async with asyncio.timeout(seconds), self.to(peer) as wire:
                    await wire.send(head)
                    await wire.receive()
                    wire.reusable = True

    def on_message(self, kind: str, act: Callable[[Head], Awaitable[None]]) -> None:
        async def handle(wire: PeerConnection, head: Head, body: bytes) -> None:
            with contextlib.suppress(TorporError):
                await act(head)
            await wire.send({})
            wire.reusable = True

        self.handlers[kind] = handle
