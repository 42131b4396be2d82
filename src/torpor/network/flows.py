"""One outbound connection as the rest of the daemon sees it, and the hooks by which features take part."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from torpor.network.credentials import Credential
from torpor.network.dialer import Route
from torpor.network.messages import Forward, Request, Response
from torpor.network.pipes import Pipe
from torpor.network.rules import Rule, Target

_ENCRYPTED = b"\x17\x03\x03"
_MAX_TICKET = 2048


@dataclass(eq=False)
class Flow:
    """The state of one outbound connection."""

    sandbox_id: str
    proxied: bool  # it runs over the channel, and so outlives a sleep
    cut: Callable[[], None]
    route: Route | None = None
    cut_because: str | None = None  # set if something other than the rules cut it
    approved: bool = False  # a person let this one connection through
    awaiting: bool = False  # the guest has asked, and the reply is not complete
    parsed: bool = False  # the daemon reads its HTTP, so `awaiting` is known and not guessed
    unwrapped: bool = False  # its present traffic bypasses `EgressHooks.wrappers`

    @property
    def target(self) -> Target | None:
        return self.route.asked if self.route else None


class FlowObserver:
    """Callbacks for every connection that a guest makes. Override those that you need."""

    def opened(self, flow: Flow) -> None: ...

    def moved(self, flow: Flow, count: int, outward: bool) -> None: ...

    async def sending_unwrapped(self, flow: Flow) -> None:
        """Called before bytes that no wrapper has seen go to the server. Raise to refuse them."""

    async def failed(self, sandbox_id: str) -> None:
        """Called before the guest learns that a look-up, a connection or a request has failed."""

    async def delivering(self, flow: Flow) -> None:
        """Called before bytes go to the guest. They wait until it returns."""

    def ending(self, flow: Flow) -> None:
        """Called before the guest learns that the server has no more to send."""

    def closed(self, flow: Flow) -> None: ...


async def _no_credentials(sandbox_id: str) -> Sequence[Credential]:
    return ()


@dataclass
class EgressHooks:
    """The points at which features take part in egress. Each function gets the sandbox's id first."""

    observers: list[FlowObserver] = field(default_factory=list)
    decide: Callable[[str, Target], Awaitable[bool]] | None = None  # for `unlisted="ask"`
    grants: list[Callable[[str], Awaitable[Sequence[Rule]]]] = field(default_factory=list)
    intercepts: list[Callable[[str, Target], bool]] = field(default_factory=list)
    wrappers: list[Callable[[str, Request, Forward], Awaitable[Response]]] = field(default_factory=list)
    credentials: Callable[[str], Awaitable[Sequence[Credential]]] = _no_credentials
    denied: Callable[[str, Target, str], None] = lambda sandbox_id, target, message: None


class TurnTracker:
    """Guesses whether the guest awaits a reply on a connection that is not parsed: it does if it sent last.

    TLS 1.3 breaks that rule once. The server's session tickets cross the first request on the wire, and
    look like a reply. They are the first small record after the handshake, and any of its length after it.
    """

    def __init__(self) -> None:
        self._hello_sent = self._tickets_due = self._settled = False
        self._ticket_size: int | None = None

    def sent(self, data: bytes) -> None:
        if self._settled or self._tickets_due:
            return
        if not self._hello_sent:
            self._hello_sent = data.startswith(b"\x16\x03")
        elif _ENCRYPTED in data[:16]:  # the client's Finished, perhaps behind a ChangeCipherSpec
            self._tickets_due = True
        elif data.startswith(b"\x16\x03") and b"\x14\x03\x03\x00\x01\x01" in data:
            self._settled = True  # TLS 1.2, whose tickets are part of the handshake

    def is_reply(self, data: bytes) -> bool:
        offset = 0
        while self._tickets_due and offset < len(data):
            size = int.from_bytes(data[offset + 3 : offset + 5])
            if (
                data.startswith(_ENCRYPTED, offset)
                and size < _MAX_TICKET
                and self._ticket_size in (None, size)
            ):
                self._ticket_size = size
                offset += 5 + size
            else:
                self._tickets_due, self._settled = False, True
        return not self._tickets_due


class GatedPipe:
    """The server's end of a flow whose bytes the daemon does not read. Each send awaits `gate` first."""

    def __init__(self, pipe: Pipe, gate: Callable[[], Awaitable[None]]) -> None:
        self._pipe, self._gate = pipe, gate

    async def receive(self) -> bytes:
        return await self._pipe.receive()

    async def send(self, data: bytes) -> None:
        await self._gate()
        await self._pipe.send(data)

    def end(self) -> None:
        self._pipe.end()


class ObservedPipe:
    """The guest's end of a flow. It reports traffic to the observers, and keeps `Flow.awaiting` current."""

    def __init__(self, pipe: Pipe, flow: Flow, observers: Sequence[FlowObserver]) -> None:
        self._pipe, self._flow, self._observers = pipe, flow, observers
        self._turns = TurnTracker()

    async def receive(self) -> bytes:
        if data := await self._pipe.receive():
            if not self._flow.parsed:
                self._turns.sent(data)
                self._flow.awaiting = True
            for observer in self._observers:
                observer.moved(self._flow, len(data), True)
        else:
            self._flow.awaiting = False
        return data

    async def send(self, data: bytes) -> None:
        for observer in self._observers:
            await observer.delivering(self._flow)
        if not self._flow.parsed and self._turns.is_reply(data):
            self._flow.awaiting = False
        for observer in self._observers:
            observer.moved(self._flow, len(data), False)
        await self._pipe.send(data)

    def end(self) -> None:
        for observer in self._observers:
            observer.ending(self._flow)
        self._flow.awaiting = False
        self._pipe.end()
