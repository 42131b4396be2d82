"""Resolves names and opens connections, directly or through the host's proxy.

It applies no sandbox's rules.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from ipaddress import ip_address

import h11

from torpor.errors import ForbiddenError, UnavailableError
from torpor.network.addresses import Address, daemon_listens_on, family, is_local
from torpor.network.host_proxy import Endpoint, HostProxy
from torpor.network.pipes import Pipe, Rewindable, SocketPipe
from torpor.network.rules import Rule, Target, parse_host
from torpor.network.tls import TlsPipe
from torpor.network.trust import Trust

_CONNECT_SECONDS = 10.0  # for each address
_HANDSHAKE_SECONDS = 30.0
_MAX_ATTEMPTS = 3
_CACHE_SECONDS, _CACHE_NAMES = 10.0, 1024
_FENCED = "this host has lost touch with its fleet"


@dataclass(frozen=True)
class Route:
    """A checked route to a target. The dialer uses these addresses and looks up no others."""

    target: Target
    addresses: tuple[Address, ...]
    proxy: Endpoint | None
    asked: Target  # what the guest asked for, which differs when a mirror stands in for it


@dataclass
class ServerConnection:
    """An open connection to a server. `pipe` is the top of whatever has been layered over `base`."""

    route: Route
    base: SocketPipe
    pipe: Pipe


class _FencedPipe(SocketPipe):
    """A socket that refuses to send once this host has lost its lease in the fleet.

    It checks at each write, since the bytes may have waited long on their way from the guest.
    """

    def __init__(self, sock: socket.socket, may_send: Callable[[], bool]) -> None:
        super().__init__(sock)
        self._may_send = may_send

    async def send(self, data: bytes) -> None:
        if not self._may_send():
            with contextlib.suppress(OSError):  # or the reader would wait for an answer
                self.socket.shutdown(socket.SHUT_RDWR)
            raise ConnectionAbortedError(errno.ECONNABORTED, _FENCED)
        await super().send(data)


def _failure(target: Target, why: str, code: str = "upstream_unreachable") -> UnavailableError:
    return UnavailableError(f"cannot reach {target}: {why}", code=code)


def _look_up(name: str) -> tuple[Address, ...]:
    found = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
    addresses = dict.fromkeys(ip_address(parse_host(str(entry[4][0]).partition("%")[0])) for entry in found)
    return tuple(sorted(addresses, key=lambda address: address.version))


class Dialer:
    def __init__(
        self,
        host_proxy: HostProxy,
        trust: Trust,
        static_names: Sequence[tuple[Rule, Address]] = (),
        look_up: Callable[[str], tuple[Address, ...]] = _look_up,
        is_daemon_port: Callable[[int], bool] = daemon_listens_on,
    ) -> None:
        self.host_proxy, self.trust = host_proxy, trust
        self.may_send: Callable[[], bool] = lambda: True  # in a fleet, whether the host's lease holds
        self._static_names, self._look_up, self._is_daemon_port = static_names, look_up, is_daemon_port
        self._cache: dict[str, tuple[float, tuple[Address, ...]]] = {}
        # Threads of its own, so that a guest's slow names cannot hold up the daemon's disk work.
        self._threads = ThreadPoolExecutor(32, "resolver")

    async def resolve(self, target: Target) -> tuple[Address, ...]:
        if target.address is not None:
            return (target.address,)
        if fixed := tuple(address for rule, address in self._static_names if rule.matches(target)):
            return fixed
        expiry, addresses = self._cache.get(target.host, (0.0, ()))
        if expiry > time.monotonic():
            return addresses
        try:
            addresses = await asyncio.get_running_loop().run_in_executor(
                self._threads, self._look_up, target.host
            )
        except OSError as error:
            absent = error.errno in (socket.EAI_NONAME, socket.EAI_NODATA)
            code = "upstream_unknown" if absent else "upstream_unreachable"
            raise _failure(target, f"the host cannot resolve it ({error.strerror})", code) from None
        if len(self._cache) >= _CACHE_NAMES:
            self._cache.clear()
        self._cache[target.host] = (time.monotonic() + _CACHE_SECONDS, addresses)
        return addresses

    async def open(self, route: Route, *, tunnel: bool = True) -> ServerConnection:
        """Connect along the route.

        Without `tunnel`, a connection through a proxy ends at the proxy, ready for plain HTTP.
        """
        target, proxy = route.target, route.proxy
        if any(map(is_local, route.addresses)) and await asyncio.to_thread(
            self._is_daemon_port, target.port or 0
        ):
            message = f"{target} is refused: it is the daemon or a sandbox's listener, which no rule opens"
            raise ForbiddenError(message, code="egress_denied")
        if not self.may_send():
            raise _failure(target, _FENCED)
        if proxy is None:
            base = await _connect(target, route.addresses, self.may_send)
            return ServerConnection(route, base, base)
        try:
            base = await _connect(proxy.target, await self.resolve(proxy.target), self.may_send)
        except UnavailableError as error:
            raise _failure(target, f"the host's proxy is down ({error.message})") from None
        connection = ServerConnection(route, base, base)
        try:
            if proxy.scheme == "https":
                await self.secure(connection, proxy.target)
            if tunnel:
                connection.pipe = await _tunnel(connection.pipe, proxy, target)
        except BaseException:
            base.close()
            raise
        return connection

    async def secure(self, connection: ServerConnection, server: Target) -> None:
        """Start TLS on the connection and verify the server's certificate."""
        context = await asyncio.to_thread(lambda: self.trust.context)
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                connection.pipe = await TlsPipe(connection.pipe, context, server.host).handshake()
        except ssl.SSLCertVerificationError as error:
            why = f"its certificate is not trusted ({error.verify_message}); see SSL_CERT_FILE on the host"
            raise UnavailableError(
                f"cannot reach {server}: {why}", code="upstream_untrusted", retryable=False
            ) from None
        except OSError as error:
            raise _failure(server, f"the TLS handshake failed ({str(error) or 'timed out'})") from None


