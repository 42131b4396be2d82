"""The session between this guest agent and another member's.

Each direction is one stream that the daemon relays, and the daemon may drop it at any time. The sender then
opens another and repeats every frame that the peer has not counted, and the peer skips those that it has.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from ..agent import agent
from ..frames import Decoder, Frame, FrameKind, ProtocolError
from ..streams import CallError, Handler, Session, Stream, reset_error

WINDOW = 2 << 20
_MAX_CONNECTIONS = 1024
_ACK_SECONDS = 0.005
_FIRST_WAIT, _LONGEST_WAIT = 0.025, 2.0  # before the daemon is asked again, to relay or to wake the peer


class Link:
    """It lasts as long as the `lives` of both members, the sender's first."""

    def __init__(self, alias: str, lives: list[str], handler: Handler) -> None:
        self.alias, self.lives = alias, lives
        self.session = Session(handler, is_host=lives[0] < lives[1], max_incoming=_MAX_CONNECTIONS)
        self.session.connect(self._write)
        self.closed = False
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[bytes] = deque()
        self._written = asyncio.Event()
        self._sender: asyncio.Task[None] | None = None
        self._inbound: Stream | None = None
        self._quiet = False
        self._awaited = 0  # the peer is kept awake until it has counted this many frames
        self._ack_timer: asyncio.TimerHandle | None = None
        self._wake_timer: asyncio.TimerHandle | None = None
        self._waking: asyncio.Task[None] | None = None

    def close(self) -> None:
        """Reset every connection."""
        self.closed = True
        self.session.close(reset_error(f"{self.alias} has lost the connection"))
        for pending in (self._sender, self._waking, self._ack_timer, self._wake_timer):
            if pending is not None:
                pending.cancel()
        if self._inbound is not None:
            self._inbound.reset(_broken())

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """What the block sends can wait until the peer next runs."""
        self._quiet = True
        try:
            yield
        finally:
            self._quiet = False

    # Sending

    def _write(self, frame: bytes) -> None:
        self._unsent.append(frame)
        self._written.set()
        self._sender = self._sender or agent.background(self._keep_sending())
        if self._ack_timer is not None:  # every frame carries the count
            self._ack_timer.cancel()
            self._ack_timer = None
        if not self._quiet and self._is_urgent(frame):
            self._awaited = self.session.counted + len(self.session.uncounted)
            if self._wake_timer is None:
                self._watch(_FIRST_WAIT)

    def _is_urgent(self, frame: bytes) -> bool:
        """Whether a frame is worth a wake. The last steps of an orderly close are not."""
        if frame[0] == FrameKind.END:
            stream = self.session.streams.get(int.from_bytes(frame[1:5], "little"))
            return not (stream and stream.peer_ended)
        return b'{"error"' in frame[:32] if frame[0] == FrameKind.CLOSE else frame[0] != FrameKind.ACK

    async def _keep_sending(self) -> None:
        wait = _FIRST_WAIT
        while True:
            session, began = self.session, self._loop.time()
            self._unsent = deque(session.uncounted)
            head = {"to": self.alias, "lives": self.lives, "first": session.counted}
            try:
                with agent.open("group.send", head | {"received": session.received}) as stream:
                    pump = agent.background(self._pump(stream))
                    try:
                        await stream.result()
                    finally:
                        pump.cancel()
            except CallError as error:
                if error.code == "link_broken":
                    return self.close()
            wait = _FIRST_WAIT if self._loop.time() - began > _LONGEST_WAIT else min(2 * wait, _LONGEST_WAIT)
            await asyncio.sleep(wait)

    async def _pump(self, stream: Stream) -> None:
        with contextlib.suppress(CallError):
            while True:
                while self._unsent:
                    batch, self._unsent = self._unsent, deque()
                    await stream.send(b"".join(batch))
                self._written.clear()
                await self._written.wait()

    def _watch(self, seconds: float) -> None:
        """Have the peer woken if it counts nothing in this time."""

        def check(counted: int) -> None:
            stuck = self.session.counted == counted
            if stuck and (self._waking is None or self._waking.done()):
                self._waking = agent.background(self._wake())
            self._watch(min(2 * seconds, _LONGEST_WAIT) if stuck else _FIRST_WAIT)

        self._wake_timer = self._loop.call_later(seconds, check, self.session.counted)

    async def _wake(self) -> None:
        with contextlib.suppress(CallError), agent.open("group.wake", {"to": self.alias}) as stream:
            await stream.result()

    # Receiving

    async def receive(self, stream: Stream) -> None:
        """Take the peer's frames from a stream, in place of any earlier one."""
        former, self._inbound = self._inbound, stream
        if former is not None:
            former.reset()
        stream.widen(WINDOW)
        head: dict[str, Any] = stream.params
        repeated, decoder = self.session.received - head["first"], Decoder()
        try:
            if repeated < 0 or head["received"] > self.session.counted + len(self.session.uncounted):
                raise ProtocolError("the two guests are not of one moment")
            if repeated:
                self._acknowledge_soon()
            async for data in stream:
                for frame in decoder.feed(data):
                    if repeated:
                        repeated -= 1
                    else:
                        self._accept(frame)
        except ProtocolError:
            self.close()

    def _accept(self, frame: Frame) -> None:
        if frame.kind is not FrameKind.ACK:
            self._acknowledge_soon()
        self.session.accept(frame)
        if self._wake_timer is not None and self.session.counted >= self._awaited:
            self._wake_timer.cancel()
            self._wake_timer = None

    def _acknowledge_soon(self) -> None:
        if self._ack_timer is None:
            self._ack_timer = self._loop.call_later(_ACK_SECONDS, self.session.emit, FrameKind.ACK, 0)


def _broken() -> CallError:
    return CallError("link_broken", "the other member has lost its connections", "UnavailableError")
