"""Another member, as this guest sees it: a loopback address, with a listener for each of its ports.

The ports are asked for whenever a program looks the member up, so one that has just opened is never missed.
For programs that keep the address, the member then also reports each change.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
from typing import Any

from ..agent import agent
from ..streams import CallError, Stream
from ..tunnel import abort, splice_or_reset
from . import ports
from .link import WINDOW, Link

_POLL_SECONDS = 0.5
_ASKING_SECONDS = 2  # after this, the ports that it last had will do
_BACKLOG = 512


class Peer:
    def __init__(self, alias: str, address: str) -> None:
        self.alias, self.address = alias, address
        self.lives: list[str] | None = None  # this guest's and the member's, while that has processes
        self._link: Link | None = None
        self._ports: set[int] | None = None  # None until a program has looked it up
        self._listeners: dict[int, socket.socket] = {}
        self._asking: asyncio.Task[None] | None = None
        self._reporting: asyncio.Task[None] | None = None

    @property
    def link(self) -> Link:
        if self.lives is None:
            raise CallError("member_not_found", f"the member {self.alias} is not running", "NotFoundError")
        if self._link is None or self._link.closed:
            self._link = Link(self.alias, self.lives, self._serve)
        return self._link

    def follow(self, lives: list[str] | None) -> None:
        """Reset every connection if either member's processes have been replaced, or have ended."""
        if lives == self.lives:
            return
        self.lives = lives
        if self._link is not None:
            self._link.close()
        for task in filter(None, (self._asking, self._reporting)):
            task.cancel()
        self._asking = self._reporting = None
        if self._ports is not None:
            self._listen(set())
            if lives is not None:
                with self.link.quietly():
                    agent.background(self._hear(self.link.session.open("ports")))

    async def look_up(self) -> str | None:
        """Its address. None if a program here holds one of its ports in a way that leaves no room for it."""
        if self._asking is None or self._asking.done():
            self._asking = agent.background(self._hear(self.link.session.open("ports")))
        await asyncio.wait([self._asking], timeout=_ASKING_SECONDS if self._ports else None)
        return self.address if (self._ports or set()) <= self._listeners.keys() else None

    async def carry(
        self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, first: bytes = b""
    ) -> None:
        """Carry a program's connection to a port of the member. `first` has been read from it already."""
        try:
            with self.link.session.open("connect", {"port": port}) as stream:
                stream.widen(WINDOW)
                await stream.send(first)
                await splice_or_reset(stream, reader, writer)
                await stream.result()
        except CallError:
            abort(writer)

    async def _hear(self, stream: Stream) -> None:
        with contextlib.suppress(CallError), stream:
            self._take_ports(await stream.result())

    def _take_ports(self, report: dict[str, Any]) -> None:
        told = report.get("ports")
        told = told[: ports.MAX_PORTS] if isinstance(told, list) else []
        self._listen({port for port in told if type(port) is int and 0 < port < 65536})

    def _listen(self, offered: set[int]) -> None:
        # A program that listens on every address would otherwise be given what was meant for the member.
        wanted = offered | ports.listening(everywhere=True) if self.lives else set()
        self._ports, loop = offered, asyncio.get_running_loop()
        for port in self._listeners.keys() - wanted:
            loop.remove_reader(self._listeners[port])
            self._listeners.pop(port).close()
        for port in wanted - self._listeners.keys():
            with contextlib.suppress(OSError):
                listener = socket.create_server((self.address, port), backlog=_BACKLOG)
                listener.setblocking(False)
                loop.add_reader(listener, self._accept, port)
                self._listeners[port] = listener

    def _accept(self, port: int) -> None:
        async def carry(connection: socket.socket) -> None:
            with contextlib.suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self.carry(port, *await asyncio.open_connection(sock=connection, limit=1 << 18))

        with contextlib.suppress(OSError):
            agent.background(carry(self._listeners[port].accept()[0]))

    async def _serve(self, stream: Stream) -> dict[str, Any] | None:
        if stream.method == "connect":
            await ports.serve(stream)
        elif stream.method == "changed" and self._ports is not None:
            self._take_ports(stream.params)
        elif stream.method == "ports":
            if self._reporting is not None:
                self._reporting.cancel()
            self._reporting = agent.background(self._report(self.link, offered := ports.offered()))
            return {"ports": offered}
        return None

    async def _report(self, link: Link, told: list[int]) -> None:
        with contextlib.suppress(CallError):
            while not link.closed:
                await asyncio.sleep(_POLL_SECONDS)
                if (offered := ports.offered_lately(_POLL_SECONDS / 2)) != told:
                    with link.quietly():
                        stream = link.session.open("changed", {"ports": (told := offered)})
                    await stream.result()


peers: dict[str, Peer] = {}  # by alias. One that has left stays, so that its address is never another's.


def named(name: str) -> Peer | None:
    """The other member with this name, if it has processes."""
    group = agent.config.get("group")
    peer = peers.get(group["names"].get(name.lower(), "")) if group else None
    return peer if peer and peer.lives else None