async def _connect(target: Target, addresses: Sequence[Address], may_send: Callable[[], bool]) -> SocketPipe:
    reasons = []
    for address in addresses[:_MAX_ATTEMPTS]:
        try:
            return await _connect_to(address, target.port or 0, may_send)
        except OSError as error:
            reasons.append(os.strerror(error.errno).lower() if error.errno else "timed out")
    raise _failure(target, "; ".join(dict.fromkeys(reasons)))


async def _connect_to(address: Address, port: int, may_send: Callable[[], bool]) -> SocketPipe:
    pipe = _FencedPipe(socket.socket(family(address), socket.SOCK_STREAM), may_send)
    try:
        pipe.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A connection may be silent for as long as its sandbox sleeps. NATs forget silent connections.
        pipe.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        pipe.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        async with asyncio.timeout(_CONNECT_SECONDS):
            await asyncio.get_running_loop().sock_connect(pipe.socket, (str(address), port))
    except BaseException:
        pipe.close()
        raise
    return pipe


async def _tunnel(pipe: Pipe, proxy: Endpoint, target: Target) -> Pipe:
    http = h11.Connection(h11.CLIENT)
    headers = [(b"Host", str(target).encode())]
    if proxy.authorization:
        headers.append((b"Proxy-Authorization", proxy.authorization))
    try:
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            await pipe.send(http.send(h11.Request(method="CONNECT", target=str(target), headers=headers)))
            http.send(h11.EndOfMessage())
            while not isinstance(reply := http.next_event(), h11.Response):
                if reply is h11.NEED_DATA:
                    http.receive_data(await pipe.receive())
    except (OSError, h11.ProtocolError) as error:
        raise _failure(target, f"the host's proxy failed ({str(error) or 'timed out'})") from None
    if reply.status_code // 100 != 2:
        raise _failure(target, f"the host's proxy answered {reply.status_code}")
    return Rewindable(pipe, http.trailing_data[0])
